"""Semantic parsing: a parser that can copy, and the Spider, COGS and Overnight benchmarks."""

from fw_parsing import cogs, overnight, parser, spider, vocabulary  # noqa: F401 (registers them)

__all__: list[str] = []
