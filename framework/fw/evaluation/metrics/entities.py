"""Entities from their words' tags, by the rules of the CoNLL shared tasks."""

import re
from collections.abc import Mapping, Sequence

_FORMS = [
    form.format(part=f"(?P<part>[{parts}])", kind="(?P<kind>.+)")
    for parts in ("BIESLUMW", "bieslumw")
    for form in ("{part}-{kind}", "{part}_{kind}", "{kind}-{part}", "{kind}_{part}")
] + ["(?P<part>[BIESLUMW])(?P<kind>)"]
_SYNONYMS = {"L": "E", "U": "S", "M": "I", "W": "S"}
_OUTSIDE = ("O", "o")


def entity_scheme(tags: Sequence[str], insist: bool = False) -> dict[str, str]:
    """Each tag in the form B-PER, without the stray ones. Empty if they mark no entities.

    With `insist` they do, and tags that are bare types are read as IO.
    """
    outside = {tag: "O" for tag in _OUTSIDE if tag in tags}
    marked = max((_in_form(form, tags) for form in _FORMS), key=len)
    if insist:
        return (marked or {tag: f"I-{tag}" for tag in tags}) | outside
    # Parts of speech may look alike, as "S", "L" and "NOUN-S" do.
    has_types = any(tag[2:] for tag in marked.values())
    has_spans = any(tag[0] in "BI" for tag in marked.values())
    strays = len(tags) - len(marked) - len(outside)
    if has_spans:
        is_scheme = strays < len(tags) / 2 or (has_types and bool(outside))
    else:
        is_scheme = has_types and not strays
    return marked | outside if is_scheme else {}


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """The type, the first word and the last word of each. An I- tag may begin one."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for place, tag in enumerate(tags):
        part, _, kind = tag.partition("-")
        part = _SYNONYMS.get(part, part)
        if is_open and part in "IE" and kind == found[-1][0]:
            found[-1] = (kind, found[-1][1], place)
        elif part != "O":
            found.append((kind, place, place))
        is_open = part in "BI"
    return set(found)


def entity_counts(
    predictions: Sequence[Sequence[str]],
    references: Sequence[Sequence[str]],
    scheme: Mapping[str, str],
) -> list[tuple[int, int]]:
    """For each sentence, the entities that are right, and the predicted and true ones together."""

    def spans(tags: Sequence[str]) -> set[tuple[str, int, int]]:
        return entities([scheme.get(tag, "O") for tag in tags])

    pairs = zip(map(spans, predictions), map(spans, references), strict=True)
    return [(len(ours & theirs), len(ours) + len(theirs)) for ours, theirs in pairs]


def _in_form(form: str, tags: Sequence[str]) -> dict[str, str]:
    matches = filter(None, (re.fullmatch(form, tag) for tag in tags))
    return {each[0]: f"{each['part'].upper()}-{each['kind']}" for each in matches}
