"""The `masked_lm` that a discriminator or a judge is made of."""

from collections.abc import Sequence
from typing import NamedTuple

from fw import Model, UserError
from fw.models import MaskedLM


class Masking(NamedTuple):
    """What `masked_blocks` gives a model of your own to do the masking by, in `Example.extra`."""

    positions: Sequence[int]
    draws: Sequence[float]
    """Uniform in [0, 1): under 0.8 the token is masked, under 0.9 random, and otherwise kept."""


def masked_lm(model: Model, vocabulary: int, place: str) -> MaskedLM:
    if not isinstance(model, MaskedLM):
        raise UserError(f"this needs a masked_lm, not a {type(model).__name__}.", place)
    if model.vocabulary != vocabulary:
        raise UserError(
            f"it has {model.vocabulary} tokens, and the generator {vocabulary}. "
            f"Give the masked_lm vocabulary: {vocabulary}.",
            place,
        )
    return model
