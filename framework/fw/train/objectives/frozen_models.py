"""Teachers and references: models that a method reads, and that no checkpoint holds."""

import hashlib
import logging
from collections.abc import Sequence
from typing import cast

import torch

from fw.config import UserError
from fw.core import Context, Model, ReadsText, StageContext, TextFormat
from fw.core.labels import LabelModel
from fw.core.model import fingerprints
from fw.core.runs.weights import HALF_TYPES, structural_copy

log = logging.getLogger(__name__)

_NUMBER = "a number"


class FrozenModels:
    """A checkpoint has only their fingerprints, so that a resume notices another teacher."""

    def __init__(self) -> None:
        self._digests: list[str] = []
        self._expected: Sequence[str] = ()

    def add(self, model: Model, context: Context) -> None:
        weights = {} if context.purpose == "check" else fingerprints(model)
        self._digests.append(hashlib.sha256(repr(weights).encode()).hexdigest()[:16])
        self._check()

    def state_dict(self) -> list[str]:
        return [*self._digests, *self._expected[len(self._digests) :]]

    def load_state_dict(self, state: Sequence[str]) -> None:
        self._expected = state
        self._check()

    def _check(self) -> None:
        if any(now != then for now, then in zip(self._digests, self._expected, strict=False)):
            raise UserError(
                "a teacher or reference model has other weights than when this stage began, and "
                "checkpoints do not hold it. Restore it or pin its revision, or pass --redo."
            )


def model_at_start(model: Model, context: StageContext) -> Model:
    """A copy of the model as the stage got it. It shares the weights that do not train."""
    start = context.lineage.initial_model(model) if context.step else model
    reference = structural_copy(model)
    if context.purpose == "check":
        return reference
    for name, parameter in reference.named_parameters():
        if parameter.requires_grad:
            dtype = torch.float32 if parameter.dtype in HALF_TYPES else parameter.dtype
            parameter.data = start.get_parameter(name).data.to(parameter.device, dtype, copy=True)
    for name, buffer in reference.named_buffers():
        buffer.data = start.get_buffer(name).to(buffer.device, copy=True)
    return reference


def warn_of_other_tokens(frozen: object, model: Model) -> None:
    """No error, since a reward model is given texts, which it tokenises itself."""
    if _token_difference(frozen, model):
        log.warning(
            "The frozen %s has another vocabulary than the model that trains, so the token ids of "
            "a batch mean nothing to it. Use one with the same tokenizer, or give it texts.",
            type(frozen).__name__,
        )


def check_comparable(frozen: Model, model: Model) -> None:
    """Refuses a model whose probabilities for a batch mean something else."""
    if difference := _token_difference(frozen, model):
        raise UserError(
            f"it has other tokens than the model that trains ({difference}), so their "
            "probabilities cannot be compared. Use one with the same tokenizer and added tokens."
        )
    theirs, ours = map(_predicted, (frozen, model))
    if theirs != ours or ours == _NUMBER:
        raise UserError(
            f"it predicts {theirs}, and the model that trains predicts {ours}. Use two that "
            "predict tokens, or the same classes."
        )
    if _prompt_prefix(frozen) not in ("", _prompt_prefix(model)):
        problem = "it reads the very tokens that the model that trains reads. Remove it."
        raise UserError(problem, ".prompt_prefix")


def _token_difference(frozen: object, model: Model) -> str | None:
    if not (isinstance(frozen, ReadsText) and isinstance(model, ReadsText)):
        return None
    theirs, ours = frozen.text.get_vocab(), model.text.get_vocab()
    if theirs == ours:
        return None
    token, _ = min(theirs.items() ^ ours.items(), key=lambda pair: (pair[1], pair[0]))
    return f"{len(theirs):,} against {len(ours):,}; the first to differ is {token!r}"


def _predicted(model: Model) -> str:
    if not isinstance(model, LabelModel):
        return "tokens"
    return _NUMBER if model.regression else f"the classes {list(model.labels)}"


def _prompt_prefix(model: Model) -> str:
    has_format = isinstance(model, ReadsText) and isinstance(model.text, TextFormat)
    return cast(TextFormat, model.text).prompt_prefix if has_format else ""
