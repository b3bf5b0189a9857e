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
    """The weight of the loss for writing whole examples, beside that for answering."""
    answer_weight: Positive = 5.0
    """The token [ANS] counts as this many targets."""
    entropy_weight: NonNegative = 0.01
    """The weight of the choices' entropy, while a path is undecided."""
    ewc_weight: NonNegative = 1e6
    """The weight of EWC's penalty, after an `anchor` stage."""

    is_separable = True

    def weight(self, example: Example) -> float:
        return example.weight * len(example.target)

    def __call__(self, model: Model, batch: Batch) -> dict[str, torch.Tensor]:
        model, task_targets = continual(model), len(batch.targets)
        generator = _generator_examples(model, batch.examples) if self.generator_weight else []
        both = Batch([*batch.examples, *generator], batch.device)
        with model.auxiliary_losses() as auxiliary:
            losses = -model.target_log_probs(both)
        weights = [each.weight for each in both.examples for _ in each.target]
        losses = losses * both.tensor(weights, losses.dtype)
        values = {"task_loss": losses[:task_targets].sum() / (_count_targets(batch.examples) or 1)}
        total = values["task_loss"]
        if generator:
            values["generator_loss"] = self._generator_loss(
                model, batch, both.targets[task_targets:], losses[task_targets:]
            )
            total = total + self.generator_weight * values["generator_loss"]
        if auxiliary:
            values["aux_loss"] = torch.stack(auxiliary).sum()
            total = total + values["aux_loss"]
        if model.choices:
            values["entropy"] = model.entropy()
            total = total + self.entropy_weight * values["entropy"]
        if model.anchors:
            values["penalty"] = self.ewc_weight * _ewc_penalty(model)
            total = total + values["penalty"]
        return {"loss": total, **values}

    def _generator_loss(
        self, model: ContinualLM, batch: Batch, targets: torch.Tensor, losses: torch.Tensor
    ) -> torch.Tensor:
        """`targets` and `losses` are those of the batch's generator examples."""
        answer = model.text.token(ANSWER)
        weights = 1 + (self.answer_weight - 1) * (targets == answer).to(losses.dtype)
        whole_weight = sum(
            each.weight * (len(each.target) + (self.answer_weight - 1) * each.target.count(answer))
            for each in _generator_examples(model, batch.whole)
        )
        # The batch's share follows the task's targets, and this term has other ones.
        own, every = _count_targets(batch.examples), _count_targets(batch.whole)
        return (weights * losses).sum() / (whole_weight * own / every if own else 1)


def _count_targets(examples: Sequence[Example]) -> float:
    return sum(example.weight * len(example.target) for example in examples)


def _generator_examples(model: ContinualLM, examples: Sequence[Example]) -> list[Example]:
    if any(example.task is None for example in examples):
        raise UserError("an example belongs to no task. Read the data through name: 'task'.")
    skipped = len(model.text.opening)
    return [
        Example(
            model.generator_prompt(task),
            each.prompt[skipped:] + each.target,
            task=task,
            weight=each.weight,
        )
        for each in examples
        if (task := each.task)
    ]


def _ewc_penalty(model: ContinualLM) -> torch.Tensor:
    terms = [
        (anchor.get_buffer("importance") * (weight - anchor.get_buffer("value")).square()).sum()
        for weight, anchor in zip(model.parameters(), model.anchors, strict=True)
    ]
    return torch.stack(terms).sum()
