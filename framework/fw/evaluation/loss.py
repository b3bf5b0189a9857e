"""Held-out loss."""

import math

import attrs
import torch

from fw.config import Count, DataKey, register
from fw.core import Batch, Context


@register("evaluator", "loss")
@attrs.frozen
class Loss:
    """Nats per scored token, pooled over the data set, and its exponential, the perplexity."""

    data: DataKey = DataKey("val")
    batch_size: Count | None = None

    @property
    def scores(self) -> list[str]:
        return [f"{self.data}/loss", f"{self.data}/perplexity"]

    def rehearse(self, context: Context) -> None:
        context.examples(self.data)

    def __call__(self, context: Context) -> dict[str, float]:
        examples = sorted(context.examples(self.data), key=len)  # alike lengths pad least
        size, runtime = self.batch_size or context.batch_size, context.runtime

        def nats(start: int) -> float:
            batch = Batch(examples[start : start + size], runtime.device)
            with runtime.autocast():
                logits = context.model(batch)
            return float(batch.token_losses(logits).sum(dtype=torch.float64))

        total = sum(runtime.share_out(nats, range(0, len(examples), size)))
        loss = total / sum(len(example.target) for example in examples)
        perplexity = math.inf if loss > 700 else math.exp(loss)  # exp overflows beyond that
        return dict(zip(self.scores, [loss, perplexity], strict=True))
