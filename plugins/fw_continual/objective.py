"""The loss: solving the task, and writing examples of it."""

from collections.abc import Sequence

import attrs
import torch

from fw import Batch, Example, Model, UserError, register
from fw.config import NonNegative, Positive
from fw_continual.model import ContinualLM, continual
from fw_continual.text import ANSWER


@register("objective", "task_likelihood")
@attrs.frozen(kw_only=True)
class TaskLikelihood:
    """CE_task + generator_weight * CE_generator, from one forward pass over both sequences.

    [ANS] counts as `answer_weight` targets. While a path is undecided, `entropy_weight` times the
    entropy of its choices is added. After an `anchor` stage, so is `ewc_weight` times EWC's term.
    """

    generator_weight: NonNegative = 0.25
    answer_weight: Positive = 5.0
    entropy_weight: NonNegative = 0.01
    ewc_weight: NonNegative = 1e6

    def weight(self, example: Example) -> float:
        return len(example.target)

    def __call__(self, model: Model, batch: Batch) -> dict[str, torch.Tensor]:
        model, own = continual(model), self._total(batch.examples)
        written = _as_written(model, batch.examples) if self.generator_weight else []
        both = Batch([*batch.examples, *written], batch.device)
        losses = both.token_losses(model(both))
        values = {"task_loss": losses[:own].mean()}
        total = values["task_loss"]
        if written:
            answer = model.text.token(ANSWER)
            weights = 1 + (self.answer_weight - 1) * (both.targets[own:] == answer).to(losses.dtype)
            targets = [token for each in _as_written(model, batch.whole) for token in each.target]
            whole = len(targets) + (self.answer_weight - 1) * targets.count(answer)
            # The batch's share follows the task's targets, and this term has other ones.
            denominator = whole * own / self._total(batch.whole)
            values["generator_loss"] = (weights * losses[own:]).sum() / denominator
            total = total + self.generator_weight * values["generator_loss"]
        if model.choices:
            values["entropy"] = model.entropy()
            total = total + self.entropy_weight * values["entropy"]
        if model.anchors:
            values["penalty"] = self.ewc_weight * _distance_from_anchors(model)
            total = total + values["penalty"]
        return {"loss": total, **values}

    def _total(self, examples: Sequence[Example]) -> int:
        return sum(len(example.target) for example in examples)


def _as_written(model: ContinualLM, examples: Sequence[Example]) -> list[Example]:
    if any(example.task is None for example in examples):
        raise UserError("an example belongs to no task. Read the data through name: 'task'.")
    skipped = len(model.text.opening)
    return [
        Example(model.generator_prompt(task), each.prompt[skipped:] + each.target, task=task)
        for each in examples
        if (task := each.task)
    ]


def _distance_from_anchors(model: ContinualLM) -> torch.Tensor:
    terms = [
        (anchor.get_buffer("importance") * (weight - anchor.get_buffer("value")).square()).sum()
        for weight, anchor in zip(model.parameters(), model.anchors, strict=True)
    ]
    return torch.stack(terms).sum()
