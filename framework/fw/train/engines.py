"""Keeping ranks in step with PyTorch's own engines: DDP and FSDP2."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fw.config import Lazy, UserError
from fw.core import Algorithm, Batch, Model, Objective, Runtime
from fw.core.abilities import MayUseEngine
from fw.core.weights import structural_copy
from fw.optim import Updater


class _Losses(torch.nn.Module):
    """DDP wraps this, so that an objective sees the model itself, and may call it twice."""

    def __init__(self, model: Model, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self._objective = [objective]  # in a list, so that it is not taken for a submodule

    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        return dict(self._objective[0](self.model, batch))


class Engine:
    """No engine: one process, or an algorithm whose updaters reduce the gradients themselves."""

    reduces = False

    def __init__(self, model: Model, objective: Objective, runtime: Runtime) -> None:
        self.runtime = runtime
        self.model = self._place(model)
        """The model that is trained."""
        self._losses: Any = _Losses(self.model, objective)

    def losses(self, batch: Batch) -> Mapping[str, torch.Tensor]:
        with self.runtime.autocast():
            return dict(self._losses(batch))

    def backward(self, updater: Updater, loss: torch.Tensor) -> None:
        if not self.reduces:
            updater.backward(loss)
        elif loss.requires_grad:
            updater.scaled(loss).backward()
        else:  # the other ranks would wait for ever for this one's gradient
            raise UserError(
                "on several ranks every loss needs a gradient. For none, use 0 * logits.sum().",
                ".objective",
            )

    def micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        """Surrounds one forward and backward pass."""
        return nullcontext()

    def whole_model(self, device: torch.device) -> AbstractContextManager[Any]:
        """Inside, the model that the engine was given has all of the present weights."""
        return nullcontext()

    def finish(self) -> None:
        """Leaves that model whole, for the next stage."""

    def _place(self, model: Model) -> Model:
        return model.to(self.runtime.device)


class Replicated(Engine):
    reduces = True

    def __init__(self, model: Model, objective: Objective, runtime: Runtime) -> None:
        super().__init__(model, objective, runtime)
        # Looking for unused parameters lets an adapter be idle, and leaves its gradient None.
        self._losses = torch.nn.parallel.DistributedDataParallel(
            self._losses, find_unused_parameters=True
        )

    def micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self._losses.no_sync()


class Sharded(Engine):
    """Trains a sharded copy. The given model stays plain, and is empty except when it is needed.

    Evaluators and checkpoints therefore never meet a shard, and ranks need not decode in step.
    """

    reduces = True

    def _place(self, model: Model) -> Model:
        self._plain, sharded = model, structural_copy(model)
        mesh = init_device_mesh(self.runtime.device.type, (self.runtime.ranks.size,))
        for part in [*sharded.blocks(), sharded]:
            fully_shard(part, mesh=mesh)
        self._empty()
        return sharded

    @contextmanager
    def whole_model(self, device: torch.device) -> Iterator[None]:
        self._fill(device)
        try:
            yield
        finally:
            self._empty()

    def finish(self) -> None:
        self._fill(torch.device("cpu"))

    @torch.no_grad()
    def _fill(self, device: torch.device) -> None:
        self.model.reshard()  # type: ignore[operator]
        for name, parameter in self._plain.named_parameters():
            shard: Any = self.model.get_parameter(name)
            parameter.data = shard.full_tensor().to(device)
        for name, buffer in self._plain.named_buffers():
            buffer.data = self.model.get_buffer(name).to(device)

    def _empty(self) -> None:
        for parameter in self._plain.parameters():
            parameter.data = parameter.new_empty(0)


def uses_engine(algorithm: Lazy[Algorithm]) -> bool:
    factory: object = algorithm.component.factory
    return isinstance(factory, MayUseEngine) and factory.uses_engine


def choose_engine(runtime: Runtime, algorithm_can_use_one: bool) -> type[Engine]:
    if runtime.ranks.size == 1 or not algorithm_can_use_one:
        return Engine
    return Sharded if runtime.parallel == "fsdp" else Replicated
