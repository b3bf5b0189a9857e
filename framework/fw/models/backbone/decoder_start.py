"""How an encoder-decoder's output begins, in training and in decoding."""

import logging
from itertools import chain
from typing import Any

import attrs
import torch

from fw.base.errors import summarize
from fw.config import UserError
from fw.core import Example, TextFormat
from fw.models.backbone.network import Backbone

log = logging.getLogger(__name__)

_SET_LANGUAGES = "Give the model tokenizer_config: { src_lang: ..., tgt_lang: ... }."


@attrs.frozen
class DecoderStart:
    training: int
    decoding: int
    forced: int | None = None
    """The token that every output begins with, such as a language's mark."""
    wrapped: frozenset[int] = frozenset()
    """If a target ends in one of these, the decoder starts from that, as mBART's does."""

    def inputs(self, example: Example) -> tuple[int, ...]:
        last = example.target[-1]
        return (last if last in self.wrapped else self.training, *example.target)


def find(backbone: Backbone, text: TextFormat) -> DecoderStart:
    network = backbone.network
    configured = getattr(network.config, "decoder_start_token_id", None)
    if backbone.conventions.decoder_start == "config" and configured is not None:
        return DecoderStart(configured, configured)
    before, after = _target_marks(text)
    label = (*before, 0, *after)
    training = _first_input(network, label)
    wraps = _first_input(network, (*label, training + 1)) != training
    generation = network.generation_config
    decoding = generation.decoder_start_token_id
    decoding = generation.bos_token_id if decoding is None else decoding
    # Whether the experiment, and no checkpoint, has chosen the start.
    is_configured = backbone.changed_settings.keys() & {"model_type", "decoder_start_token_id"}
    if is_configured or decoding is None or (wraps and training != text.end):
        decoding = training
    forced = generation.forced_bos_token_id
    if before and before[0] != text.tokenizer.bos_token_id:  # the target's language
        forced = before[0]
    if decoding != training:
        log.warning(
            f"This model trains from the token {training}, but generate starts from {decoding}. "
            f"To decode as it trains, give it config: {{ decoder_start_token_id: {training} }}."
        )
    if forced is not None and (forced,) != before[:1]:
        log.warning(
            "This model's generation_config makes outputs begin with the token %d, but its "
            "tokenizer does not begin targets so. Begin the target's template with %r.",
            forced,
            text.tokenizer.decode([forced]),
        )
    wrapped = text.tokenizer.all_special_ids if wraps else ()
    return DecoderStart(training, decoding, forced, frozenset(wrapped) - {text.end})


def _target_marks(text: TextFormat) -> tuple[tuple[int, ...], tuple[int, ...]]:
    has_no_language = getattr(text.tokenizer, "tgt_lang", "") is None
    try:
        before, after = text.target_marks
    except KeyError as error:
        raise UserError(
            f"its tokenizer needs languages that it knows; got {error}. {_SET_LANGUAGES}"
        ) from error
    if text.unknown_token_id in set(chain(before, after, *text.prompt_marks)):
        raise UserError(f"its tokenizer has no mark for one of the languages. {_SET_LANGUAGES}")
    if has_no_language:
        log.warning("Targets are marked as being in the prompts' language. %s", _SET_LANGUAGES)
    return before, after


def _first_input(network: Any, label: tuple[int, ...]) -> int:
    try:
        if shift := getattr(network, "prepare_decoder_input_ids_from_labels", None):
            return int(shift(torch.tensor([label], device="cpu"))[0, 0])
        return int(network.config.decoder_start_token_id)
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"it does not say how its decoder starts ({summarize(error)}). "
            "Give it decoder_start_token_id and pad_token_id.",
            ".config",
        ) from error
