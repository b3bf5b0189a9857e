"""The chat's two modes: typing one's turns, or picking actions."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from fw import UserError, cli
from fw_persona.conversation import Conversation


class Terminal(cli.Terminal):
    conversation: Conversation
    commands: ClassVar[Mapping[str, str]] = {
        "/persona": "you type each turn",
        "/action": "you pick an action, and the model writes your turn",
        **cli.Terminal.commands,
    }

    def __init__(self, conversation: Conversation, actions: Sequence[str], stand_in: bool) -> None:
        super().__init__(conversation)
        self.actions, self.stand_in = actions, stand_in
        self.acting = False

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
        if self.acting:
            action = self._action(text)
            self.show("you> ")
            text = self.conversation.act(action, self.show)
            print()
        super().exchange(text)

    def command(self, name: str, argument: str) -> None:
        if name == "/action":
            self.offer_actions()
        elif name == "/persona":
            self.acting, self.prompt = False, "you> "
        else:
            super().command(name, argument)

    def _action(self, text: str) -> str:
        for number, action in enumerate(self.actions, 1):
            if text.lower().rstrip(".") in (str(number), action.lower().rstrip(".")):
                return action
        raise UserError(
            f"that is no action. Type one, or its number from 1 to {len(self.actions)}; "
            "/action lists them."
        )
