"""Trying an experiment without training it: the dry run, its report, and the memory estimate."""
