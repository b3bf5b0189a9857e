"""Everything between a loss and new weights: groups, schedule, clipping and the optimizer."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

import attrs
import torch

from fw.base.errors import located, suggest
from fw.base.patterns import select
from fw.config import Lazy, NonNegative, Positive, UserError
from fw.core import LRScheduler, Runtime, Stateful
from fw.core.abilities import ObservesScores
from fw.optim import gradients
from fw.optim.optimizers import skips_on_device, supports_sharding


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
    optional: bool = False
    """Whether a pattern may match nothing, as when a part is frozen, or named otherwise."""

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
    owner: Literal["model", "objective", "algorithm"] = "model"
    """DDP and FSDP2 reduce and shard only the model's."""


class Updater:
    """A parameter that took no part in a step keeps `grad = None`, and so is left alone."""

    def __init__(
        self,
        parameters: Iterable[tuple[str, torch.nn.Parameter]],
        rule: UpdateRule,
        max_steps: int,
        runtime: Runtime | None = None,
        engine_reduces: bool = False,
        *,
        of_objective: Collection[torch.nn.Parameter] = (),
    ) -> None:
        """`of_objective` are those among `parameters` that are no part of the model."""
        runtime = runtime or Runtime()
        self.rule, self._ranks, self._engine_reduces = rule, runtime.ranks, engine_reduces
        self._scale = gradients.LossScale(runtime.device) if runtime.precision == "fp16" else None
        groups = _form_groups(dict(parameters), rule.param_groups)
        self._groups = _set_apart(groups, set(of_objective))
        self.parameters = [parameter for group in self._groups for parameter in group.parameters]
        self.optimizer = rule.optimizer.build(
            [{"params": group.parameters, **group.settings.overrides()} for group in self._groups]
        )
        if runtime.parallel == "fsdp" and not supports_sharding(self.optimizer):
            name = type(self.optimizer).__name__
            raise UserError(f"{name} cannot work on shards. Use parallel: 'ddp'.", ".optimizer")
        for key in {key for group in self._groups for key in group.settings.overrides()}:
            if key not in (known := self.optimizer.defaults):
                problem = f'the optimizer has no "{key}" for each group. {suggest(key, known)}'
                raise UserError(problem, ".param_groups")
        self._peaks = [group["lr"] for group in self.optimizer.param_groups]
        self._schedules = [
            (group.settings.lr_scheduler or rule.lr_scheduler).build(max_steps)
            for group in self._groups
        ]
        self._max_steps = max_steps
        self._norms: list[torch.Tensor] = []
        self.schedule(0)

    @property
    def groups(self) -> dict[str, list[torch.nn.Parameter]]:
        """By the name that each one's rate is logged under."""
        return {group.label: group.parameters for group in self._groups}

    def add_group(self, name: str, parameters: Iterable[torch.nn.Parameter]) -> None:
        """Parameters of the algorithm's own, to be updated with the rest, without weight decay."""
        group = _Group(f"lr/{name}", list(parameters), ParamGroup(match=()), "algorithm")
        self._give_up(group.parameters)
        if group.label in self.groups:
            raise UserError(f'the algorithm needs the name "{name}". Rename that group.')
        no_decay = {"weight_decay": 0.0} if "weight_decay" in self.optimizer.defaults else {}
        self.optimizer.add_param_group({"params": group.parameters, **no_decay})
        self._groups.append(group)
        self.parameters += group.parameters
        self._peaks.append(self.optimizer.defaults["lr"])
        self._schedules.append(self.rule.lr_scheduler.build(self._max_steps))

    def _give_up(self, parameters: Iterable[torch.nn.Parameter]) -> None:
        """Any of the objective's among these are left to whoever now asks for them."""
        taken, theirs = set(parameters), self.optimizer.param_groups
        for index, group in reversed(list(enumerate(self._groups))):
            if group.owner == "objective":
                group.parameters[:] = [each for each in group.parameters if each not in taken]
                theirs[index]["params"] = list(group.parameters)
            if not group.parameters:
                del self._groups[index], theirs[index], self._peaks[index], self._schedules[index]
        self.parameters = [parameter for group in self._groups for parameter in group.parameters]

    def _give_up_objective(self) -> bool:
        """Returns whether it had any."""
        own = [p for group in self._groups if group.owner == "objective" for p in group.parameters]
        self._give_up(own)
        return bool(own)

    def backward(self, loss: torch.Tensor) -> None:
        """Add to the gradients of this updater's parameters, and of no others."""
        if self._engine_reduces:
            raise UserError("under uses_engine, only training.accumulate may run a backward pass.")
        active = [parameter for parameter in self.parameters if parameter.requires_grad]
        if loss.requires_grad and active:
            self.scaled(loss).backward(inputs=active)

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        """In fp16, times the factor that `step` takes out of the gradients again."""
        return loss * self._scale.value if self._scale else loss

    def step(self) -> None:
        """Reduce, unscale, clip, update and clear. A gradient that is not finite is skipped."""
        with torch.no_grad():
            ours = [g for g in self._groups if g.owner != "model" or not self._engine_reduces]
            if self._ranks.size > 1 and ours:
                gradients.average_over_ranks([p for g in ours for p in g.parameters], self._ranks)
            if self._scale:
                self._scale.unscale(_gradients(self.parameters))
            norm = self._clip()
        finite = norm.isfinite()  # the same on every rank, since the gradient is
        self._norms.append(norm)
        self._update(finite)
        self.optimizer.zero_grad(set_to_none=True)
        if self._scale:
            self._scale.update(finite)

    def _update(self, finite: torch.Tensor) -> None:
        # Fused optimizers can skip on the device. For the others, the host has to look.
        if skips_on_device(self.optimizer):
            self.optimizer.found_inf = (~finite).float()  # type: ignore[attr-defined]
            self.optimizer.step()
        elif finite:
            self.optimizer.step()

    def schedule(self, step: int) -> None:
        """Set the rates for the update that follows `step` finished steps of the trainer."""
        groups = zip(self.optimizer.param_groups, self._schedules, self._peaks, strict=True)
        for group, schedule, peak in groups:
            group["lr"] = schedule(step, peak)

    def observe(self, scores: Mapping[str, float]) -> None:
        for schedule in self._schedules:
            if isinstance(schedule, ObservesScores):
                schedule.observe(scores)

    def settings(self) -> dict[str, float]:
        """Each group's present rate and, in fp16, the loss scale."""
        groups = zip(self._groups, self.optimizer.param_groups, strict=True)
        rates = {ours.label: float(theirs["lr"]) for ours, theirs in groups}
        return rates | ({"loss_scale": float(self._scale.value)} if self._scale else {})

    def pop_norms(self) -> list[torch.Tensor]:
        """The gradient norm, before clipping, of each update since the last call."""
        norms, self._norms = self._norms, []
        return norms

    def state_dict(self) -> dict[str, Any]:
        schedules = [s.state_dict() if isinstance(s, Stateful) else None for s in self._schedules]
        return {
            "optimizer": gradients.sorted_state(self.optimizer),
            "schedules": schedules,
            "loss_scale": self._scale and self._scale.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        gradients.load_whole_state(self.optimizer, state["optimizer"])
        if self._scale and state["loss_scale"]:
            self._scale.load_state_dict(state["loss_scale"])
        for schedule, saved in zip(self._schedules, state["schedules"], strict=True):
            if isinstance(schedule, Stateful):
                schedule.load_state_dict(saved)

    def _clip(self) -> torch.Tensor:
        together = [p for g in self._groups if not g.settings.clip_grad for p in g.parameters]
        apart = [(g.parameters, g.settings.clip_grad) for g in self._groups if g.settings.clip_grad]
        norms = []
        for parameters, limit in [(together, self.rule.clip_grad), *apart]:
            if present := _gradients(parameters):
                norms.append(gradients.total_norm(present))
                if limit:
                    gradients.clip(parameters, limit, norms[-1])
        if not norms:
            return gradients.local(self.parameters[0]).new_zeros(())
        total: torch.Tensor = torch.stack(norms).norm()
        return total


def _gradients(parameters: Iterable[torch.nn.Parameter]) -> list[torch.Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _form_groups(free: dict[str, torch.nn.Parameter], wanted: Sequence[ParamGroup]) -> list[_Group]:
    if not free:
        raise UserError("there are no parameters to update.")
    names, groups = list(free), []
    for index, settings in enumerate(wanted):
        with located(f".param_groups.{index}.match"):
            matched = select(names, settings.match, "trainable parameter", settings.optional)
            if not matched:
                continue
            own = [free.pop(name) for name in matched if name in free]
            if not own:
                raise UserError("earlier groups take all that it matches. Put it before them.")
        groups.append(_Group(f"lr/{settings.name or index}", own, settings))
    rest = [_Group("lr", list(free.values()), ParamGroup(match=()))] if free else []
    return rest + groups


def _set_apart(groups: list[_Group], outside: set[torch.nn.Parameter]) -> list[_Group]:
    """An optimizer cannot take shards and whole tensors in one group."""
    own, others = [], []
    for group in groups:
        if inside := [each for each in group.parameters if each not in outside]:
            own.append(attrs.evolve(group, parameters=inside))
        if rest := [each for each in group.parameters if each in outside]:
            label = f"{group.label}/objective" if inside else group.label
            others.append(_Group(label, rest, group.settings, "objective"))
    return own + others
