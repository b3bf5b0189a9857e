"""The file of action examples that a chat's corrections are added to."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from fw import UserError

_COLUMNS = {"action", "history", "response"}


class Corrections:
    """Each is written at once, so that leaving the chat loses none."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() != ".jsonl":
            problem = "it is written as JSON Lines, so end the name with .jsonl."
            raise UserError(problem, "--corrections")
        self.path = path
        self._last_line = b""

    def add(self, action: str, history: Sequence[str], response: str, replace: bool) -> None:
        """With `replace`, it takes the place of the one that was added last."""
        row = {"action": action, "history": list(history), "response": response}
        line = f"{json.dumps(row, ensure_ascii=False)}\n".encode()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                file.seek(0)
                self._check(content := file.read())
                if replace and content.endswith(self._last_line):
                    file.truncate(len(content) - len(self._last_line))
                elif content and not content.endswith(b"\n"):
                    file.write(b"\n")
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise UserError(
                f"cannot write {self.path}: {error.strerror}. Name another with --corrections."
            ) from error
        self._last_line = line

    def _check(self, content: bytes) -> None:
        try:
            rows = [json.loads(line) for line in content.splitlines() if line.strip()]
        except ValueError:
            rows = [None]
        if not all(isinstance(row, dict) and row.keys() >= _COLUMNS for row in rows):
            raise UserError(
                f"the file {self.path} holds something else than action examples. "
                "Name another with --corrections."
            )
