"""Recording which tensors are alive at each moment, and what each is for."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import attrs
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fw.core.runtime import torch_internals
from fw.optim.optimizers import skips_on_device

Use = Literal["weights", "optimizer", "casts", "activations"]


@attrs.define(eq=False)
class _Block:
    size: int
    use: Use = "activations"


class Ledger:
    """For tensors on `meta`. An operation whose result is one of their values gives 1."""

    def __init__(self) -> None:
        self._alive: dict[int, _Block] = {}
        self._events: list[tuple[_Block, int]] = []
        self._trained: dict[int, int] = {}

    @property
    def trained_bytes(self) -> int:
        """Of the parameters that an optimizer has updated."""
        return sum(self._trained.values())

    @contextmanager
    def recording(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
            torch_internals.selecting_everything(),
            torch_internals.intercepting_operations(self._operation),
        ):
            yield

    def note(self, tensors: Iterable[Any], use: Use | None = None) -> None:
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self._alive:
                    block = self._alive[id(storage)] = _Block(storage.nbytes())
                    self._events.append((block, 1))
                    weakref.finalize(storage, self._free, id(storage))
                if use:
                    self._alive[id(storage)].use = use

    def restart(self) -> None:
        """Forgets the past, but not what is still alive."""
        self._events = [(block, 1) for block in self._alive.values()]
        self._trained = {}

    def peak(self, factors: Mapping[Use, float]) -> Counter[Use]:
        """The bytes by use when most were alive, with those of some uses multiplied."""
        now, most = Counter[Use](), Counter[Use]()
        for block, sign in self._events:
            now[block.use] += sign * round(block.size * factors.get(block.use, 1))
            if now.total() > most.total():
                most = now.copy()
        return most

    def _free(self, key: int) -> None:
        self._events.append((self._alive.pop(key), -1))

    def _operation(
        self, operation: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if torch_internals.reads_a_value(operation) and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype, device="cpu").item()
        if torch_internals.is_grouped_product(operation):  # `meta` knows it only in bf16
            narrow = [each.to(torch.bfloat16) for each in args[:2]]
            result = operation(*narrow, *args[2:], **kwargs).to(args[0].dtype)
        else:
            result = operation(*args, **kwargs)
        self.note(result if isinstance(result, list | tuple) else [result])
        return result

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._update_began = len(self._events)
        self._is_fused = skips_on_device(optimizer)
        for group in optimizer.param_groups if self._is_fused else ():
            group["fused"] = False  # `meta` has no such kernel
        vars(optimizer).pop("found_inf", None)

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        trained = [each for group in optimizer.param_groups for each in group["params"]]
        self._trained |= {id(each): each.nbytes for each in trained}
        self.note(trained, "weights")
        self.note((each.grad for each in trained), "optimizer")
        states = (each for state in optimizer.state.values() for each in state.values())
        self.note(states, "optimizer")
        for block, sign in self._events[self._update_began :]:
            if sign > 0 and block.use == "activations":
                block.size = 0 if self._is_fused else block.size
                block.use = "optimizer"
