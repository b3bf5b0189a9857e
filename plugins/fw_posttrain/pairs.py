"""What the objectives on chosen and rejected answers share."""

from collections.abc import Mapping

import attrs
import torch

from fw import Batch


def both_sides(batch: Batch) -> Batch:
    """The chosen answers and then the rejected ones, so that one pass reads each prompt once."""
    chosen, rejected = batch.variant("chosen"), batch.variant("rejected")
    examples = [*chosen.examples, *rejected.examples]
    return attrs.evolve(batch, examples=examples, whole=examples, rows=())


def pair_values(
    batch: Batch, losses: torch.Tensor, chosen: torch.Tensor, rejected: torch.Tensor
) -> Mapping[str, torch.Tensor]:
    """Means over the pairs, from each one's loss and rewards. A tie is half right."""
    margins = chosen - rejected
    values = {
        "loss": losses,
        "margin": margins,
        "accuracy": 50 * (1 + margins.detach().sign()),
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }
    weights = [example.weight for example in batch.examples]
    factors, total = batch.tensor(weights, losses.dtype), sum(weights) or 1
    return {name: (factors * each).sum() / total for name, each in values.items()}
