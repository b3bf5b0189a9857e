"""Language models that read prompt and target as one sequence."""

import logging
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch

from fw.config import UserError, register
from fw.core import Batch, Continuation, SoftContinuation
from fw.models.decoding import continuations, stepping
from fw.models.decoding.stepping import Way
from fw.models.fast import packing
from fw.models.language_models import LanguageModel, scored_positions

log = logging.getLogger(__name__)


@register("model", "causal_lm")
class CausalLM(LanguageModel):
    """Any AutoModelForCausalLM: `pretrained` by hub name or folder, or fresh from `config`."""

    encoder_decoder = False
    _logged_window = False

    def _layout(self, batch: Batch) -> tuple[dict[str, Any], torch.Tensor]:
        self._check_tokens(each.tokens for each in batch.examples)
        # The last token predicts nothing, but a router counts it, and so does a position limit.
        reads_last = self._has_auxiliary_loss or self._position_limit
        rows = [each.tokens if reads_last else each.tokens[:-1] for each in batch.examples]
        width = max(map(len, rows))
        if self._can_pack(width):
            inputs = packing.packed_inputs(rows, batch.device)
            offsets = [0, *accumulate(map(len, rows[:-1]))]
        else:
            ids, mask = self._padded(batch, rows)
            inputs = {"input_ids": ids, "attention_mask": mask}
            offsets = list(range(0, width * len(rows), width))
        starts = [
            at + len(each.prompt) - 1 for at, each in zip(offsets, batch.examples, strict=True)
        ]
        return inputs, scored_positions(batch, starts)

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
        return continuations.CausalContinuation(self.network, prompts)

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
