"""Held-out loss."""

import heapq
import math
from typing import Any

import attrs
import torch

from fw.base.renamed import link_method_names
from fw.config import Count, DataKey, register
from fw.core import Batch, Context
from fw.core.building import conditions


@register("evaluator", "loss")
@attrs.frozen
class Loss:
    """Nats per scored token, pooled over the data set, and its exponential, the perplexity.

    `per_sequence` adds `sequence_loss`, the nats of a whole target on average.
    """

    data: DataKey = DataKey("val")
    batch_size: Count | None = None
    per_sequence: bool = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        link_method_names(cls, "dry_run", "rehearse")

    @property
    def scores(self) -> list[str]:
        names = ["loss", "perplexity"]
        if self.per_sequence:
            names.append("sequence_loss")
        return [f"{self.data}/{name}" for name in names]

    def dry_run(self, context: Context) -> None:
        examples = context.examples(self.data)
        if conditions().weightless:
            longest = heapq.nlargest(self.batch_size or context.batch_size, examples, key=len)
            with context.runtime.autocast():
                context.model.target_log_probs(Batch(longest, context.runtime.device))

    rehearse = dry_run

    def __call__(self, context: Context) -> dict[str, float]:
        examples = sorted(context.examples(self.data), key=len)  # alike lengths pad least
        size, runtime = self.batch_size or context.batch_size, context.runtime

        def nats(start: int) -> float:
            batch = Batch(examples[start : start + size], runtime.device)
            with runtime.autocast():
                log_probs = context.model.target_log_probs(batch)
            return -float(log_probs.sum(dtype=torch.float64))

        total = sum(runtime.share_out(nats, range(0, len(examples), size)))
        loss = total / sum(len(example.target) for example in examples)
        perplexity = math.inf if loss > 700 else math.exp(loss)  # exp overflows beyond that
        turns = sum(1 + len(example.between) for example in examples)
        return dict(zip(self.scores, [loss, perplexity, total / turns], strict=False))
