"""Language models with an encoder for the prompt."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import attrs
import torch

from fw.config import UserError, register
from fw.core import Batch, Continuation
from fw.core.examples import Tokens
from fw.models.backbone import decoder_start
from fw.models.decoding import continuations, stepping
from fw.models.decoding.stepping import Way
from fw.models.language_models import LanguageModel
from fw.models.layouts import packing


@register("model", "seq2seq_lm")
class Seq2SeqLM(LanguageModel):
    """Any AutoModelForSeq2SeqLM, such as T5. The prompt goes to the encoder."""

    encoder_decoder = True

    def _layout(self, batch: Batch) -> tuple[dict[str, Any], torch.Tensor]:
        if any(each.between for each in batch.examples):
            raise UserError("an encoder-decoder cannot score several turns in one sequence.")
        self._check_tokens(each.tokens for each in batch.examples)
        ids, mask = self._padded(batch, [each.prompt for each in batch.examples])
        width = max(len(each.target) for each in batch.examples)
        if width > getattr(self.network.config, "max_decoder_position_embeddings", width):
            raise UserError(
                f"a target has {width} tokens, more than the decoder takes. Shorten it."
            )
        shifted, _ = self._padded(batch, [self._start.inputs(e)[:width] for e in batch.examples])
        inputs = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": shifted}
        paths = packing.padded_paths([each.target for each in batch.examples])
        return inputs, batch.tensor(list(chain.from_iterable(paths)))

    def begin(self, prompts: Sequence[Tokens]) -> Continuation:
        continuation, forced = super().begin(prompts), self._start.forced
        return continuation if forced is None else continuations.Forced(continuation, forced)

    def _study(self, fast_path: bool) -> None:
        is_fresh = "model_type" in self.changed_settings
        is_configured = is_fresh or "decoder_start_token_id" in self.changed_settings
        start = decoder_start.find(self.network, self.text, is_configured)
        # The trial compares decoding with training, so for now they must start alike.
        self._start = attrs.evolve(start, decoding=start.training, wrapped=frozenset())
        super()._study(fast_path)
        self._start = start

    def _begin_in(self, way: Way, prompts: stepping.Prompts) -> Continuation:
        begin = partial(
            continuations.Seq2SeqContinuation,
            self.network,
            start=self._start.decoding,
            use_cache=way is not Way.UNCACHED,
        )
        return begin(prompts) if way is Way.PADDED else stepping.ByLength(begin, prompts)

    def generation_settings(self) -> dict[str, Any]:
        return super().generation_settings() | {
            "decoder_start_token_id": self._start.decoding,
            "forced_bos_token_id": self._start.forced,
        }
