"""The chat's prompt, its commands and its two modes."""

from collections.abc import Sequence
from pathlib import Path

from fw import UserError
from fw.config import suggest
from fw.core import write_lines
from fw_persona.conversation import Conversation

HELP = """\
/persona     you type each turn
/action      you pick an action, and the model writes your turn
/reset       forget the conversation
/save FILE   write it as JSON Lines of messages
/help        show this
/quit        leave, as Ctrl-D or Ctrl-C do
To begin a turn with a slash, type two."""

_COMMANDS = ("/persona", "/action", "/reset", "/save", "/help", "/quit")


def _show(piece: str) -> None:
    # A model must not be able to send the terminal an escape sequence.
    print("".join(c if c.isprintable() else " " for c in piece), end="", flush=True)


class Terminal:
    def __init__(self, conversation: Conversation, actions: Sequence[str], stand_in: bool) -> None:
        self.conversation, self.actions, self.stand_in = conversation, actions, stand_in
        self.acting = False
        self._saved: set[Path] = set()
        """The files that hold this very conversation, so that saving again loses nothing."""

    def run(self) -> None:
        """Until /quit or the end of input."""
        while True:
            try:
                line = input("action> " if self.acting else "you> ").strip()
                line.encode()
                if line == "/quit":
                    return
                self._take(line)
            except EOFError:
                print()
                return
            except UnicodeError:
                print("That is not valid text in this terminal's encoding. Type it again.")
            except UserError as error:
                print(error.message[0].upper() + error.message[1:])

    def offer_actions(self) -> None:
        if not self.actions:
            raise UserError(
                "no actions are listed. Give --actions FILE, or a run that trained on some."
            )
        self.acting = True
        print("Actions, learned from a keyword stand-in:" if self.stand_in else "Actions:")
        for number, action in enumerate(self.actions, 1):
            print(f"{number:4}  {action}")

    def _take(self, line: str) -> None:
        if line.startswith("/") and not line.startswith("//"):
            self._command(*line.split(maxsplit=1))
        elif line:
            self._exchange(line.removeprefix("/"))

    def _exchange(self, text: str) -> None:
        conversation, dropped = self.conversation, self.conversation.dropped
        if self.acting:
            action = self._action(text)
            _show("you> ")
            text = conversation.act(action, _show)
            print()
        conversation.check(text)
        _show("bot> ")
        conversation.reply(text, _show)
        print()
        if conversation.dropped and not dropped:
            print("(The context is full, so the bot no longer sees the oldest turns.)")

    def _action(self, text: str) -> str:
        for number, action in enumerate(self.actions, 1):
            if text.lower().rstrip(".") in (str(number), action.lower().rstrip(".")):
                return action
        raise UserError(
            f"that is no action. Type one, or its number from 1 to {len(self.actions)}; "
            "/action lists them."
        )

    def _command(self, name: str, argument: str = "") -> None:
        if name not in _COMMANDS:
            raise UserError(f'there is no command "{name}". {suggest(name, _COMMANDS)}')
        if bool(argument) != (name == "/save"):
            raise UserError(f"{name} takes {'nothing after it' if argument else 'a file name'}.")
        if name == "/save":
            path = Path(argument.strip("\"'"))
            self._save(path.expanduser() if path.parts[:1] == ("~",) else path)
        elif name == "/reset":
            self.conversation.reset()
            self._saved.clear()
            print("The conversation starts again.")
        elif name == "/action":
            self.offer_actions()
        elif name == "/persona":
            self.acting = False
        else:
            print(HELP)

    def _save(self, path: Path) -> None:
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
