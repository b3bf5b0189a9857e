"""Examples and batches: what data sets give, and what models and objectives take."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import attrs
import torch

from fw.config import UserError
from fw.core.runtime import cpu_kernels
from fw.core.tensors import pad_rows, to_tensor

Tokens = tuple[int, ...]


def _tokens(ids: Iterable[int]) -> Tokens:
    return tuple(ids)


@attrs.define(eq=False)
class Carried:
    """What a model remembers of one stream, from a step to the next."""

    length: int
    """How many tokens it may remember."""
    before: Mapping[str, torch.Tensor] = attrs.field(factory=dict)
    """What it left at the last step. Empty where a sequence begins."""
    after: Mapping[str, torch.Tensor] = attrs.field(factory=dict)
    """For it to set, without gradients. Running it twice on a batch then does no harm."""


@attrs.frozen
class Example:
    """Token ids. The model reads `prompt`, and every token of `target` is scored."""

    prompt: Tokens = attrs.field(converter=_tokens)
    target: Tokens = attrs.field(converter=_tokens)
    prompt_text: str = ""
    target_text: str = ""
    cut: int = attrs.field(default=0, kw_only=True)
    """How many tokens were removed to fit the length limit."""
    uncut_prompt: Tokens | None = attrs.field(default=None, kw_only=True)
    """If it was cut to make room for the target. Generation must not depend on the target."""
    extra: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True)
    """Whatever else a method needs, such as a label."""
    domain: str | None = attrs.field(default=None, kw_only=True)
    """The part of the data that it belongs to, such as a database or a topic."""
    task: str | None = attrs.field(default=None, kw_only=True)
    """For a model that treats each of its tasks in its own way: see `Model.on_task`."""
    between: Sequence[tuple[int, Tokens]] = attrs.field(default=(), kw_only=True)
    """For several turns in one sequence: where in `target` each later one begins, and the unscored
    tokens that are read just before it. It then stands for one example for each turn."""
    carried: Carried | None = attrs.field(default=None, kw_only=True)
    """If it is a segment of a stream."""

    def __attrs_post_init__(self) -> None:
        if not self.prompt or not self.target:
            raise UserError(
                "an Example needs a token in both its prompt and its target. "
                "For an empty prompt, use model.text.start."
            )
        starts = [0, *(start for start, _ in self.between), len(self.target)]
        if starts != sorted(set(starts)):
            raise UserError("each turn of an Example needs a token of its target, in order.")

    def __len__(self) -> int:
        return len(self.prompt) + len(self.target) + sum(len(read) for _, read in self.between)

    @property
    def tokens(self) -> Tokens:
        """The whole sequence."""
        if not self.between:
            return self.prompt + self.target
        return tuple(token for read, scored in self.parts() for token in (*read, *scored))

    def parts(self) -> list[tuple[Tokens, Tokens]]:
        """The whole sequence, turn by turn: what is only read, and then what is scored."""
        starts = [(0, self.prompt), *self.between]
        ends = [start for start, _ in self.between] + [len(self.target)]
        return [
            (read, self.target[start:end]) for (start, read), end in zip(starts, ends, strict=True)
        ]


@attrs.frozen(slots=False)
class Batch:
    """The examples of one forward pass. Each model lays them out in its own way."""

    examples: Sequence[Example]
    device: torch.device = attrs.field(factory=lambda: torch.device("cpu"))
    share: float = 1.0
    """Its part of the step's loss. A rank's shares add up to 1, on average over the ranks."""
    whole: Sequence[Example] = attrs.Factory(lambda batch: batch.examples, takes_self=True)
    """The batch that it was split from, over all ranks: for a term with its own denominator."""
    source: tuple[str, float] | None = None
    """In a mix of data sets: its own one's key, and the weight that its share includes."""

    def __len__(self) -> int:
        return len(self.examples)

    def tensor(self, values: Any, dtype: torch.dtype = torch.long) -> torch.Tensor:
        return to_tensor(values, self.device, dtype)

    def padded(self, rows: Sequence[Sequence[int]]) -> tuple[torch.Tensor, torch.Tensor]:
        """Ids padded on the right, and a mask of the real ones; both [rows, longest]."""
        return pad_rows(rows, self.device)

    @cached_property
    def targets(self) -> torch.Tensor:
        """Every scored token, example after example: [scored]."""
        return self.tensor([token for example in self.examples for token in example.target])

    def token_losses(self, logits: torch.Tensor) -> torch.Tensor:
        """The negative log-likelihood of each scored token, in at least fp32: [scored]."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return cpu_kernels.token_losses(logits, self.targets)


@attrs.frozen
class Episode:
    """What meta-learning takes at a time: a batch to adapt to, and batches to judge that by."""

    inner: Batch
    outer: Sequence[Batch]
    share: float = 1.0
    """Its part of the step's loss, as for a batch."""
