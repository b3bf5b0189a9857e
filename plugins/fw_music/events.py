"""The vocabulary of performance events, and the names that they are shown by."""

from collections.abc import Sequence

import torch

from fw import UserError
from fw.config import suggest
from fw.core import TextProtocol, Tokens

START, PAD = 0, 1
STEPS_A_SECOND = LONGEST_SHIFT = 100
LOWEST, PITCHES, VELOCITY_BINS = 21, 88, 32
SHIFT, NOTE, VELOCITY = 1, 102, 277
"""A shift of k steps is SHIFT + k. Onsets and releases alternate from NOTE. Bins count from 1."""
REST = SHIFT + LONGEST_SHIFT
VOCABULARY = VELOCITY + VELOCITY_BINS + 1

NAMES = (
    "START",
    "PAD",
    *(f"SHIFT_{steps}" for steps in range(1, LONGEST_SHIFT + 1)),
    *(f"{kind}_{LOWEST + key}" for key in range(PITCHES) for kind in ("ON", "OFF")),
    *(f"VELOCITY_{level}" for level in range(1, VELOCITY_BINS + 1)),
)
_IDS = {name: token for token, name in enumerate(NAMES)}


def steps_of(token: int) -> int:
    """How far it moves the time on."""
    return token - SHIFT if SHIFT < token < NOTE else 0


def note_status(tokens: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
    """Which keys sound after each token: [rows, length, 88], from [rows, 88] before the first."""
    keys = torch.arange(PITCHES, device=tokens.device)
    places = torch.arange(1, tokens.shape[1] + 1, device=tokens.device)
    # Twice its place, plus one for an onset: the highest so far is then a key's latest event.
    codes = 2 * places + (tokens - NOTE + 1) % 2
    events = ((tokens - NOTE)[..., None] // 2 == keys) * codes[..., None]
    return torch.maximum(events.cummax(1).values, before[:, None].long()) % 2 == 1


def _event_id(word: str) -> int:
    if word not in _IDS:
        raise UserError(f'"{word}" is no performance event. {suggest(word, NAMES)}')
    return _IDS[word]


class EventFormat(TextProtocol):
    """Events as text, such as `VELOCITY_20 ON_60 SHIFT_50 OFF_60`."""

    @property
    def start(self) -> int:
        return START

    @property
    def end(self) -> int:
        """No performance ends, so PAD stands in."""
        return PAD

    @property
    def prompt_marks(self) -> tuple[Tokens, Tokens]:
        return (START,), ()

    def tokenize(self, texts: Sequence[str], plain: bool = False) -> list[Tokens]:
        return [tuple(map(_event_id, text.split())) for text in texts]

    def decode(self, tokens: Sequence[int], prompt: str = "") -> str:
        return "".join(f" {NAMES[token]}" for token in tokens)

    def get_vocab(self) -> dict[str, int]:
        return dict(_IDS)
