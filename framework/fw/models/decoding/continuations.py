"""Stepping a `transformers` model token by token. All handling of its cache is here."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

from fw.config import UserError
from fw.core import Continuation, pad_rows, to_tensor
from fw.core.runtime.devices import set_autocast
from fw.models import casting


@contextmanager
def without_head(network: Any) -> Iterator[list[torch.Tensor]]:
    """Collects what the output layer would read. The network's logits are then empty."""
    found: list[torch.Tensor] = []

    def take(_head: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        found.append(arguments[0])
        return arguments[0][:0]

    with (network.get_output_embeddings() or torch.nn.Identity()).register_forward_pre_hook(take):
        yield found
    if not found:
        raise UserError(f"{network.config.model_type} has no separate output layer.")


class StateContinuation:
    def __init__(self, network: Any, begin: Callable[[], Continuation]) -> None:
        self._network = network
        with without_head(network) as found:
            self._inner = begin()
        self.logits = found[0][:, -1]

    def advance(self, tokens: torch.Tensor, rows: torch.Tensor | None = None) -> None:
        with without_head(self._network) as found:
            self._inner.advance(tokens, rows)
        self.logits = found[0][:, -1]


class Cached:
    logits: torch.Tensor

    def __init__(self, network: Any) -> None:
        self._network = network
        self._accepted = inspect.signature(network.forward).parameters
        # transformers renamed this argument within version 5.
        self._key = "cache" if "cache" in self._accepted else "past_key_values"
        self._cache: Any = None
        self._casts: casting.Casts = {}

    def lengthen(self, tokens: int) -> None:
        """For `fw estimate`: the cache becomes as large as after that many more steps."""
        for layer in getattr(self._cache, "self_attention_cache", self._cache).layers:
            if type(layer) is DynamicLayer:
                layer.keys = torch.nn.functional.pad(layer.keys, (0, 0, 0, max(tokens, 0)))
                layer.values = torch.nn.functional.pad(layer.values, (0, 0, 0, max(tokens, 0)))

    def _forward(self, optional: dict[str, Any], **inputs: Any) -> None:
        inputs |= {key: value for key, value in optional.items() if key in self._accepted}
        with casting.keeping(self._casts):
            output = self._network(**inputs, **{self._key: self._cache}, use_cache=True)
        self._cache = getattr(output, self._key, None)
        if not hasattr(self._cache, "reorder_cache"):
            raise UserError(
                f"{self._network.config.model_type} has no key-value cache that fw can use. "
                "Export it, and use its own generate()."
            )
        self.logits = output.logits[:, -1]


class CausalContinuation(Cached):
    def __init__(self, network: Any, prompts: Sequence[Sequence[int]]) -> None:
        super().__init__(network)
        ids, mask = pad_rows([prompt[::-1] for prompt in prompts], network.device)
        self._mask = mask.flip(1)  # padded on the left, so that every row ends in the last column
        self._ids = ids.flip(1)
        self._feed(self._ids)

    def restart(self, prompt: Sequence[int]) -> None:
        """Its one row becomes `prompt`. What the two begin with is not read again."""
        old = self._ids[0].tolist()
        # The last token is always read, for its logits.
        pairs = takewhile(lambda pair: pair[0] == pair[1], zip(old, prompt[:-1], strict=False))
        shared = len(list(pairs))
        # A sliding window or a recurrent layer has forgotten the past, and cannot go back to it.
        rewinds = all(type(layer) is DynamicLayer for layer in self._cache.layers)
        if not shared or (shared < len(old) and not rewinds):
            self._cache, shared = None, 0
        elif shared < len(old):
            self._cache.crop(shared - len(old))
        self._casts = {}
        self._ids = self._ids.new_tensor([list(prompt)])
        self._mask = torch.ones_like(self._ids)
        self._feed(self._ids[:, shared:])

    def advance(self, tokens: torch.Tensor, rows: torch.Tensor | None = None) -> None:
        if rows is not None:
            self._cache.reorder_cache(rows)
            self._ids, self._mask = self._ids[rows], self._mask[rows]
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._feed(tokens[:, None])

    def lengthen(self, tokens: int) -> None:
        super().lengthen(tokens)
        self._mask = torch.nn.functional.pad(self._mask, (0, max(tokens, 0)), value=1)

    def _feed(self, ids: torch.Tensor) -> None:
        positions = (self._mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0)
        optional = {"position_ids": positions, "logits_to_keep": 1}
        self._forward(optional, input_ids=ids, attention_mask=self._mask)


class SoftCausalContinuation(Cached):
    def __init__(self, network: Any, prefix: torch.Tensor, vocabulary: int) -> None:
        super().__init__(network)
        self.vocabulary = vocabulary
        self._length = prefix.shape[1]
        self._table: torch.Tensor | None = None
        if self._length:
            with torch.no_grad():
                self._forward({"logits_to_keep": 1}, input_ids=prefix)

    def __call__(self, one_hots: torch.Tensor) -> torch.Tensor:
        if self._table is None:  # through the layer, which may scale its rows or have added ones
            ids = torch.arange(self.vocabulary, device=one_hots.device)
            self._table = self._network.get_input_embeddings()(ids)
        self._length += 1
        limit = getattr(self._network.config, "max_position_embeddings", None)
        if limit and self._length > limit:
            raise UserError(f"the model has only {limit} positions. Shorten the samples.")
        with set_autocast(one_hots.device, None):  # or each step would keep a cast of the table
            embedded = one_hots.to(self._table.dtype) @ self._table
        self._forward({}, inputs_embeds=embedded[:, None])
        for layer in self._cache.layers:
            layer.keys, layer.values = layer.keys.detach(), layer.values.detach()
        return self.logits

    def detach(self) -> None:
        self._table = None


class Seq2SeqContinuation(Cached):
    def __init__(self, network: Any, prompts: Sequence[Sequence[int]]) -> None:
        super().__init__(network)
        ids, self._mask = pad_rows(prompts, network.device)
        self._encoded = network.get_encoder()(input_ids=ids, attention_mask=self._mask)[0]
        self.advance(to_tensor([network.config.decoder_start_token_id] * len(prompts), ids.device))

    def advance(self, tokens: torch.Tensor, rows: torch.Tensor | None = None) -> None:
        if rows is not None:
            self._cache.reorder_cache(rows)
            self._encoded, self._mask = self._encoded[rows], self._mask[rows]
        self._forward(
            {},
            decoder_input_ids=tokens[:, None],
            encoder_outputs=BaseModelOutput(self._encoded),
            attention_mask=self._mask,
        )
