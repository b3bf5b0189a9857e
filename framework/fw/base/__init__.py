"""Errors, paths and downloads, opening files, and name patterns. Nothing here imports torch."""
