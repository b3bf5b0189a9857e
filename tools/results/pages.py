"""Putting a study's reports into its page, between two marks."""

from collections.abc import Sequence
from pathlib import Path

END = "<!-- end of results -->"


def start_mark(study: str) -> str:
    return f"<!-- results: {study} -->"


def replace_tables(page: Path, study: str, reports: Sequence[str]) -> None:
    """A report is a mark, the scores, a title and the differences. Their scores are the same."""
    before, found, rest = page.read_text(encoding="utf-8").partition(start_mark(study))
    if not found or END not in rest:
        raise SystemExit(f"{page} needs the lines {start_mark(study)} and {END}.")
    parts = [report.strip().split("\n\n") for report in reports]
    blocks = [found, parts[0][1], *(block for each in parts for block in each[2:])]
    page.write_text(before + "\n\n".join([*blocks, rest[rest.index(END) :]]), encoding="utf-8")
