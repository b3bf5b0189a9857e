"""Checks that any experiment, and so any component, can be put through."""

from fw.testing.checks import CHECKS, check
from fw.testing.dropout import without_dropout

__all__ = ["CHECKS", "check", "without_dropout"]
