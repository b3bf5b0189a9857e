"""What an objective holds: parameters to train, state to save, and models to leave alone."""

import copy
import enum
import random
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers

from fw.core import Model, Objective, Stateful

PREFIX = "objective."
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class ObjectiveParts:
    """It may be a torch module itself, or have modules and parameters among its attributes.

    Its parameters form groups of their own in the main updater. So they are clipped and scheduled
    with the model's, while DDP and FSDP2 see the model alone.
    """

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self._models: set[torch.nn.Module] = set()
        self.trains = True
        """Whether its parameters train. A stage keeps to what it began with."""
        # A whole model that it is built with is a teacher, or the like.
        self.given_models = list(_outermost_models(self._module()))
        self._models.update(self.given_models)

    def leave_out(self, model: torch.nn.Module) -> None:
        self._models.add(model)
        self.given_models = [each for each in self.given_models if each is not model]

    @property
    def has_state(self) -> bool:
        state = self.state_dict()
        return bool(state["modules"] or state["own"])

    def to(self, device: torch.device) -> None:
        with self._own() as module:
            module.to(device)

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        """Those that train."""
        with self._own() as module:
            of_models = {each for model in self._models for each in model.parameters()}
            return {
                PREFIX + name: each
                for name, each in module.named_parameters()
                if each.requires_grad and each not in of_models
            }

    def state_dict(self) -> dict[str, Any]:
        with self._own() as module:
            own = self._other_state()
            return {
                "modules": module.state_dict(),
                "own": own.state_dict() if own else None,
                "trains": self.trains,
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.trains = state["trains"]
        if state["modules"] is None:  # nothing of it was saved
            return
        with self._own() as module:
            if own := self._other_state():
                own.load_state_dict(state["own"])
            module.load_state_dict(state["modules"])

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """With dropout off. Whatever it counts or remembers inside is forgotten afterwards."""
        with self.forgetting() as modules:
            for module in modules:
                module.training = False
            yield

    @contextmanager
    def forgetting(self) -> Iterator[list[torch.nn.Module]]:
        """Gives its own modules. They and it work on copies of their attributes, until it ends."""
        with self._own() as module:
            modules = list(module.modules())
        state = copy.deepcopy(self.state_dict())
        helpers = [
            each
            for each in _attributes(self.objective).values()
            if type(each).__module__ == type(self.objective).__module__
            and not isinstance(each, torch.nn.Module | enum.Enum)
        ]
        owners = {id(each): each for each in [self.objective, *modules, *helpers]}.values()
        originals = [(owner, _attributes(owner)) for owner in owners]
        for owner, attributes in originals:
            _set_attributes(owner, {name: _copied(value) for name, value in attributes.items()})
        try:
            yield modules
        finally:
            for owner, attributes in originals:
                _set_attributes(owner, attributes)
            self.load_state_dict(state)

    def _other_state(self) -> Stateful | None:
        objective: object = self.objective
        is_module = isinstance(objective, torch.nn.Module)
        return objective if isinstance(objective, Stateful) and not is_module else None

    def _module(self) -> torch.nn.Module:
        if isinstance(self.objective, torch.nn.Module):
            return self.objective
        holder = torch.nn.Module()
        for name, part in _torch_parts(_attributes(self.objective), ""):
            members: Any = (
                holder._modules if isinstance(part, torch.nn.Module) else holder._parameters
            )
            members[name] = part
        return holder

    @contextmanager
    def _own(self) -> Iterator[torch.nn.Module]:
        """Without the models in it, or any layer of theirs."""
        module = self._module()
        foreign = {part for model in self._models for part in model.modules()}
        links = [
            (parent, name, child)
            for parent in module.modules()
            if parent not in foreign
            for name, child in parent._modules.items()
            if child in foreign
        ]
        for parent, name, _ in links:
            parent._modules[name] = None
        try:
            yield module
        finally:
            for parent, name, child in links:
                parent._modules[name] = child


def _attributes(owner: object) -> dict[str, Any]:
    state = object.__getstate__(owner)  # a dict, or a pair of them if it has slots
    parts: Any = state if isinstance(state, tuple) else [state]
    return {key: value for part in parts for key, value in (part or {}).items()}


def _set_attributes(owner: object, attributes: Mapping[str, Any]) -> None:
    for name in _attributes(owner).keys() - attributes.keys():
        object.__delattr__(owner, name)
    for name, value in attributes.items():
        object.__setattr__(owner, name, value)


def _copied(value: Any) -> Any:
    """If it can be changed in place, and is no weight."""
    if isinstance(value, torch.Tensor):
        return (
            value if value.requires_grad or isinstance(value, torch.nn.Parameter) else value.clone()
        )
    if isinstance(value, _GENERATORS):
        return copy.deepcopy(value)
    return copy.copy(value) if isinstance(value, list | dict | set | deque) else value


def _torch_parts(value: Any, name: str) -> Iterator[tuple[str, torch.nn.Module | torch.Tensor]]:
    if isinstance(value, torch.nn.Module | torch.nn.Parameter):
        yield name, value
    elif isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            own = str(key).replace(".", "_")
            yield from _torch_parts(each, f"{name}_{own}" if name else own)


def _outermost_models(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in module.children():
        if isinstance(child, Model | transformers.PreTrainedModel):
            yield child
        else:
            yield from _outermost_models(child)
