"""What is told and recorded of a data set, counted in one pass."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol, runtime_checkable

import attrs

from fw.core import Example, Model, ReadsText
from fw.data.datasets.fingerprints import Fingerprints, further_fields


@attrs.define
class Summary:
    examples: int = 0
    tokens: int = 0
    scored: int = 0
    longest: int = 0
    cut_examples: int = 0
    cut_tokens: int = 0
    first_cut: str = ""
    """Where the first example that was cut came from."""
    unwritable: Counter[str] = attrs.field(factory=Counter)
    sha256: str = ""
    """Of the tokens and domains alone."""
    whole_sha256: str = ""
    has_further_fields: bool = False
    has_opaque_objects: bool = False
    """Whether the examples hold something whose content no hash covers."""


@runtime_checkable
class Summarized(Protocol):
    """Examples that are too many to go through, and so bring their own summary."""

    summary: Summary


def summarize(examples: Iterable[Example], model: Model) -> Summary:
    if isinstance(examples, Summarized) and isinstance(examples.summary, Summary):
        return examples.summary
    summary, digest, rest = Summary(), hashlib.sha256(), hashlib.sha256()
    fingerprint = Fingerprints()
    text = model.text if isinstance(model, ReadsText) else None
    for each in examples:
        summary.examples += 1
        summary.tokens += len(each)
        summary.scored += each.scored
        summary.longest = max(summary.longest, len(each))
        if each.cut:
            summary.cut_examples += 1
            summary.cut_tokens += each.cut
            summary.first_cut = summary.first_cut or each.origin or f"example {summary.examples}"
        if text and (words := text.unwritable(each)):
            summary.unwritable.update(words)
        digest.update(array("q", (len(each.prompt), *each.prompt, *each.target, -1)))
        for start, read in each.between:
            digest.update(array("q", (start, *read, -2)))
        digest.update((each.domain or "").encode())
        rest.update(ascii((each.prompt_text, each.target_text, each.uncut_prompt)).encode())
        if further := further_fields(each):
            summary.has_further_fields = True
            rest.update(fingerprint(further).encode())
    summary.has_opaque_objects = fingerprint.has_met_opaque
    summary.sha256 = digest.hexdigest()
    summary.whole_sha256 = hashlib.sha256(digest.digest() + rest.digest()).hexdigest()
    return summary


def combine(parts: Sequence[Summary]) -> Summary:
    counts = ("examples", "tokens", "scored", "cut_examples", "cut_tokens")
    return Summary(
        **{name: sum(getattr(part, name) for part in parts) for name in counts},
        longest=max(part.longest for part in parts),
        first_cut=next((part.first_cut for part in parts if part.first_cut), ""),
        has_opaque_objects=any(part.has_opaque_objects for part in parts),
        unwritable=sum((part.unwritable for part in parts), Counter()),
        sha256=hashlib.sha256("".join(part.sha256 for part in parts).encode()).hexdigest(),
        whole_sha256=hashlib.sha256("".join(p.whole_sha256 for p in parts).encode()).hexdigest(),
        has_further_fields=any(part.has_further_fields for part in parts),
    )
