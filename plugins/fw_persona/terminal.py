"""The chat's two modes: typing one's turns, or picking actions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from fw import UserError, cli
from fw_persona.conversation import Conversation
from fw_persona.corrections import Corrections

CORRECTIONS_FILE = Path("corrections.jsonl")


class Terminal(cli.Terminal):
    conversation: Conversation
    commands: ClassVar[Mapping[str, str]] = {
        "/persona": "you type each turn",
        "/action": "you pick an action, and the model writes your turn",
        "/correct TEXT": "say what the model should have written, and save it as an action example",
        **cli.Terminal.commands,
    }

    def __init__(
        self,
        conversation: Conversation,
        actions: Sequence[str],
        stand_in: bool,
        corrections: Path = CORRECTIONS_FILE,
    ) -> None:
        super().__init__(conversation)
        self.actions, self.stand_in = actions, stand_in
        self.acting = False
        self._corrections = Corrections(corrections)
        self._last_action: str | None = None
        """The one that the model wrote the user's last turn for, if it did."""
        self._is_corrected = False
        """Whether the last exchange has been."""

    def offer_actions(self) -> None:
        if not self.actions:
            raise UserError(
                "no actions are listed. Give --actions FILE, or a run that trained on some."
            )
        self.acting, self.prompt = True, "action> "
        print("Actions, learned from a keyword stand-in:" if self.stand_in else "Actions:")
        for number, action in enumerate(self.actions, 1):
            print(f"{number:4}  {action}")

    def show(self, piece: str) -> None:
        super().show(piece.replace("\n", " "))  # a turn is one line

    def exchange(self, text: str) -> None:
        action = self._action(text) if self.acting else None
        if action:
            self.show("you> ")
            text = self.conversation.act(action, self.show)
            print()
        super().exchange(text)
        self._last_action, self._is_corrected = action, False

    def command(self, name: str, argument: str) -> None:
        if name == "/action":
            self.offer_actions()
        elif name == "/persona":
            self.acting, self.prompt = False, "you> "
        elif name == "/correct":
            self._correct(argument)
        else:
            super().command(name, argument)

    def _correct(self, text: str) -> None:
        """After an action, the turn that was written for it. Otherwise the bot's reply."""
        conversation = self.conversation
        if not conversation.history:
            raise UserError("the model has written nothing to correct yet.")
        conversation.check(text)
        kept = conversation.history[: -2 if self._last_action else -1]
        action = self._last_action or self._ask_for_action()
        conversation.check_example(action, kept, text)
        self._corrections.add(action, kept, text, replace=self._is_corrected)
        self._is_corrected = True
        print(f'Saved to {self._corrections.path} as an example of "{action}"')
        if self._last_action:  # the bot's reply was to the old turn
            conversation.history = kept
            super().exchange(text)
        else:
            conversation.history = [*kept, text]

    def _ask_for_action(self) -> str:
        """It may be a new one, since that is how a model gets more."""
        answer = input("The action that it carries out, such as 'ask about pets.'> ").strip()
        answer.encode()
        if not answer or answer.startswith("/"):
            raise UserError("nothing was corrected, since an example needs an action.")
        return self._action(answer) if answer.isdecimal() else self._listed(answer) or answer

    def _listed(self, text: str) -> str | None:
        for number, action in enumerate(self.actions, 1):
            if text.lower().rstrip(".") in (str(number), action.lower().rstrip(".")):
                return action
        return None

    def _action(self, text: str) -> str:
        if action := self._listed(text):
            return action
        raise UserError(
            f"that is no action. Type one, or its number from 1 to {len(self.actions)}; "
            "/action lists them."
        )
