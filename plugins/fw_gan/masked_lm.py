"""The `masked_lm` that a discriminator or a judge is made of."""

from fw import Model, UserError
from fw.models import MaskedLM


def masked_lm(model: Model, vocabulary: int, place: str) -> MaskedLM:
    if not isinstance(model, MaskedLM):
        raise UserError(f"this needs a masked_lm, not a {type(model).__name__}.", place)
    if model.vocabulary != vocabulary:
        raise UserError(
            f"it has {model.vocabulary} tokens, and the generator {vocabulary}. Give the "
            f"masked_lm the generator's tokenizer or, for music, vocabulary: {vocabulary}.",
            place,
        )
    return model
