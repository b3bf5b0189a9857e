"""Keeping the ranks' buffers equal, such as running statistics, without sending constant ones."""

import torch
import torch.distributed as dist

from fw.core.runtime import torch_internals
from fw.core.runtime.ranks import Ranks


class ChangingBuffers:
    def __init__(self, model: torch.nn.Module, ranks: Ranks) -> None:
        self._ranks = ranks
        self._modules = [module for module in model.modules() if _own_buffers(module)]
        self._seen = [_state(module) for module in self._modules]

    def broadcast(self) -> None:
        """The main rank's, for each module in which any rank has changed one."""
        if not self._modules:
            return
        pairs = zip(self._modules, self._seen, strict=True)
        changed = self._ranks.highest([int(_has_changed(*pair)) for pair in pairs])
        for number, module in enumerate(self._modules):
            if changed[number]:
                for buffer in _own_buffers(module):
                    dist.broadcast(shared := buffer.detach().contiguous(), 0)
                    buffer.detach().copy_(shared)
                self._seen[number] = _state(module)


def _own_buffers(module: torch.nn.Module) -> list[torch.Tensor]:
    return list(module.buffers(recurse=False))


def _state(module: torch.nn.Module) -> list[tuple[int, int | None]]:
    return [(each.data_ptr(), torch_internals.version(each)) for each in _own_buffers(module)]


def _has_changed(module: torch.nn.Module, seen: list[tuple[int, int | None]]) -> bool:
    return _state(module) != seen or any(version is None for _, version in seen)
