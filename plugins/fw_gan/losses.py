"""The adversarial losses. Scores are [rows, scores], and each loss is their mean."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch.nn.functional import relu, softplus

from fw.core import Discriminator

LossName = Literal[
    "standard", "JS", "KL", "hinge", "tv", "wgan", "rsgan", "ppo", "wgan-gp", "rsgan-gp", "ppo-gp"
]
PairLoss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_EPSILON = 1e-7


class Loss(NamedTuple):
    """Both take the real and the fake scores."""

    discriminator: PairLoss
    generator: PairLoss


def cross_entropy(real: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
    return softplus(-real) + softplus(fake)


def _reweighted(real: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
    weights = fake.detach().flatten().softmax(0).view_as(fake) * fake.numel()
    return weights * fake - real


LOSSES = {
    "standard": Loss(cross_entropy, lambda r, f: softplus(-f)),
    "JS": Loss(cross_entropy, lambda r, f: -softplus(f)),
    "KL": Loss(cross_entropy, lambda r, f: -f),
    "hinge": Loss(lambda r, f: relu(1 - r) + relu(1 + f), lambda r, f: -f),
    "tv": Loss(lambda r, f: f.tanh() - r.tanh(), lambda r, f: -f.tanh()),
    "wgan": Loss(lambda r, f: f - r, lambda r, f: -f),
    "rsgan": Loss(lambda r, f: softplus(f - r), lambda r, f: softplus(r - f)),
    "ppo": Loss(_reweighted, lambda r, f: -f),  # times the clipped ratio
}


def scores_of(discriminator: Discriminator, one_hots: torch.Tensor) -> torch.Tensor:
    scores = discriminator.score(discriminator.embed(one_hots))
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


def gradient_penalty(
    discriminator: Discriminator, real: torch.Tensor, fake: torch.Tensor, alpha: torch.Tensor
) -> torch.Tensor:
    """The mean of (|gradient| - 1)^2, at a point `alpha` of the way from each fake to its real."""
    between = discriminator.embed(torch.lerp(fake.detach(), real, alpha[:, None, None]))
    between = between if between.requires_grad else between.requires_grad_()
    [gradient] = torch.autograd.grad(discriminator.score(between).sum(), between, create_graph=True)
    return ((gradient.flatten(1).square().sum(1) + 1e-12).sqrt() - 1).square().mean()


def odds_of_fake(logits: torch.Tensor, stored: torch.Tensor | float = 1.0) -> torch.Tensor:
    """(1 - a) / (a * stored), where a is the classifier's belief that a row is real."""
    return (-logits).sigmoid() / (logits.sigmoid() * stored).clamp(min=_EPSILON)
