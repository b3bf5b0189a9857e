"""Keeping ranks in step with PyTorch's own engines: DDP and FSDP2."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from fw.config import Lazy, UserError, with_defaults
from fw.core import Algorithm, Batch, Model, Objective, Runtime, StageContext
from fw.core.building import conditions
from fw.core.model import held_in_fp32
from fw.core.runs.stored_models import load_weights
from fw.core.runs.weights import widen
from fw.core.runtime.phases import phase
from fw.optim import Updater
from fw.train.parallel.buffers import ChangingBuffers
from fw.train.parallel.sharding import ShardedModel


class _Losses(torch.nn.Module):
    """DDP wraps this, so that an objective sees the model itself, and may call it twice."""

    def __init__(self, model: Model, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self._objective = [objective]  # in a list, so that it is not taken for a submodule

    def forward(self, batch: Batch, objective: Objective | None) -> dict[str, torch.Tensor]:
        chosen = self._objective[0] if objective is None else objective
        return dict(chosen(self.model, batch))


class Engine:
    """No engine: one process, or an algorithm whose updaters reduce the gradients themselves."""

    reduces = False

    def __init__(self, model: Model, objective: Objective, runtime: Runtime) -> None:
        self.runtime = runtime
        self.unsharded = model
        self.model = self._place(model)
        """The model that is trained."""
        self._losses: Any = _Losses(self.model, objective)

    def losses(
        self, batch: Batch, objective: Objective | None = None
    ) -> Mapping[str, torch.Tensor]:
        with phase("forward pass"), self.runtime.autocast():
            return dict(self._losses(batch, objective))

    def backward(self, updater: Updater, loss: torch.Tensor) -> None:
        if not self.reduces:
            updater.backward(loss)
        elif loss.requires_grad:
            with phase("backward pass"):
                updater.scaled(loss).backward()
        else:  # the other ranks would wait for ever for this one's gradient
            raise UserError(
                "on several ranks every loss needs a gradient. For none, use 0 * logits.sum().",
                ".objective",
            )

    def micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        """Surrounds one forward and backward pass."""
        return nullcontext()

    def evaluating(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def finish(self, context: StageContext) -> None:
        """After the last save. Leaves the trained model in `context`, for the next stage."""

    def place_frozen(self, model: Model) -> Model:
        return Engine._place(self, model)

    def _place(self, model: Model) -> Model:
        model.to(self.runtime.device)
        widen_trained(model, [each for each in model.parameters() if each.requires_grad])
        return model


def widen_trained(model: Model, trained: Iterable[torch.Tensor]) -> None:
    if not conditions().is_dry_run:
        widen(held_in_fp32(model, trained))


class _SeveralRanks(Engine):
    reduces = True

    def __init__(self, model: Model, objective: Objective, runtime: Runtime) -> None:
        super().__init__(model, objective, runtime)
        self._buffers = ChangingBuffers(self.model, runtime.ranks)

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        with nullcontext() if last else self._accumulating():
            yield
        if last:
            self._buffers.broadcast()

    def _accumulating(self) -> AbstractContextManager[Any]:
        return nullcontext()


class Replicated(_SeveralRanks):
    def __init__(self, model: Model, objective: Objective, runtime: Runtime) -> None:
        super().__init__(model, objective, runtime)
        # Looking for unused parameters lets an adapter be idle, and leaves its gradient None.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers`")  # older torch has no other
            self._losses = torch.nn.parallel.DistributedDataParallel(
                self._losses, find_unused_parameters=True, broadcast_buffers=False
            )

    def _accumulating(self) -> AbstractContextManager[Any]:
        no_sync: AbstractContextManager[Any] = self._losses.no_sync()
        return no_sync


class Sharded(_SeveralRanks):
    """Trains, evaluates and saves a sharded copy of the model that it is given."""

    def _place(self, model: Model) -> Model:
        self._sharded = ShardedModel(model, self.runtime)
        return self._sharded.model

    def place_frozen(self, model: Model) -> Model:
        self._sharded.add_frozen(model)
        return model

    def losses(
        self, batch: Batch, objective: Objective | None = None
    ) -> Mapping[str, torch.Tensor]:
        return self._sharded.differentiate(partial(super().losses, batch, objective))

    def evaluating(self) -> AbstractContextManager[Any]:
        return self._sharded.reading()

    def finish(self, context: StageContext) -> None:
        context.model = self.unsharded
        load_weights(context.model, context.checkpoints.all()[-1].path)
        for name, buffer in context.model.named_buffers():
            buffer.data = self.model.get_buffer(name).cpu()


def uses_engine(algorithm: Lazy[Algorithm]) -> bool:
    return with_defaults(Algorithm, algorithm.component.factory).uses_engine


def choose_engine(runtime: Runtime, algorithm_can_use_one: bool) -> type[Engine]:
    if runtime.ranks.size == 1 or conditions().weightless or not algorithm_can_use_one:
        return Engine
    return Sharded if runtime.parallel == "fsdp" else Replicated
