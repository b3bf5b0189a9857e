"""What every model around a `transformers` network has: adapters, added tokens and a revision."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Literal

import torch

from fw.core import Model
from fw.core.weights import HALF_TYPES
from fw.models import casting, weight_types
from fw.models.adapters import sites
from fw.models.adapters.routing import Adapters
from fw.models.added_tokens import AddedTokens
from fw.models.weight_types import DType, Stored

log = logging.getLogger(__name__)


class HuggingFaceModel(Model):
    encoder_decoder: ClassVar[bool]

    network: Any
    """The `transformers` model."""
    adapters: Adapters
    added_tokens: AddedTokens
    changed_settings: dict[str, Any]
    """What the experiment changed in the network's config."""
    hub_kernels: bool = False
    """Whether transformers may replace its layers by kernels that it downloads."""
    _commit: str | None = None
    _stored = Stored()

    def _prepare_casts(self, dtype: DType) -> None:
        """Call it once `network` is set."""
        casting.use_casting_layers(self.network)
        if isinstance(head := self.network.get_output_embeddings(), casting.CastingLinear):
            head.is_output_layer = True
        if (loaded := weight_types.loaded_type(dtype, self._stored)) in HALF_TYPES:
            self._frozen_dtype = weight_types.frozen_type(dtype, self._stored)
            casting.allow_half_weights(self.network)
            if loaded != self._stored.dtype:
                self._was_rounded = bool(self.network.name_or_path)
                weight_types.check_range(self.network.named_parameters(), ".dtype")

    def add_tokens(
        self,
        tokens: Sequence[str],
        special: bool = True,
        center: Literal["mean", "zero"] = "mean",
        std: float = 0.02,
    ) -> None:
        self.added_tokens.add(
            self.network, self.text.tokenizer, tokens, special, center == "mean", std
        )

    def _generation_settings(self) -> dict[str, Any]:
        return {}

    def blocks(self) -> list[torch.nn.Module]:
        return list(sites.layers(self.network).values())

    def recompute_context(self) -> AbstractContextManager[Any]:
        return self.adapters.using(self.adapters.route)

    def default_trainable(self) -> list[str]:
        """The adapters in use, if there are any, or else the network; and added tokens."""
        chosen = set(self.adapters.parameters(active_only=True))
        if self.adapters.names and not chosen:
            log.warning("No adapter is in use, so by default the whole network trains.")
        chosen = chosen or set(self.network.parameters()) - set(self.adapters.parameters())
        chosen |= set(self.added_tokens.parameters())
        return [name for name, parameter in self.named_parameters() if parameter in chosen]

    def shape(self) -> dict[str, Any]:
        return {"tokens": self.added_tokens.shape(), "adapters": self.adapters.shape()}

    def reshape(self, shape: dict[str, Any]) -> None:
        for group in shape["tokens"][len(self.added_tokens) :]:
            self.add_tokens(group["tokens"], group["special"])
        self.adapters.reshape(shape["adapters"])

    def pinned_arguments(self) -> dict[str, Any]:
        return {"revision": self._commit} if self._commit else {}
