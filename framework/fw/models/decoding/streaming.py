"""Decoding one prompt after another, as in a chat: shown as it is made, and with a kept cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fw.config import UserError
from fw.core import Continuation, Decoder, Model, Restartable
from fw.core.examples import Tokens
from fw.models.decoding.base import output_text, stop_strings

_UNFINISHED_CHARACTER = "\ufffd"


class StreamingDecoder:
    """Where a prompt begins as the last one and its output did, that part is not read again."""

    def __init__(self, model: Model, decoder: Decoder) -> None:
        if decoder.rows_per_prompt != 1:
            raise UserError("a streamed output needs one sequence: no beams, and one sample.")
        self._model, self._decoder = _ObservedModel(model), decoder
        self.finished = True
        """False if a length limit cut the last output off."""

    @torch.no_grad()
    def __call__(self, prompt: Tokens, seed: int, show: Callable[[str], None]) -> str:
        """`show` gets each new piece of the text, which is also returned whole."""
        text, tokens, shown = self._model.text, [], ""

        stops = stop_strings(self._decoder)

        def take(token: int) -> None:
            nonlocal shown
            tokens.append(token)
            # A character may span several tokens.
            whole = _before_any_stop(text.decode(tokens).rstrip(_UNFINISHED_CHARACTER), stops)
            show(whole[len(shown) :])
            shown = whole

        self._model.on_token = take
        [[output]] = self._decoder(self._model, [prompt], [seed])
        final, self.finished = output_text(self._model, self._decoder, output)
        show(final[len(shown) :])
        return final


def _before_any_stop(text: str, stops: Sequence[str]) -> str:
    """Holds back an end that may yet become one of them."""
    starts = (stop[:size] for stop in stops for size in range(1, len(stop)))
    return text[: len(text) - max((len(each) for each in starts if text.endswith(each)), default=0)]


class _ObservedModel(Model):
    """To a decoder, both the model and its continuation."""

    on_token: Callable[[int], None]

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.text = model, model.text
        self._steps: Any = None

    def stop_tokens(self) -> set[int]:
        return self.model.stop_tokens()

    def begin(self, prompts: Sequence[Tokens]) -> Continuation:
        if isinstance(self._steps, Restartable):
            self._steps.restart(prompts[0])
        else:
            self._steps = self.model.begin(prompts)
        return self

    @property
    def logits(self) -> torch.Tensor:
        logits: torch.Tensor = self._steps.logits
        return logits

    def advance(self, tokens: torch.Tensor, rows: torch.Tensor | None = None) -> None:
        self.on_token(int(tokens))
        self._steps.advance(tokens, rows)
