"""What an objective holds: parameters to train, state to save, and models to leave alone."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from fw.core import Model, Objective, Stateful

log = logging.getLogger(__name__)

PREFIX = "objective."
_TORCH_ATTRIBUTES = set(vars(torch.nn.Module()))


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
        self._known: set[torch.nn.Parameter] = set()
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
            found = {
                PREFIX + name: each
                for name, each in module.named_parameters()
                if each.requires_grad and each not in of_models
            }
        self._known.update(found.values())
        return found

    def state_dict(self) -> dict[str, Any]:
        known = len(self._known)
        self.parameters()
        if len(self._known) > known:
            log.warning(
                "The objective made parameters during a step, and those do not train. "
                "Make them in its constructor, or in setup(training)."
            )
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
        with self._own() as module:
            modes = {part: part.training for part in module.modules()}
        attributes, state = _attributes(self.objective), copy.deepcopy(self.state_dict())
        for name, value in attributes.items():
            if isinstance(value, list | dict | set):
                object.__setattr__(self.objective, name, copy.copy(value))
        for part in modes:
            part.training = False
        try:
            yield
        finally:
            for name in _attributes(self.objective).keys() - attributes.keys():
                object.__delattr__(self.objective, name)
            for name, value in attributes.items():
                object.__setattr__(self.objective, name, value)
            self.load_state_dict(state)
            for part, mode in modes.items():
                part.training = mode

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
    ignored = _TORCH_ATTRIBUTES if isinstance(owner, torch.nn.Module) else ()
    return {
        key: value for part in parts for key, value in (part or {}).items() if key not in ignored
    }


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
