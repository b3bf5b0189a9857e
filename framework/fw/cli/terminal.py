"""The prompt and the commands of `fw chat`."""

import importlib
from collections.abc import Callable, Mapping, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Protocol

from fw.config import UserError, suggest


class Talking(Protocol):
    """A conversation with a model."""

    dropped: int
    """How many of the oldest turns the last reply did not see."""

    @property
    def history(self) -> Sized: ...

    @property
    def was_cut_off(self) -> bool: ...

    def check(self, text: str, /) -> None:
        """Refuses a turn that the model could not read."""

    def reply(self, text: str, show: Callable[[str], None], /) -> str: ...

    def reset(self) -> None: ...

    def as_messages(self) -> dict[str, Any]: ...


class Terminal:
    """A subclass may add to `commands`, and carry those out in `command`."""

    commands: ClassVar[Mapping[str, str]] = {
        "/reset": "forget the conversation",
        "/save FILE": "write it as JSON Lines of messages",
        "/help": "show this",
        "/quit": "leave, as Ctrl-D or Ctrl-C do",
    }

    def __init__(self, conversation: Talking) -> None:
        self.conversation = conversation
        self.prompt = "you> "
        self._saved: set[Path] = set()
        """The files that hold this very conversation, so that saving again loses nothing."""

    def run(self) -> None:
        """Until /quit or the end of input."""
        with suppress(ImportError):
            importlib.import_module("readline")  # gives input() its editing keys and history
        print("Type /help for the commands, and /quit to leave.")
        try:
            while self._take_line():
                pass
        except EOFError:
            print()
        except KeyboardInterrupt:
            print()
            raise

    def show(self, piece: str) -> None:
        # A model must not be able to send the terminal an escape sequence.
        print(
            "".join(c if c.isprintable() or c in "\n\t" else " " for c in piece), end="", flush=True
        )

    def exchange(self, text: str) -> None:
        conversation, dropped = self.conversation, self.conversation.dropped
        conversation.check(text)
        self.show("bot> ")
        conversation.reply(text, self.show)
        print()
        if conversation.was_cut_off:
            print("(The reply was cut off. --decoder '{max_new_tokens: N}' allows longer ones.)")
        if conversation.dropped and not dropped:
            print("(The context is full, so the bot no longer sees the oldest turns.)")

    def command(self, name: str, argument: str) -> None:
        if name == "/save":
            path = Path(argument.strip("\"'"))
            self._save(path.expanduser() if path.parts[:1] == ("~",) else path)
        elif name == "/reset":
            self.conversation.reset()
            self._saved.clear()
            print("The conversation starts again.")
        else:
            print(*(f"{usage:15}{meaning}" for usage, meaning in self.commands.items()), sep="\n")
            print("To begin a turn with a slash, type two.")

    def _take_line(self) -> bool:
        """Returns whether to go on."""
        try:
            line = input(self.prompt).strip()
            line.encode()
            if line == "/quit":
                return False
            if line.startswith("/") and not line.startswith("//"):
                self._check_command(*line.split(maxsplit=1))
            elif line:
                self.exchange(line.removeprefix("/"))
        except UnicodeError:
            print("That is not valid text in this terminal's encoding. Type it again.")
        except UserError as error:
            print(error.message[0].upper() + error.message[1:])
        return True

    def _check_command(self, name: str, argument: str = "") -> None:
        usages = (usage.partition(" ") for usage in self.commands)
        takes = {command: placeholder for command, _, placeholder in usages}
        if name not in takes:
            raise UserError(f'there is no command "{name}". {suggest(name, takes)}')
        if bool(argument) != bool(takes[name]):
            wanted = {"": "nothing after it", "FILE": "a file name"}.get(takes[name], "a text")
            raise UserError(f"{name} takes {wanted}.")
        self.command(name, argument)

    def _save(self, path: Path) -> None:
        from fw.core import write_lines  # here, since it imports torch

        conversation = self.conversation
        if not conversation.history:
            raise UserError("there is nothing to save yet.")
        if path.suffix.lower() != ".jsonl":
            raise UserError("it is written as JSON Lines, so end the name with .jsonl.")
        try:
            if path.exists() and path.resolve() not in self._saved:
                raise UserError(f"the file {path} exists. Name a new one.")
            write_lines(path, [conversation.as_messages()])
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}. Name another file.") from error
        self._saved.add(path.resolve())
        print(f"Saved {len(conversation.history)} turns to {path}.")
