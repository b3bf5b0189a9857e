"""How an encoder-decoder's output begins, in training and in decoding."""

from itertools import chain
from typing import Any

import attrs
import torch

from fw.base.errors import summarize
from fw.config import UserError
from fw.core import Example, TextFormat
from fw.models.backbone.network import Backbone

_SET_LANGUAGES = "Give the model tokenizer_config: { src_lang: ..., tgt_lang: ... }."


@attrs.frozen
class DecoderStart:
    training: int
    decoding: int
    forced: int | None = None
    """The token that every output begins with, such as a language's mark."""
    wrapped: frozenset[int] = frozenset()
    """If a target ends in one of these, the decoder starts from that, as mBART's does."""
    first_mark: int | None = None
    """The token that its tokenizer begins every target with."""

    def as_trained(self) -> "DecoderStart":
        """Once fw has trained it, its generation config no longer tells how it begins."""
        forced = self.forced if self.forced == self.first_mark else None
        return attrs.evolve(self, decoding=self.training, forced=forced)

    def inputs(self, example: Example) -> tuple[int, ...]:
        last = example.target[-1]
        return (last if last in self.wrapped else self.training, *example.target)


def find(backbone: Backbone, text: TextFormat) -> DecoderStart:
    network = backbone.network
    configured = getattr(network.config, "decoder_start_token_id", None)
    if backbone.conventions.decoder_start == "config" and configured is not None:
        return DecoderStart(configured, configured)
    has_no_language = getattr(text.tokenizer, "tgt_lang", "") is None
    if has_no_language and not backbone.conventions.guesses_target_language:
        text.tokenizer.tgt_lang = _generated_language(network, text.tokenizer)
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
    wrapped = text.tokenizer.all_special_ids if wraps else ()
    first_mark = before[0] if before else None
    return DecoderStart(training, decoding, forced, frozenset(wrapped) - {text.end}, first_mark)


def _generated_language(network: Any, tokenizer: Any) -> str:
    """A model for one direction begins every output with its language's mark."""
    generation = network.generation_config
    marks = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    marks -= set(tokenizer.convert_tokens_to_ids(list(tokenizer.special_tokens_map.values())))
    for token in (generation.forced_bos_token_id, generation.decoder_start_token_id):
        if token in marks:
            return str(tokenizer.convert_ids_to_tokens(token)).strip("_")  # M2M-100 has __de__
    raise UserError(f"its tokenizer needs the language of the targets. {_SET_LANGUAGES}")


def _target_marks(text: TextFormat) -> tuple[tuple[int, ...], tuple[int, ...]]:
    try:
        before, after = text.target_marks
    except KeyError as error:
        raise UserError(
            f"its tokenizer needs languages that it knows; got {error}. {_SET_LANGUAGES}"
        ) from error
    if text.unknown_token_id in set(chain(before, after, *text.prompt_marks)):
        raise UserError(f"its tokenizer has no mark for one of the languages. {_SET_LANGUAGES}")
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
