"""What is told and recorded of a data set, counted in one pass."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence

import attrs

from fw.core import Example, Model


@attrs.define
class Summary:
    examples: int = 0
    tokens: int = 0
    scored: int = 0
    longest: int = 0
    cut_examples: int = 0
    cut_tokens: int = 0
    unwritable: Counter[str] = attrs.field(factory=Counter)
    sha256: str = ""


def summarize(examples: Iterable[Example], model: Model) -> Summary:
    """A data set that is too large to go through brings its own `summary`."""
    if isinstance(known := getattr(examples, "summary", None), Summary):
        return known
    summary, digest, text = Summary(), hashlib.sha256(), getattr(model, "text", None)
    for each in examples:
        summary.examples += 1
        summary.tokens += len(each)
        summary.scored += len(each.target)
        summary.longest = max(summary.longest, len(each))
        summary.cut_examples += each.cut > 0
        summary.cut_tokens += each.cut
        if text and (words := text.unwritable(each)):
            summary.unwritable.update(words)
        digest.update(array("q", (len(each.prompt), *each.prompt, *each.target, -1)))
        for start, read in each.between:
            digest.update(array("q", (start, *read, -2)))
        digest.update((each.domain or "").encode())
    summary.sha256 = digest.hexdigest()
    return summary


def combine(parts: Sequence[Summary]) -> Summary:
    counts = ("examples", "tokens", "scored", "cut_examples", "cut_tokens")
    return Summary(
        **{name: sum(getattr(part, name) for part in parts) for name in counts},
        longest=max(part.longest for part in parts),
        unwritable=sum((part.unwritable for part in parts), Counter()),
        sha256=hashlib.sha256("".join(part.sha256 for part in parts).encode()).hexdigest(),
    )
