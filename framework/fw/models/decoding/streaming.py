"""Decoding one prompt after another, as in a chat: shown as it is made, and with a kept cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fw.config import UserError
from fw.core import Continuation, Decoder, Model, Restartable
from fw.core.examples import Tokens

_UNFINISHED_CHARACTER = "\ufffd"


class StreamingDecoder:
    """Where a prompt begins as the last one and its output did, that part is not read again."""

    def __init__(self, model: Model, decoder: Decoder) -> None:
        if decoder.rows_per_prompt != 1:
            raise UserError("a streamed output needs one sequence: no beams, and one sample.")
        self._model, self._decoder = _ObservedModel(model), decoder

    @torch.no_grad()
    def __call__(self, prompt: Tokens, seed: int, show: Callable[[str], None]) -> str:
        """`show` gets each new piece of the text, which is also returned whole."""
        text, tokens, shown = self._model.text, [], ""

        def take(token: int) -> None:
            nonlocal shown
            tokens.append(token)
            # A character may span several tokens.
            whole = text.decode(tokens).rstrip(_UNFINISHED_CHARACTER)
            show(whole[len(shown) :])
            shown = whole

        self._model.on_token = take
        [[output]] = self._decoder(self._model, [prompt], [seed])
        final = text.decode(output[:-1] if output[-1] in self._model.stop_tokens() else output)
        show(final[len(shown) :])
        return final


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
