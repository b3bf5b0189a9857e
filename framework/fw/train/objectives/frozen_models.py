"""Teachers and references: models that a method reads, and that no checkpoint holds."""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch

from fw.config import UserError
from fw.core import Batch, Context, Model, ReadsText, StageContext, TextFormat
from fw.core.labels import LabelModel
from fw.core.model import fingerprints
from fw.core.runs.weights import HALF_TYPES, structural_copy
from fw.data import Feed

_NUMBER = "a number"


Digest = str | list[list[float]]
"""A hash of all the weights, or the sum and the norm of each that trains."""


class OtherTokens(UserError):
    """A frozen model was given token ids that mean something else to it."""


class FrozenModels:
    """A checkpoint has only their fingerprints, so that a resume notices another teacher."""

    def __init__(self) -> None:
        self._digests: list[Digest] = []
        self._expected: Sequence[Digest] = ()
        self._hashes: dict[int, str] = {}
        """Of references, by their number, for a checkpoint that has a hash of one."""
        self.has_other_tokens = False

    def add(self, model: Model, context: Context) -> None:
        self._digests.append(_hash(model, context))
        self._check()

    def add_reference(self, reference: Model, context: Context) -> None:
        """No hash, since weights that are drawn at random differ in their last bits by processor.

        Those that do not train are the model's own, which its checkpoint vouches for.
        """
        if context.step:
            self._hashes[len(self._digests)] = _hash(reference, context)
        has_values = context.purpose not in ("check", "estimate")
        own = (
            p.detach().double() for p in reference.parameters() if p.requires_grad and has_values
        )
        self._digests.append([[float(each.sum()), float(each.norm())] for each in own])
        self._check()

    def guard(self, frozen: object, model: Model, feeds: Sequence[Feed]) -> None:
        """Other tokens are no fault in themselves: a reward model tokenises texts on its own."""
        if not (isinstance(frozen, Model) and (difference := _token_difference(frozen, model))):
            return
        self.has_other_tokens = True
        differing = {
            id_ for _, id_ in model.text.get_vocab().items() - frozen.text.get_vocab().items()
        }

        def check(batch: object) -> None:
            drawn = [each for feed in feeds for each in feed.drawn or ()]
            drawn += [variant for each in drawn for variant in each.variants.values()]
            prompts = {id(each.prompt) for each in drawn}  # a copy or a sample has the very one
            for example in batch.examples if isinstance(batch, Batch) else ():
                if id(example.prompt) in prompts and not differing.isdisjoint(example.tokens):
                    raise OtherTokens(
                        f"the frozen {type(frozen).__name__} is given the ids of the model that "
                        f"trains, but has other tokens ({difference}). Use one with the same "
                        "tokenizer, or encode the examples' texts with its own `text`.",
                        ".objective",
                    )

        def checked(method: Callable[..., Any], batch: Batch, *more: Any, **options: Any) -> Any:
            check(batch)
            return method(batch, *more, **options)

        frozen.register_forward_pre_hook(lambda _, given: check(given[0] if given else None))
        for name in {"target_log_probs", "target_logits", "states"}.intersection(dir(frozen)):
            setattr(frozen, name, partial(checked, getattr(frozen, name)))

    def state_dict(self) -> list[Digest]:
        return [*self._digests, *self._expected[len(self._digests) :]]

    def load_state_dict(self, state: Sequence[Digest]) -> None:
        self._expected = state
        self._check()

    def _check(self) -> None:
        own = [
            self._hashes.get(number, now) if isinstance(then, str) else now
            for number, (now, then) in enumerate(zip(self._digests, self._expected, strict=False))
        ]
        if any(map(_differ, own, self._expected)):
            raise UserError(
                "a teacher or reference model has other weights than when this stage began, and "
                "checkpoints do not hold it. Restore it or pin its revision, or pass --redo."
            )


def _hash(model: Model, context: Context) -> str:
    weights = {} if context.purpose == "check" else fingerprints(model)
    return hashlib.sha256(repr(weights).encode()).hexdigest()[:16]


def _differ(now: Digest, then: Digest) -> bool:
    if isinstance(now, str) or isinstance(then, str):
        return now != then
    return any(
        math.dist(first, second) > 1e-4 * first[1] for first, second in zip(now, then, strict=False)
    )


def model_at_start(model: Model, context: StageContext) -> Model:
    """A copy of the model as the stage got it. It shares the weights that do not train."""
    reference = structural_copy(model)
    if context.purpose == "check":
        return reference
    start = context.lineage.initial_model(model) if context.step else model
    for name, parameter in reference.named_parameters():
        if parameter.requires_grad:
            dtype = torch.float32 if parameter.dtype in HALF_TYPES else parameter.dtype
            parameter.data = start.get_parameter(name).data.to(parameter.device, dtype, copy=True)
    for name, buffer in reference.named_buffers():
        buffer.data = start.get_buffer(name).to(buffer.device, copy=True)
    return reference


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
