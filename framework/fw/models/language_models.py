"""Hugging Face language models as `fw` models."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import transformers

from fw.config import HubName, Lazy, UserError, register
from fw.core import Adapter, Batch, Continuation, Example, SoftContinuation, TextFormat
from fw.core.building import conditions
from fw.core.examples import Tokens
from fw.core.weights import widen
from fw.models import export_formats, loading, logit_pieces, weight_types
from fw.models.adapters.routing import Adapters
from fw.models.added_tokens import AddedTokens
from fw.models.decoding import continuations
from fw.models.fast import layers, packing
from fw.models.hugging_face import HuggingFaceModel
from fw.models.logit_changes import LogitChange, find_change
from fw.models.weight_types import DType

log = logging.getLogger(__name__)


class LanguageModel(HuggingFaceModel):
    """A network that predicts the next token."""

    def __init__(
        self,
        pretrained: HubName | None = None,
        revision: str | None = None,
        config: Mapping[str, Any] | None = None,
        tokenizer: HubName | None = None,
        adapter: Lazy[Adapter] | None = None,
        fast_path: bool = True,
        prompt_prefix: str = "",
        dtype: DType = "auto",
        hub_kernels: bool = False,
    ) -> None:
        super().__init__()
        self.changed_settings = dict(config or {})
        dtype = weight_types.from_settings(dtype, self.changed_settings)
        if hub_kernels and not pretrained:
            raise UserError("it is only for a pretrained model. Remove it.", ".hub_kernels")
        self.hub_kernels = hub_kernels
        if pretrained:
            vocabulary = self._load_pretrained(pretrained, revision, tokenizer, dtype)
        else:
            vocabulary = loading.load_tokenizer(tokenizer or loading.BYTES, None, ".tokenizer")
            self._make_network(loading.fresh_config(self.changed_settings, vocabulary), dtype)
        rows = self.network.get_input_embeddings().num_embeddings
        if len(vocabulary) > rows:
            problem = f"it has {len(vocabulary)} tokens, but the model has rows for only {rows}."
            raise UserError(problem, ".tokenizer")
        positions = getattr(self.network.config.get_text_config(), "max_position_embeddings", None)
        limit = positions if positions and positions > 0 else None
        self.text = TextFormat(
            vocabulary, not self.encoder_decoder, limit, prompt_prefix=prompt_prefix
        )
        self.eval()
        self.packed = fast_path and self._speed_up()
        self._logit_change = self._find_logit_change()
        self.added_tokens = AddedTokens(first_id=len(vocabulary))
        self.adapters = Adapters(self.network)
        if adapter:
            self.adapters.add("default", adapter)
            self.adapters.use("default")

    def _load_pretrained(
        self, name: str, revision: str | None, tokenizer: str | None, dtype: DType
    ) -> Any:
        """Sets `network`, and returns the tokenizer."""
        settings, self._commit = loading.pretrained_config(name, revision)
        loading.change_config(settings, self.changed_settings)
        if tokenizer:
            vocabulary = loading.load_tokenizer(tokenizer, None, ".tokenizer")
        else:
            vocabulary = loading.load_tokenizer(name, revision, ".pretrained")
        auto_class = self._auto_class(settings)
        self._stored = loading.stored_weights(name, revision, settings)
        if conditions().weightless:
            self._make_network(settings, dtype)
            return vocabulary
        loaded = weight_types.loaded_type(dtype, self._stored)
        with weight_types.making_parameters_in(loaded, self._stored):
            self.network, missing = loading.load_network(
                auto_class, name, revision, settings, hub_kernels=self.hub_kernels
            )
        widen(each for name, each in self.network.named_parameters() if name in missing)
        self._prepare_casts(dtype)
        self.mark_pretrained({f"network.{n}" for n in self.network.state_dict().keys() - missing})
        return vocabulary

    def _make_network(self, settings: Any, dtype: DType) -> None:
        place = torch.device("meta") if conditions().weightless else nullcontext()
        with loading.rejecting_settings(), loading.allowing_hub_kernels(False), place:
            self.network = self._auto_class(settings).from_config(settings, dtype=torch.float32)
        weight_types.narrow(self.network, weight_types.loaded_type(dtype, self._stored))
        self._prepare_casts(dtype)

    def stop_tokens(self) -> set[int]:
        # Chat models end a turn with another token than their tokenizer's end-of-text.
        more = self.network.generation_config.eos_token_id
        return {self.text.end, *([more] if isinstance(more, int) else more or ())}

    def export(self, folder: Path, format: str = "transformers") -> None:
        export_formats.WRITERS[format](self, folder)
        if prefix := self.text.prompt_prefix:
            log.warning("This model expects %r before every prompt. Outside fw, type it.", prefix)

    def states(self, batch: Batch) -> torch.Tensor:
        """What the output layer reads to predict `batch.targets`: [scored, width]."""
        inputs, scored = self._layout(batch)
        with continuations.without_head(self.network) as found:
            self.network(**inputs, use_cache=False)
        return found[0].flatten(0, -2).index_select(0, scored)

    def begin_states(self, prompts: Sequence[Tokens]) -> Continuation:
        """As `begin`, for a head of your own: its `logits` are what the output layer would read."""
        return continuations.StateContinuation(self.network, lambda: self.begin(prompts))

    def predict(self, states: torch.Tensor) -> torch.Tensor:
        """The logits for any rows of `states(batch)`, so that they can be made in pieces."""
        if self._logit_change:
            return self._logit_change(self.network, self._head()(states))
        # Only the network knows how it changes that layer's result, so run it on one token.
        inputs, _ = self._layout(Batch([Example([0], [0])], states.device))
        with self._head().register_forward_pre_hook(lambda *_: states[None]):
            return self.network(**inputs, use_cache=False).logits[0]

    def target_log_probs(self, batch: Batch) -> torch.Tensor:
        vocabulary = self.network.get_input_embeddings().num_embeddings
        is_small = len(batch.targets) * vocabulary <= logit_pieces.WHOLE_ELEMENTS
        if is_small or not self._logit_change or self._has_own_logits():
            return super().target_log_probs(batch)
        states = self.states(batch)
        rows = logit_pieces.piece_rows(vocabulary, states.shape[1])
        layers = [self._head(), self.added_tokens]
        return logit_pieces.target_log_probs(layers, self.predict, states, batch.targets, rows)

    def forward(self, batch: Batch) -> torch.Tensor:
        """Unscored positions are dropped just before the output layer.

        Whatever the network does to its logits afterwards, such as scaling them, still applies.
        """
        inputs, scored = self._layout(batch)
        dropped = False

        def drop_unscored(_head: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
            nonlocal dropped
            dropped = True
            return arguments[0].flatten(0, -2).index_select(0, scored)[None]

        with (
            self._head().register_forward_pre_hook(drop_unscored),
            layers.ending_in_head(self.network),
        ):
            logits: torch.Tensor = self.network(**inputs, use_cache=False).logits.flatten(0, -2)
        return logits if dropped else logits.index_select(0, scored)

    def _layout(self, batch: Batch) -> tuple[dict[str, Any], torch.Tensor]:
        """The network's inputs, and the flat positions that predict `batch.targets`."""
        raise NotImplementedError

    def _head(self) -> torch.nn.Module:
        return self.network.get_output_embeddings() or torch.nn.Identity()

    def _has_own_logits(self) -> bool:
        """Whether a subclass has changed `forward`, and has not said what its log-probs are."""
        for kind in type(self).__mro__:
            if "target_log_probs" in vars(kind):
                return "forward" in vars(self)
            if "forward" in vars(kind):
                break
        return True

    def _find_logit_change(self) -> LogitChange | None:
        if conditions().weightless:
            return LogitChange()
        inputs, _ = self._layout(Batch([Example([0], [0])], self.network.device))
        change = find_change(self.network, lambda: self.network(**inputs, use_cache=False).logits)
        if change is None:
            log.info(
                "%s makes its logits in a way of its own, so a batch's are all held at once.",
                self.network.config.model_type,
            )
        return change

    def _auto_class(self, settings: Any) -> Any:
        causal = transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        seq2seq = (
            transformers.AutoModelForSeq2SeqLM,
            transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        )
        auto, supported = seq2seq if self.encoder_decoder else causal
        if settings.is_encoder_decoder != self.encoder_decoder:
            kind = "an encoder-decoder" if settings.is_encoder_decoder else "no encoder-decoder"
            name = "seq2seq_lm" if settings.is_encoder_decoder else "causal_lm"
            raise UserError(f"{settings.model_type} is {kind}. Use name: '{name}'.")
        # transformers gives BERT and its kin a causal head, but they would still see the answer.
        reads_ahead = type(settings) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not (
            self.encoder_decoder or getattr(settings, "is_decoder", False)
        )
        has_own_code = auto.__name__ in (getattr(settings, "auto_map", None) or {})
        if (type(settings) not in supported and not has_own_code) or reads_ahead:
            raise UserError(
                f"{settings.model_type} does not predict the next token. Use another model."
            )
        return auto

    def _speed_up(self) -> bool:
        layers.speed_up(self.network)
        obstacle = (
            "it has an encoder" if self.encoder_decoder else packing.enable_packing(self.network)
        )
        if obstacle:
            log.info("%s runs on padded batches: %s.", self.network.config.model_type, obstacle)
        return obstacle is None


def _scored_positions(batch: Batch, starts: Sequence[int]) -> torch.Tensor:
    """Each example's first target token is predicted at its flat index in `starts`."""
    positions: list[int] = []
    for position, example in zip(starts, batch.examples, strict=True):
        for number, (read, scored) in enumerate(example.parts()):
            position += len(read) if number else 0
            positions += range(position, position + len(scored))
            position += len(scored)
    return batch.tensor(positions)


@register("model", "causal_lm")
class CausalLM(LanguageModel):
    """Any AutoModelForCausalLM: `pretrained` by hub name or folder, or fresh from `config`."""

    encoder_decoder = False
    _logged_window = False

    def _layout(self, batch: Batch) -> tuple[dict[str, Any], torch.Tensor]:
        rows = [each.tokens[:-1] for each in batch.examples]
        width = max(map(len, rows))
        if self._can_pack(width):
            inputs = packing.packed_inputs(rows, batch.device)
            offsets = [0, *accumulate(map(len, rows[:-1]))]
        else:
            inputs = dict(zip(("input_ids", "attention_mask"), batch.padded(rows), strict=True))
            offsets = list(range(0, width * len(rows), width))
        starts = [
            at + len(each.prompt) - 1 for at, each in zip(offsets, batch.examples, strict=True)
        ]
        return inputs, _scored_positions(batch, starts)

    def begin(self, prompts: Sequence[Tokens]) -> Continuation:
        return continuations.CausalContinuation(self.network, prompts)

    def begin_soft(self, prefix: torch.Tensor, memory: int | None = None) -> SoftContinuation:
        if memory is not None:
            raise UserError("a causal_lm attends to the whole sample. Remove it.", ".memory")
        embedding = self.network.get_input_embeddings()
        vocabulary = max(embedding.num_embeddings, self.added_tokens.ids.stop)
        return continuations.SoftCausalContinuation(self.network, prefix, vocabulary)

    def _can_pack(self, width: int) -> bool:
        window = packing.attention_window(self.network.config)
        fits = window is None or width <= window
        if self.packed and not fits and not self._logged_window:
            log.info("Batches longer than the attention window (%d tokens) are padded.", window)
            self._logged_window = True
        return self.packed and fits


@register("model", "seq2seq_lm")
class Seq2SeqLM(LanguageModel):
    """Any AutoModelForSeq2SeqLM, such as T5. The prompt goes to the encoder."""

    encoder_decoder = True

    def _layout(self, batch: Batch) -> tuple[dict[str, Any], torch.Tensor]:
        if any(each.between for each in batch.examples):
            raise UserError("an encoder-decoder cannot score several turns in one sequence.")
        ids, mask = batch.padded([each.prompt for each in batch.examples])
        first = self.network.config.decoder_start_token_id
        shifted, _ = batch.padded([(first, *each.target[:-1]) for each in batch.examples])
        inputs = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": shifted}
        return inputs, _scored_positions(batch, range(0, shifted.numel(), shifted.shape[1]))

    def begin(self, prompts: Sequence[Tokens]) -> Continuation:
        return continuations.Seq2SeqContinuation(self.network, prompts)
