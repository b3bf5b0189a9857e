"""The clipped policy-gradient loss of PPO, with GRPO's penalty for leaving a reference."""

from collections.abc import Mapping

import attrs
import torch

from fw import Batch, Example, Model
from fw.core import Objective
from fw_posttrain import means


@attrs.define(kw_only=True)
class PolicyLoss(Objective):
    """An objective for the samples of one step. Each has its "advantage" in `extra`."""

    clip: tuple[float, float]
    """The lowest and the highest ratio that still has a gradient."""
    temperature: float
    per: means.Per
    reference: Model | None
    beta: float
    _at_sampling: dict[tuple[int, ...], torch.Tensor] = attrs.field(factory=dict, init=False)
    _of_reference: dict[tuple[int, ...], torch.Tensor] = attrs.field(factory=dict, init=False)

    is_separable = True

    def for_new_samples(self) -> "PolicyLoss":
        """A copy that has forgotten the log-probabilities of the old ones."""
        return attrs.evolve(self)

    def __call__(self, model: Model, batch: Batch) -> Mapping[str, torch.Tensor]:
        log_probs, entropy = self._token_values(model, batch)
        # A batch's first pass is made with the weights that drew its samples.
        old = self._at_sampling.setdefault(tuple(batch.rows), log_probs.detach())
        ratio = (log_probs - old).exp()
        by_token = [each.extra["advantage"] for each in batch.examples for _ in each.target]
        advantages = batch.tensor(by_token, log_probs.dtype)
        plain, clipped = ratio * advantages, ratio.clamp(*self.clip) * advantages
        values = {
            "loss": -torch.minimum(plain, clipped),
            "clipped": (clipped < plain).float(),
            "entropy": entropy.detach(),
        }
        if self.reference is not None:
            gap = self._reference_log_probs(self.reference, batch) - log_probs
            # Schulman's estimate of KL(policy, reference). The ratio makes its gradient unbiased.
            values["kl"] = ratio * (gap.exp() - gap - 1)
            values["loss"] = values["loss"] + self.beta * values["kl"]
        logged: means.Per = "token" if self.per == "token" else "example"
        return {
            name: means.mean(batch, each, self.per if name == "loss" else logged)
            for name, each in values.items()
        }

    def weight(self, example: Example) -> float:
        return means.weight_of(example, self.per)

    @torch.no_grad()
    def _reference_log_probs(self, reference: Model, batch: Batch) -> torch.Tensor:
        if (key := tuple(batch.rows)) not in self._of_reference:
            self._of_reference[key], _ = self._token_values(reference, batch)
        return self._of_reference[key]

    def _token_values(self, model: Model, batch: Batch) -> tuple[torch.Tensor, ...]:
        """Each sampled token's log-probability, and the entropy where it was drawn."""

        def of_rows(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            log_probs = (logits / self.temperature).log_softmax(-1)
            entropy = torch.special.entr(log_probs.detach().exp()).sum(-1)
            return torch.stack([log_probs.gather(1, targets[:, None])[:, 0], entropy], 1)

        return model.target_logits(batch).map(of_rows, batch.targets).unbind(1)
