"""Notes to performance events, and back."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from fw_music.events import (
    LONGEST_SHIFT,
    LOWEST,
    NOTE,
    PITCHES,
    REST,
    SHIFT,
    STEPS_A_SECOND,
    VELOCITY,
    steps_of,
)
from fw_music.midi import Note

_FIRST_VELOCITY = 100


def encode(
    notes: Sequence[Note] | np.ndarray, stretch: float = 1.0, transpose: int = 0
) -> np.ndarray:
    """Without the start token. Pitches beyond the piano's are left out."""
    table = np.asarray(notes, dtype=np.float64).reshape(-1, 4) * [stretch, stretch, 1, 1]
    table[:, 2] += transpose - LOWEST
    table = table[(table[:, 2] >= 0) & (table[:, 2] < PITCHES)]
    table = table[np.lexsort((table[:, 2], table[:, 0]))]
    steps = np.floor(table[:, :2] * STEPS_A_SECOND + 0.5).astype(int)
    steps[:, 1] = np.maximum(steps[:, 1], steps[:, 0] + 1)

    # Event 2n is the onset of the note of rank n, and 2n + 1 its release.
    order = np.argsort(steps.ravel(), kind="stable")
    rank, is_release = np.divmod(order, 2)
    seconds, rest = np.divmod(np.diff(steps.ravel()[order], prepend=0), LONGEST_SHIFT)
    bins = (table[:, 3].astype(int) - 1) // 4 + 1
    new_bin = (np.diff(bins, prepend=0) != 0)[rank] & (is_release == 0)
    columns = [
        (np.full_like(rest, REST), seconds),
        (SHIFT + rest, rest > 0),
        (VELOCITY + bins[rank], new_bin),
        (NOTE + 2 * table[rank, 2].astype(int) + is_release, np.ones_like(rest)),
    ]
    tokens, counts = (np.stack(each, 1).ravel() for each in zip(*columns, strict=True))
    return np.repeat(tokens, counts).astype(np.uint16)


def seconds_in(tokens: Sequence[int]) -> float:
    return sum(map(steps_of, tokens)) / STEPS_A_SECOND


def with_rests_collapsed(tokens: Sequence[int]) -> list[int]:
    """Shifts of a whole second that stand in a row become one."""
    return [token for before, token in pairwise([-1, *tokens]) if not token == before == REST]


def decode(tokens: Sequence[int], longest_note: float | None = None) -> list[Note]:
    """A release ends the oldest open note of its pitch; those left open end with the piece."""
    spans: list[tuple[int, int, int, int]] = []
    held: dict[int, deque[tuple[int, int]]] = defaultdict(deque)
    now, velocity = 0, _FIRST_VELOCITY
    for token in map(int, tokens):
        now += steps_of(token)
        if token > VELOCITY:
            velocity = 4 * (token - VELOCITY - 1) + 1
        elif token >= NOTE:
            key, is_release = divmod(token - NOTE, 2)
            if not is_release:
                held[key].append((now, velocity))
            elif held[key]:
                start, struck = held[key].popleft()
                spans.append((start, now, key, struck))
    spans += [(start, now, key, struck) for key in held for start, struck in held[key]]
    notes = [
        Note(start / STEPS_A_SECOND, end / STEPS_A_SECOND, LOWEST + key, struck)
        for start, end, key, struck in spans
        if end > start
    ]
    if longest_note is not None:
        notes = [note._replace(end=min(note.end, note.start + longest_note)) for note in notes]
    return sorted(notes)
