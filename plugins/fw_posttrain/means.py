"""Averaging a value of each scored token, in the three ways that `likelihood` does."""

from typing import Literal

import torch

from fw import Batch, Example

Per = Literal["token", "example", "sequence"]
"""The mean over all tokens, the mean of each example's own mean, or that of each one's sum."""


def weight_of(example: Example, per: Per) -> float:
    return example.weight * (example.scored if per == "token" else 1)


def mean(batch: Batch, token_values: torch.Tensor, per: Per) -> torch.Tensor:
    factors = [each.weight / (each.scored if per == "example" else 1) for each in batch.examples]
    sums = batch.per_example(token_values) * batch.tensor(factors, token_values.dtype)
    return sums.sum() / (sum(weight_of(each, per) for each in batch.examples) or 1)
