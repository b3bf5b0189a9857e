"""Trying a network again with adapters that may look at other positions than their own."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import attrs
import torch

from fw.models.adapters.bottleneck import Bottleneck
from fw.models.adapters.lora import LowRank
from fw.models.adapters.routing import Adapters
from fw.models.backbone.traits import Traits
from fw.models.decoding import stepping
from fw.models.layouts.layout import Layout
from fw.models.layouts.trial import joins_alike

log = logging.getLogger(__name__)

_BY_POSITION = (LowRank, Bottleneck)


@attrs.define(eq=False)
class AdapterTrial:
    """Keeps a layout's traits true of all its network's adapters, since any may come into use."""

    layout: Layout
    predicts_next: bool
    _before: Traits | None = None
    """Those of the network alone, while an adapter needs others."""

    @torch.no_grad()
    def __call__(self, adapters: Adapters) -> None:
        layout, network = self.layout, self.layout.network
        traits = layout.traits = self._before or layout.traits
        self._before = None
        parts = [part for name in adapters.names for part in adapters.modules(name).values()]
        unknown = [part for part in parts if type(part) not in _BY_POSITION]
        if not unknown or network.device.type == "meta":
            return
        with adapters.using(dict.fromkeys(adapters.names, 1.0)), _disturbed(network, unknown):
            if traits.can_pack and not joins_alike(network, traits):
                log.info("An adapter looks at other positions, so batches are padded.")
                layout.traits = attrs.evolve(traits, can_pack=False, decodes_fast=False)
            if self.predicts_next and not layout.traits.can_pack and traits.cache != "none":
                cache = stepping.choose_cache(layout, allows_lookahead=True)
                layout.traits = attrs.evolve(layout.traits, cache=cache)
        if layout.traits != traits:
            self._before = traits


@contextmanager
def _disturbed(network: torch.nn.Module, parts: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Without dropout, and with noise on their weights: most adapters do nothing at first."""
    modes = {module: module.training for module in network.modules()}
    tensors = [each for part in parts for each in (*part.parameters(), *part.buffers())]
    values = {each: each.data for each in tensors if each.is_floating_point()}
    network.eval()
    try:
        random = torch.Generator().manual_seed(0)
        for tensor, value in values.items():
            noise = torch.randn(value.shape, generator=random, device="cpu")
            tensor.data = value + 0.3 * noise.to(value)
        yield
    finally:
        for tensor, value in values.items():
            tensor.data = value
        for module, training in modes.items():
            module.training = training
