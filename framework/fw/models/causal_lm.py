"""Language models that read prompt and target as one sequence."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from fw.config import UserError, register
from fw.core import Batch, Continuation, Example, SoftContinuation
from fw.core.building import conditions
from fw.models.decoding import continuations, stepping
from fw.models.decoding.stepping import Way
from fw.models.language_models import LanguageModel
from fw.models.layouts import packing

log = logging.getLogger(__name__)


@register("model", "causal_lm")
class CausalLM(LanguageModel):
    """Any AutoModelForCausalLM: `pretrained` by hub name or folder, or fresh from `config`."""

    encoder_decoder = False
    _logged_window = False
    _decodes_fast = False

    def _layout(self, batch: Batch) -> tuple[dict[str, Any], torch.Tensor]:
        self._check_tokens(each.tokens for each in batch.examples)
        # The last token predicts nothing, but a router counts it, and so does a position limit.
        reads_last = self._has_auxiliary_loss or self._position_limit
        rows = [each.tokens if reads_last else each.tokens[:-1] for each in batch.examples]
        paths: Sequence[Sequence[int]]
        if self._can_pack(max(map(len, rows))):
            tree = self._prefix_tree(rows)
            inputs, paths = packing.packed_inputs(tree, batch.device), tree.paths
        else:
            ids, mask = self._padded(batch, rows)
            inputs, paths = {"input_ids": ids, "attention_mask": mask}, packing.padded_paths(rows)
        scored = [
            path[position - 1]
            for path, example in zip(paths, batch.examples, strict=True)
            for position in _target_positions(example)
        ]
        return inputs, batch.tensor(scored)

    @property
    def shares_prefixes(self) -> bool:
        return self.packed

    def _study(self, fast_path: bool) -> None:
        super()._study(fast_path)
        if self.packed and self._has_room_for_trials and not conditions().weightless:
            self._decodes_fast = stepping.can_decode_fast(self.network, super().forward)
            if not self._decodes_fast:
                name = self.network.config.model_type
                log.info("%s decodes with its own cache, and reads each prompt separately.", name)

    @cached_property
    def _position_limit(self) -> int | None:
        return stepping.position_limit(self.network.config)

    def _begin_in(self, way: Way, prompts: stepping.Prompts) -> Continuation:
        if way is not Way.PADDED:
            begin = partial(
                continuations.CausalContinuation,
                self.network,
                use_cache=way is Way.BY_LENGTH,
                own_positions=True,
            )
            return stepping.ByLength(begin, prompts)
        if self._position_limit:
            return stepping.PaddedUpTo(self.network, prompts, self._position_limit)
        width = max(map(len, prompts))
        fast = self.packed and self._decodes_fast and width <= (self._longest_packed or width)
        return continuations.CausalContinuation(self.network, prompts, fast=fast)

    def begin_soft(self, prefix: torch.Tensor, memory: int | None = None) -> SoftContinuation:
        if memory is not None:
            raise UserError("a causal_lm attends to the whole sample. Remove it.", ".memory")
        if self._way is Way.UNCACHED:
            raise UserError("stepping from one-hot rows needs a cache, and this model has none.")
        embedding = self.network.get_input_embeddings()
        vocabulary = max(embedding.num_embeddings, self.added_tokens.ids.stop)
        return continuations.SoftCausalContinuation(self.network, prefix, vocabulary)

    def _can_pack(self, width: int) -> bool:
        window = self._longest_packed
        fits = window is None or width <= window
        if self.packed and not fits and not self._logged_window:
            log.info("Batches longer than the attention window (%d tokens) are padded.", window)
            self._logged_window = True
        return self.packed and fits


def _target_positions(example: Example) -> Iterator[int]:
    """Where its scored tokens lie in its whole sequence."""
    position = 0
    for read, scored in example.parts():
        position += len(read)
        yield from range(position, position + len(scored))
        position += len(scored)
