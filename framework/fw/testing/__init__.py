"""Checks that any experiment, and so any component, can be put through."""

from fw.testing.checks import CHECKS, check

__all__ = ["CHECKS", "check"]
