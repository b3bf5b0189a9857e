"""Comparing runs: tables in several formats, and one self-contained page."""
