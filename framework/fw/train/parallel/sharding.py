"""A model whose weights FSDP2 spreads over the ranks, block by block."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from fw.config import UserError
from fw.core import Model, Runtime
from fw.core.model import held_in_fp32
from fw.core.runs.weights import HALF_TYPES, widen
from fw.core.runtime import paging
from fw.core.runtime.devices import HALF_PRECISIONS
from fw.core.runtime.shards import Turns
from fw.models.backbone.casting import allow_half_weights
from fw.models.base import HuggingFaceModel

Result = TypeVar("Result")


class _Root(torch.nn.Module):
    """Holds the weights outside the blocks. They stay gathered for a whole objective, which may
    therefore call any method of the model, and its output layer as often as it likes."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class ShardedModel:
    """Shards a model in place, from the host to the device."""

    def __init__(self, model: Model, runtime: Runtime) -> None:
        self.model, self._runtime = model, runtime
        root: Any = _Root(self.model)  # FSDP2 gives it more methods
        self._root = root
        self._blocks: list[Any] = list(self.model.blocks())
        self._turns: Turns | None = None
        self._shard(self.model, [*self._blocks, root])
        self._differentiated: list[Any] = []
        """The blocks that the coming backward pass goes through, by their first forward pass."""
        for block in self._blocks:
            block.register_forward_pre_hook(self._before_block, prepend=True)
            block.register_forward_hook(self._after_block)
            block.set_modules_to_backward_prefetch([root])
        with torch.no_grad():
            self._root(lambda: None)  # the first module to be called becomes FSDP2's root
        self._root.reshard()
        self._weights = list(self.model.parameters())

    def add_frozen(self, model: Model) -> None:
        """Shards its blocks in place. Each rank holds the rest of it, such as its embedding."""
        if self._turns:
            raise UserError("under FSDP2, ask for a frozen model in setup(), and not in a step.")
        paging.offload_weights(model)
        blocks: list[Any] = list(model.blocks())
        self._shard(model, blocks, reshard_after_forward=True)
        widen(held_in_fp32(model.to(self._runtime.device), ()) - set(_parameters_of(blocks)))
        for block in blocks:
            block.register_forward_pre_hook(self._before_block, prepend=True)
        self._blocks += blocks

    def differentiate(self, work: Callable[[], Result]) -> Result:
        """Runs forward passes, whose result a backward pass must follow."""

        def in_turns() -> Result:
            with self._taking_turns():
                return work()

        self._differentiated = []
        result: Result = self._root(in_turns)
        # torch would prefetch by the order of this rank's forward passes, which others lack.
        units = [self._root, *self._differentiated]
        for before, unit in zip(units, [*units[1:], self._root], strict=True):
            unit.set_modules_to_backward_prefetch([before])
        return result

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Inside, each rank may make any passes without gradients."""
        if self._turns:  # as when an objective samples
            yield
            return
        self._root.unshard()
        try:
            hook = self.model.register_state_dict_post_hook(partial(self._after_state_dict))
            with hook, self._taking_turns():
                yield
        finally:
            self._root.reshard()

    def _shard(self, model: Model, units: Sequence[torch.nn.Module], **options: Any) -> None:
        half = HALF_PRECISIONS.get(self._runtime.precision)
        networks = [part for part in model.modules() if isinstance(part, HuggingFaceModel)]
        for network in networks if half else ():
            allow_half_weights(network)
        # Another model's code may need fp32 weights, even under autocast.
        may_be_half = {parameter for network in networks for parameter in network.parameters()}
        wide = held_in_fp32(model, (p for p in model.parameters() if p.requires_grad))
        mesh = init_device_mesh(self._runtime.device.type, (self._runtime.ranks.size,))
        for unit in units:
            own = [each for each in unit.parameters() if not isinstance(each, DTensor)]
            on_host = [parameter.data for parameter in own]
            for each in own:
                is_widened = each in wide and each.dtype in HALF_TYPES
                each.data = each.data.to(
                    self._runtime.device, torch.float32 if is_widened else None
                )
            gathered = half if half and may_be_half.issuperset(own) else torch.float32
            is_double = any(each.dtype == torch.float64 for each in own)
            policy = MixedPrecisionPolicy(gathered, torch.float32, cast_forward_inputs=False)
            policy = MixedPrecisionPolicy() if is_double else policy
            fully_shard(unit, mesh=mesh, mp_policy=policy, **options)
            for parameter, data in zip(own, on_host, strict=True):
                parameter.data = data  # which frees the whole one on the device
                paging.release(data)

    @contextmanager
    def _taking_turns(self) -> Iterator[None]:
        jobs: dict[Hashable, Callable[[], None]] = {self._root: self._gather_root_again}
        jobs |= {block: partial(_gather_for_others, block) for block in self._blocks}
        self._turns = Turns(self._runtime.ranks, jobs, self._weights)
        try:
            with self._turns.taking():
                yield
        finally:
            self._turns = None

    def _before_block(self, block: torch.nn.Module, _inputs: Any) -> None:
        if self._turns:
            self._turns.wait_for(block, with_gradients=torch.is_grad_enabled())

    def _after_block(self, block: torch.nn.Module, _inputs: Any, output: Any) -> None:
        outputs = output if isinstance(output, tuple | list) else [output]
        has_graph = any(isinstance(each, torch.Tensor) and each.requires_grad for each in outputs)
        if has_graph and block not in self._differentiated:
            self._differentiated.append(block)

    def _after_state_dict(self, *_: Any) -> None:
        """FSDP2 has just put the shards back in place of the gathered weights."""
        if self._turns:
            self._turns.wait_for(self._root)
            self._gather_root_again()

    def _gather_root_again(self) -> None:
        self._root.reshard()
        self._root.unshard()


def _parameters_of(blocks: Sequence[torch.nn.Module]) -> Iterator[torch.nn.Parameter]:
    return (parameter for block in blocks for parameter in block.parameters())


def _gather_for_others(block: Any) -> None:
    block.unshard()
    block.reshard()
