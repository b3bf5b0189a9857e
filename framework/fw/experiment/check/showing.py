"""An example as text, for `fw check`."""

import reprlib
from collections.abc import Iterator, Sequence

import numpy as np

from fw.core import Example, Model, ReadsText, TextFormat
from fw.core.examples import Label
from fw.core.labels import LabelModel
from fw.core.model import adds_noise


def show(example: Example, model: Model) -> Iterator[str]:
    """A line for its text, and more for whatever else it has."""
    if model.is_scored_with_noise:
        example = model.with_noise(example, np.random.default_rng(0))
    yield _text(example, model).replace("\n", "\\n")
    details = {"weight": example.weight} if example.weight != 1 else {}
    if example.target and example.labels is not None:
        details["labels"] = example.labels  # type: ignore[assignment]
    if details := {**details, **example.extra}:
        yield "  " + ", ".join(f"{name}: {reprlib.repr(each)}" for name, each in details.items())
    for name, variant in example.variants.items():
        first, *rest = show(variant, model)
        yield from (f"  {line}" for line in (f"{name}: {first}", *rest))


def _text(example: Example, model: Model) -> str:
    def decode(ids: Sequence[int]) -> str:
        if not isinstance(model, ReadsText):
            return " ".join(map(str, ids))
        if isinstance(model.text, TextFormat):
            return model.text.decode_with_marks(ids, example.prompt_text)
        return model.text.decode(ids, example.prompt_text)

    def name(label: Label) -> str:
        if isinstance(model, LabelModel):
            return model.label_name(label)
        return decode([int(label)]) if adds_noise(model) else str(label)

    if example.target:
        return "".join(f"{decode(read)}«{decode(scored)}»" for read, scored in example.parts())
    names = [f"«{name(label)}»" for label in example.label_list]
    if not (example.positions and names):
        return " ".join([decode(example.prompt).strip(), *names])
    # A tag follows its whole word, and the answer to a mask follows that one token.
    ends = [position + 1 for position in example.positions]
    if isinstance(model, LabelModel):
        ends = [*example.positions[1:], len(example.prompt) - len(model.text.prompt_marks[1])]
    spans = zip([0, *ends], [*ends, None], [*names, ""], strict=True)
    return " ".join(decode(example.prompt[a:b]).strip() + label for a, b, label in spans).strip()
