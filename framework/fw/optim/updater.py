"""Everything between a loss and new weights: groups, schedule, clipping and the optimizer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch

from fw.config import Lazy, NonNegative, Positive, UserError
from fw.config.errors import located, suggest
from fw.core import LRScheduler, Stateful
from fw.core.patterns import select


@attrs.frozen(kw_only=True)
class ParamGroup:
    """Parameters with settings of their own. Each joins the first group that it matches."""

    match: Sequence[str]
    name: str | None = None
    lr: NonNegative | None = None
    weight_decay: NonNegative | None = None
    options: Mapping[str, Any] | None = None
    """Any other arguments of the optimizer."""
    lr_scheduler: Lazy[LRScheduler] | None = None
    clip_grad: Positive | None = None
    """If set, the group is clipped by its own norm, apart from the rest."""

    def overrides(self) -> dict[str, Any]:
        named = {"lr": self.lr, "weight_decay": self.weight_decay}
        return {**(self.options or {}), **{k: v for k, v in named.items() if v is not None}}


@attrs.frozen(kw_only=True)
class UpdateRule:
    """How one set of parameters is updated. An algorithm takes one for each extra updater."""

    optimizer: Lazy[torch.optim.Optimizer] = Lazy("optimizer", "adamw")
    lr_scheduler: Lazy[LRScheduler] = Lazy("lr_scheduler", "constant")
    clip_grad: Positive | None = None
    param_groups: Sequence[ParamGroup] = ()

    def __attrs_post_init__(self) -> None:
        names = [group.name for group in self.param_groups if group.name]
        for index, group in enumerate(self.param_groups):
            place = f".param_groups.{index}"
            if group.name and names.count(group.name) > 1:
                raise UserError(f'two groups are named "{group.name}". Rename one.', place)
            Lazy[Any]("optimizer", self.optimizer.config | group.overrides(), place).check()

    def schedules(self) -> list[Lazy[LRScheduler]]:
        return [self.lr_scheduler, *(g.lr_scheduler for g in self.param_groups if g.lr_scheduler)]


@attrs.frozen
class _Group:
    label: str
    parameters: list[torch.nn.Parameter]
    settings: ParamGroup


class Updater:
    """A parameter that took no part in a step keeps `grad = None`, and so is left alone."""

    def __init__(
        self, parameters: Iterable[tuple[str, torch.nn.Parameter]], rule: UpdateRule, max_steps: int
    ) -> None:
        self.rule = rule
        self._groups = _form_groups(dict(parameters), rule.param_groups)
        self.parameters = [parameter for group in self._groups for parameter in group.parameters]
        self.optimizer = rule.optimizer.build(
            [{"params": group.parameters, **group.settings.overrides()} for group in self._groups]
        )
        for key in {key for group in self._groups for key in group.settings.overrides()}:
            if key not in (known := self.optimizer.defaults):
                problem = f'the optimizer has no "{key}" for each group. {suggest(key, known)}'
                raise UserError(problem, ".param_groups")
        self._peaks = [group["lr"] for group in self.optimizer.param_groups]
        self._schedules = [
            (group.settings.lr_scheduler or rule.lr_scheduler).build(max_steps)
            for group in self._groups
        ]
        self._norms: list[torch.Tensor] = []
        self.schedule(0)

    def backward(self, loss: torch.Tensor) -> None:
        """Add to the gradients of this updater's parameters, and of no others."""
        active = [parameter for parameter in self.parameters if parameter.requires_grad]
        if loss.requires_grad and active:
            loss.backward(inputs=active)

    def step(self) -> None:
        """Clip, update, and clear the gradients."""
        norm = self._clip()
        if not torch.isfinite(norm):
            raise FloatingPointError(
                "the gradient is not finite, so training stopped before it could reach the "
                "weights. Try a lower learning rate, a warm-up or clip_grad, with --redo."
            )
        self._norms.append(norm)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)

    def schedule(self, step: int) -> None:
        """Set the rates for the update that follows `step` finished steps of the trainer."""
        groups = zip(self.optimizer.param_groups, self._schedules, self._peaks, strict=True)
        for group, schedule, peak in groups:
            group["lr"] = schedule(step, peak)

    def observe(self, scores: Mapping[str, float]) -> None:
        for schedule in self._schedules:
            if hasattr(schedule, "observe"):
                schedule.observe(scores)

    def rates(self) -> dict[str, float]:
        groups = zip(self._groups, self.optimizer.param_groups, strict=True)
        return {ours.label: float(theirs["lr"]) for ours, theirs in groups}

    def pop_norms(self) -> list[torch.Tensor]:
        """The gradient norm, before clipping, of each update since the last call."""
        norms, self._norms = self._norms, []
        return norms

    def state_dict(self) -> dict[str, Any]:
        schedules = [s.state_dict() if isinstance(s, Stateful) else None for s in self._schedules]
        return {"optimizer": self.optimizer.state_dict(), "schedules": schedules}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        for schedule, saved in zip(self._schedules, state["schedules"], strict=True):
            if isinstance(schedule, Stateful):
                schedule.load_state_dict(saved)

    def _clip(self) -> torch.Tensor:
        together = [p for g in self._groups if not g.settings.clip_grad for p in g.parameters]
        apart = [(g.parameters, g.settings.clip_grad) for g in self._groups if g.settings.clip_grad]
        norms = []
        for parameters, limit in [(together, self.rule.clip_grad), *apart]:
            if gradients := [each.grad for each in parameters if each.grad is not None]:
                norms.append(torch.nn.utils.get_total_norm(gradients))
                if limit:
                    torch.nn.utils.clip_grads_with_norm_(parameters, limit, norms[-1])
        return torch.stack(norms).norm() if norms else self.parameters[0].new_zeros(())


def _form_groups(free: dict[str, torch.nn.Parameter], wanted: Sequence[ParamGroup]) -> list[_Group]:
    if not free:
        raise UserError("there are no parameters to update.")
    names, groups = list(free), []
    for index, settings in enumerate(wanted):
        with located(f".param_groups.{index}.match"):
            matched = select(names, settings.match, "trainable parameter")
            own = [free.pop(name) for name in matched if name in free]
            if not own:
                raise UserError("earlier groups take all that it matches. Put it before them.")
        groups.append(_Group(f"lr/{settings.name or index}", own, settings))
    rest = [_Group("lr", list(free.values()), ParamGroup(match=()))] if free else []
    return rest + groups
