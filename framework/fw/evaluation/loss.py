"""Held-out loss."""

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

    def __call__(self, context: Context) -> dict[str, float]:
        examples = sorted(context.examples(self.data), key=len)  # alike lengths pad least
        size, device = self.batch_size or context.batch_size, context.runtime.device
        total = torch.zeros((), dtype=torch.float64, device=device)
        for start in range(0, len(examples), size):
            batch = Batch(examples[start : start + size], device)
            with context.runtime.autocast():
                logits = context.model(batch)
            total += batch.token_losses(logits).sum(dtype=torch.float64)
        loss = total / sum(len(example.target) for example in examples)
        return dict(zip(self.scores, [float(loss), float(loss.exp())], strict=True))
