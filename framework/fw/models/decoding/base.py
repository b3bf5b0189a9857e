"""What the decoders share: the length budget, banned tokens and guidance."""

import math
from collections.abc import Sequence

import attrs
import torch

from fw.config import Count, Natural, UserError, register
from fw.core import Continuation, Guide, Model
from fw.core.examples import Tokens
from fw.core.text_format import vocabulary_of


@attrs.frozen(kw_only=True)
class DecoderSettings:
    max_new_tokens: Count = 128
    min_new_tokens: Natural = 0
    banned_tokens: Sequence[str | Natural] = ()
    guide: Guide | None = None


class Steps:
    """The scores of each next token for a batch of rows, after guidance and bans."""

    def __init__(self, settings: DecoderSettings, model: Model, prompts: Sequence[Tokens]) -> None:
        self._model = model.begin(prompts)
        self._guide = settings.guide.begin(model, prompts) if settings.guide else None
        self.device, size = self._model.logits.device, self._model.logits.shape[-1]
        banned = {_token_id(model, token, size) for token in settings.banned_tokens}
        if len(banned) == size:
            raise UserError("every token is banned.", ".banned_tokens")
        self._banned = self.tensor(sorted(banned))
        self.stop_tokens = model.stop_tokens()
        self._banned_early = self.tensor(sorted(banned | self.stop_tokens))
        self._until_may_stop = settings.min_new_tokens
        self.budgets = [min(settings.max_new_tokens, model.text.room_after(p)) for p in prompts]
        """How many tokens each prompt may gain."""

    def tensor(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def scores(self, normalized: bool = False) -> torch.Tensor:
        """[rows, vocabulary]: logits, or log-probabilities if `normalized`."""
        scores = self._model.logits.float()
        if self._guide:
            # Two models with the same tokens may differ in their spare rows.
            guidance = self._guide.logits
            scores = scores + torch.nn.functional.pad(
                guidance, (0, scores.shape[1] - guidance.shape[1])
            )
        if normalized:
            scores = scores.log_softmax(-1)
        banned = self._banned_early if self._until_may_stop > 0 else self._banned
        return scores.index_fill(1, banned, -torch.inf) if len(banned) else scores

    def advance(self, tokens: torch.Tensor, rows: torch.Tensor | None) -> None:
        self._until_may_stop -= 1
        for continuation in (self._model, self._guide):
            if continuation:
                continuation.advance(tokens, rows)


def _token_id(model: Model, token: str | int, size: int) -> int:
    ids = (token,) if isinstance(token, int) else model.text.tokenize([token])[0]
    if len(ids) != 1:
        pieces = [model.text.decode([each]) for each in ids]
        raise UserError(f"{token!r} is not one token, but {pieces}.", ".banned_tokens")
    if ids[0] >= size:
        raise UserError(f"the model's token ids end at {size - 1}; got {token}.", ".banned_tokens")
    return ids[0]


@register("guide", "model")
@attrs.frozen
class ModelGuide:
    """Multiplies the model's probabilities by a second model's, to the power `weight`."""

    model: Model
    weight: float = 1.0

    def begin(self, model: Model, prompts: Sequence[Tokens]) -> Continuation:
        if vocabulary_of(self.model.text) != vocabulary_of(model.text):
            raise UserError("the two models must have the same tokens.", ".guide.model")
        limits = [each.text.max_length or math.inf for each in (self.model, model)]
        if limits[0] < limits[1]:
            raise UserError(
                "it must have as many positions as the model it guides.", ".guide.model"
            )
        second = self.model.to(next(model.parameters()).device).eval()
        return _Scaled(second.begin(prompts), self.weight)


@attrs.define
class _Scaled:
    inner: Continuation
    weight: float

    @property
    def logits(self) -> torch.Tensor:
        return self.weight * self.inner.logits.float()

    def advance(self, tokens: torch.Tensor, rows: torch.Tensor | None = None) -> None:
        self.inner.advance(tokens, rows)
