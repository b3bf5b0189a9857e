"""How parameters are to be updated, and their division into groups."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs
import torch

from fw.base.errors import located
from fw.base.patterns import select
from fw.config import Lazy, NonNegative, Positive, UserError
from fw.core import LRScheduler


@attrs.frozen(kw_only=True)
class ParamGroup:
    """Parameters with settings of their own. Each joins the first group that it matches."""

    match: Sequence[str]
    """The patterns that choose its parameters by their names."""
    name: str | None = None
    """Its rate is logged under this name, or else under its number."""
    lr: NonNegative | None = None
    """Its peak learning rate."""
    weight_decay: NonNegative | None = None
    """Its weight decay."""
    options: Mapping[str, Any] | None = None
    """Any other arguments of the optimizer."""
    optimizer: Lazy[torch.optim.Optimizer] | None = None
    """An optimizer for this group alone, which takes no setting from the main one."""
    lr_scheduler: Lazy[LRScheduler] | None = None
    """Its own schedule."""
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
    """The optimizer, whose `lr` is the peak of the schedule."""
    lr_scheduler: Lazy[LRScheduler] = Lazy("lr_scheduler", "constant")
    """How the learning rate changes from step to step."""
    clip_grad: Positive | None = None
    """A gradient with a larger norm is scaled down to this one."""
    param_groups: Sequence[ParamGroup] = ()
    """Parameters that have settings of their own."""

    def __attrs_post_init__(self) -> None:
        names = [group.name for group in self.param_groups if group.name]
        for index, group in enumerate(self.param_groups):
            place = f".param_groups.{index}"
            if group.name and names.count(group.name) > 1:
                raise UserError(f'two groups are named "{group.name}". Rename one.', place)
            optimizer = group.optimizer or self.optimizer
            Lazy[Any]("optimizer", optimizer.config | group.overrides(), place).check()

    def schedules(self) -> list[Lazy[LRScheduler]]:
        return [self.lr_scheduler, *(g.lr_scheduler for g in self.param_groups if g.lr_scheduler)]


@attrs.frozen
class Group:
    """The parameters that a `ParamGroup` has matched, or those that none has."""

    label: str
    parameters: list[torch.nn.Parameter]
    settings: ParamGroup
    owner: Literal["model", "objective", "algorithm"] = "model"
    """DDP and FSDP2 reduce and shard only the model's."""


def form_groups(free: dict[str, torch.nn.Parameter], wanted: Sequence[ParamGroup]) -> list[Group]:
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
        groups.append(Group(f"lr/{settings.name or index}", own, settings))
    rest = [Group("lr", list(free.values()), ParamGroup(match=()))] if free else []
    return rest + groups


def set_apart(groups: list[Group], outside: set[torch.nn.Parameter]) -> list[Group]:
    """An optimizer cannot take shards and whole tensors in one group."""
    own, others = [], []
    for group in groups:
        if inside := [each for each in group.parameters if each not in outside]:
            own.append(attrs.evolve(group, parameters=inside))
        if rest := [each for each in group.parameters if each in outside]:
            label = f"{group.label}/objective" if inside else group.label
            others.append(Group(label, rest, group.settings, "objective"))
    return own + others
