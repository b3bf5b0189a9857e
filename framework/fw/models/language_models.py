"""What causal and encoder-decoder language models from Hugging Face have in common."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import transformers

from fw.config import HubName, Lazy, UserError
from fw.core import Adapter, Batch, Continuation, Example, TextFormat
from fw.core.building import conditions
from fw.core.examples import Tokens
from fw.core.logits import TargetLogits, token_losses
from fw.core.model import wanted_auxiliary_losses
from fw.models.backbone import configs, loading, survey
from fw.models.backbone.weight_types import DType
from fw.models.base import HuggingFaceModel, Task, refusing_if_it_fails
from fw.models.decoding import continuations, stepping
from fw.models.decoding.stepping import Way
from fw.models.export import formats
from fw.models.heads import auxiliary_loss, logit_pieces
from fw.models.heads.logit_changes import LogitChange, find_change
from fw.models.layouts import layers
from fw.models.layouts.trial import enable_packing

log = logging.getLogger(__name__)


_TRIED, _TRIED_LENGTH = 42, 8
"""A token for trials, and the most positions that one takes."""


class LanguageModel(HuggingFaceModel):
    """A network that predicts the next token."""

    _has_warned = False
    _training_settings: Mapping[tuple[str, str], Any] = {}
    _longest_packed: int | None = None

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
        tokenizer_config: Mapping[str, Any] | None = None,
        chat_template: HubName | None = None,
    ) -> None:
        super().__init__()
        vocabulary = self._load(
            pretrained, revision, config, tokenizer, dtype, hub_kernels, tokenizer_config
        )
        limit = configs.position_count(self.network)
        self.text = TextFormat(
            vocabulary,
            not self.encoder_decoder,
            limit,
            prompt_prefix=prompt_prefix,
            split=conditions().conventions.text_split,
        )
        self.eval()
        before = survey.settings_of(self.network)
        with refusing_if_it_fails(self.network.config.model_type):
            self._study(fast_path)
        self._training_settings = dict(before.items() - survey.settings_of(self.network).items())
        """Those that a pass in evaluation mode overwrites, as NLLB-MoE's capacity of an expert."""
        self._attach(adapter, len(vocabulary))
        self._use_chat_template(chat_template)

    @property
    def _task(self) -> Task:
        if self.encoder_decoder:
            return Task("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM")
        return Task("AutoModelForCausalLM", "CAUSAL_LM")

    @property
    def _has_room_for_trials(self) -> bool:
        return (self.text.max_length or _TRIED_LENGTH) >= _TRIED_LENGTH

    def _study(self, fast_path: bool) -> None:
        """Finds out how the network behaves, by trying it on a few tokens."""
        is_tried, is_current = (
            not conditions().weightless,
            conditions().conventions.adapter_sites == "probed",
        )
        self.packed, self._way = False, Way.PADDED
        self._logit_change: LogitChange | None = LogitChange()
        self._has_auxiliary_loss = auxiliary_loss.is_plausible(self.network.config)
        if not conditions().conventions.trains_tables:
            self.fixed_weights = {
                f"network.{name}" for name in loading.fixed_parameters(self.network)
            }
        if is_tried:
            with survey.surveying(self.network, _TRIED) if is_current else nullcontext():
                self._logit_change = self._find_logit_change()
            if is_current:
                survey.survey_training(self.network, self._trial_pass)
        self._has_auxiliary_loss = self._has_auxiliary_loss and self._try_auxiliary_loss()
        self.packed = fast_path and self._speed_up()
        # A network that passes the fast path's trial has plain attention, and obeys positions.
        if is_tried and not self.packed and self._has_room_for_trials:
            forward = partial(LanguageModel.forward, self)
            self._way = stepping.choose_way(self.network, forward, self._begin_in, is_current)
        if self._way is not Way.PADDED:
            log.info("%s decodes %s.", self.network.config.model_type, self._way.value)

    def train(self, mode: bool = True) -> Self:
        if mode:
            for (module, name), value in self._training_settings.items():
                setattr(self.network.get_submodule(module), name, value)
        return super().train(mode)

    def begin(self, prompts: Sequence[Tokens]) -> Continuation:
        self._check_tokens(prompts)
        return self._begin_in(self._way, prompts)

    def stop_tokens(self) -> set[int]:
        # Chat models end a turn with another token than their tokenizer's end-of-text.
        more = self.network.generation_config.eos_token_id
        return {*self.text.end_tokens, *([more] if isinstance(more, int) else more or ())}

    def export(self, folder: Path, format: str = "transformers") -> None:
        formats.write(self, folder, format)
        if prefix := self.text.prompt_prefix:
            log.warning("This model expects %r before every prompt. Outside fw, type it.", prefix)
        last = self.text.tokenizer("a")["input_ids"][-1]
        if self.text.joined and last in self.text.tokenizer.all_special_ids:
            log.warning(
                "Its tokenizer ends every text with %s, and this model was trained on prompts "
                "without that. Outside fw, leave it out.",
                self.text.tokenizer.convert_ids_to_tokens(last),
            )

    def states(self, batch: Batch) -> torch.Tensor:
        """What the output layer reads to predict `batch.targets`: [scored, width]."""
        inputs, scored = self._layout(batch)
        self._warn_if_loss_is_left_out()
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
        if not self._needs_pieces(batch, logit_pieces.WHOLE_ELEMENTS, "target_log_probs"):
            return super().target_log_probs(batch)
        return -self._in_pieces(batch).map(token_losses, batch.targets)

    def target_logits(self, batch: Batch) -> TargetLogits:
        # A lower limit, since an objective makes several tensors of their size.
        if not self._needs_pieces(batch, logit_pieces.PIECE_ELEMENTS, "target_logits"):
            return super().target_logits(batch)
        return self._in_pieces(batch)

    def forward(self, batch: Batch) -> torch.Tensor:
        """Unscored positions are dropped just before the output layer.

        Whatever the network does to its logits afterwards, such as scaling them, still applies.
        """
        inputs, scored = self._layout(batch)
        if self._has_auxiliary_loss and (wanted := wanted_auxiliary_losses()) is not None:
            whole, loss = auxiliary_loss.logits_and_loss(
                self.network, inputs, scored, batch.targets
            )
            wanted.append(loss)
            return whole
        self._warn_if_loss_is_left_out()
        return self._logits_at(scored, inputs | {"use_cache": False})

    def _layout(self, batch: Batch) -> tuple[dict[str, Any], torch.Tensor]:
        """The network's inputs, and the flat positions that predict `batch.targets`."""
        raise NotImplementedError

    def _begin_in(self, way: Way, prompts: stepping.Prompts) -> Continuation:
        raise NotImplementedError

    def generation_settings(self) -> dict[str, Any]:
        stops = [self.text.end, *sorted(self.stop_tokens() - {self.text.end})]
        return {"eos_token_id": stops if stops[1:] else stops[0]}

    @torch.no_grad()
    def _try_auxiliary_loss(self) -> bool:
        if conditions().weightless:
            return bool(getattr(self.network.config, "output_router_logits", False))
        batch = Batch([Example([_TRIED, 5], [23, 7])], self.network.device)
        _, loss = auxiliary_loss.logits_and_loss(self.network, *self._layout(batch), batch.targets)
        return abs(float(loss)) > 1e-5

    def _warn_if_loss_is_left_out(self) -> None:
        is_left_out = self._has_auxiliary_loss and self.training and torch.is_grad_enabled()
        if is_left_out and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The model's config asks for an auxiliary loss, and this objective leaves it out. "
                "It can add what model.auxiliary_losses() collects."
            )

    def _head(self) -> torch.nn.Module:
        return self.network.get_output_embeddings() or torch.nn.Identity()

    def _needs_pieces(self, batch: Batch, most_logits: int, method: str) -> bool:
        vocabulary = self.network.get_input_embeddings().num_embeddings
        is_large = len(batch.targets) * vocabulary > most_logits
        needs_all = self._has_auxiliary_loss and wanted_auxiliary_losses() is not None
        can_be_split = self._logit_change is not None and not self._has_own_logits(method)
        return is_large and can_be_split and not needs_all

    def _in_pieces(self, batch: Batch) -> TargetLogits:
        states, vocabulary = self.states(batch), self.network.get_input_embeddings().num_embeddings
        rows = logit_pieces.piece_rows(vocabulary, states.shape[1])
        layers = [self._head(), self.added_tokens]
        return logit_pieces.LogitsInPieces(layers, self.predict, states, rows)

    def _has_own_logits(self, method: str) -> bool:
        """Whether a subclass has changed `forward`, and has not said what `method` then gives."""
        for kind in type(self).__mro__:
            if method in vars(kind):
                return "forward" in vars(self)
            if "forward" in vars(kind):
                break
        return True

    def _trial_pass(self) -> torch.Tensor:
        inputs, _ = self._layout(Batch([Example([_TRIED] * 2, [_TRIED] * 3)], self.network.device))
        logits: torch.Tensor = self.network(**inputs, use_cache=False).logits[:, -1]
        return logits

    def _find_logit_change(self) -> LogitChange | None:
        change = find_change(self.network, self._trial_pass)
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
        reads_ahead = configs.is_encoder(settings)
        has_own_code = auto.__name__ in (getattr(settings, "auto_map", None) or {})
        if (type(settings) not in supported and not has_own_code) or reads_ahead:
            raise UserError(
                f"{settings.model_type} does not predict the next token. Use another model."
            )
        return auto

    def _speed_up(self) -> bool:
        layers.speed_up(self.network)
        obstacle: str | None
        if self.encoder_decoder:
            obstacle = "it has an encoder"
        elif self._has_auxiliary_loss:
            obstacle = "it has an auxiliary loss"
        else:
            verdict = enable_packing(self.network)
            obstacle, self._longest_packed = verdict.obstacle, verdict.longest
        if obstacle:
            log.info("%s runs on padded batches: %s.", self.network.config.model_type, obstacle)
        return obstacle is None
