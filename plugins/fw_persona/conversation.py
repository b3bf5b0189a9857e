"""One conversation with a persona model, apart from any terminal."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

from fw import Lazy, Model, UserError
from fw.config import located
from fw.core import Decoder, Runtime, Tokens, derive_seed
from fw.models import StreamingDecoder
from fw_persona.formatter import CONTROL_TOKENS, REPLY_TOKENS, Formatter
from fw_persona.readers import SILENCE

Show = Callable[[str], None]


class Conversation:
    """The bot is the second speaker. The history holds the turns' texts, and never a prefix."""

    def __init__(
        self,
        model: Model,
        facts: Sequence[str],
        decoder: Mapping[str, Any],
        max_length: int | None = None,
        seed: int = 0,
        runtime: Runtime | None = None,
    ) -> None:
        self.facts, self.seed, self.runtime = facts, seed, runtime or Runtime()
        self.formatter = Formatter(model, max_length)
        self.history: list[str] = []
        self.dropped = 0
        """How many of the oldest turns the bot's last reply did not see."""
        self._written = 0
        reserved = min(REPLY_TOKENS, (self.formatter.limit or 4 * REPLY_TOKENS) // 4)
        defaults = {"max_new_tokens": reserved, "min_new_tokens": 1}
        lazy = Lazy[Decoder]("decoder", {**defaults, **decoder}, "--decoder").check()
        banned = [*CONTROL_TOKENS, *lazy.config.get("banned_tokens", ())]
        built = lazy.replace(banned_tokens=banned).build()
        self._reply_length = lazy.config["max_new_tokens"]
        # One for each speaker, since their prefixes differ from the first token on.
        with located("--decoder"):
            self._speakers = [StreamingDecoder(model, built) for _ in range(2)]
        self._prefix = self.formatter.persona_prefix(1, facts)
        self.prompt([])  # a persona that is too long shows at once

    @property
    def was_cut_off(self) -> bool:
        return not self._speakers[1].finished

    def prompt(self, history: Sequence[str], action: str | None = None) -> tuple[Tokens, int]:
        """The context of the next turn, and how many old turns were left out of it."""
        prefix = self._prefix if action is None else self.formatter.action_prefix(action)
        turns = self.formatter.turns(history)
        first = self.formatter.oldest_kept(prefix, turns, self._reply_length)
        return (*prefix, *chain(*turns[first:])), first

    def check(self, text: str) -> None:
        """Refuses a turn that the bot could not read."""
        if text == SILENCE:  # a saved conversation would not read back
            raise UserError("that word marks a missing turn in dialogue files. Say something.")
        if self.prompt([text])[1]:
            raise UserError("that is too long for the model to read. Say it in fewer words.")

    def check_example(self, action: str, history: Sequence[str], response: str) -> None:
        """Refuses an action example that is too long to train on."""
        prefix, turns = self.formatter.action_prefix(action), [*history, response]
        self.formatter.examples(prefix, self.formatter.turns(turns), [len(history)])

    def act(self, action: str, show: Show) -> str:
        """The first speaker's turn, written by the model. It is not yet in the history."""
        return self._write(0, self.prompt(self.history, action)[0], show)

    def reply(self, text: str, show: Show) -> str:
        prompt, self.dropped = self.prompt([*self.history, text])
        self.history += [text, self._write(1, prompt, show)]
        return self.history[-1]

    def reset(self) -> None:
        self.history, self.dropped = [], 0

    def as_messages(self) -> dict[str, Any]:
        """In the form that the data set `dialogues` reads."""
        turns = [
            {"role": ("user", "assistant")[number % 2], "content": text}
            for number, text in enumerate(self.history)
        ]
        return {"messages": [{"role": "system", "content": "\n".join(self.facts)}, *turns]}

    def _write(self, speaker: int, prompt: Tokens, show: Show) -> str:
        self._written += 1
        with self.runtime.autocast():
            text = self._speakers[speaker](prompt, derive_seed(self.seed, self._written), show)
        return text.strip() or text
