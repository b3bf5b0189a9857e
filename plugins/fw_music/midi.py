"""Notes from and to MIDI files."""

import io
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fw import UserError
from fw.config import import_extra

log = logging.getLogger("fw.music")

_MAX_HOURS = 24
_SUSTAIN, _DOWN_FROM = 64, 64
_PEDAL_DOWN, _PEDAL_UP, _ONSET, _RELEASE = range(4)
"""The order in which simultaneous events are handled."""


class Note(NamedTuple):
    start: float
    end: float
    pitch: int
    velocity: int


class BrokenMidi(UserError):
    pass


def read_notes(path: Path, pedal: bool = True) -> list[Note]:
    """In seconds, of all instruments but drums."""
    pretty_midi = import_extra("pretty_midi", "music")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            score = pretty_midi.PrettyMIDI(io.BytesIO(path.read_bytes()))
    except Exception as error:  # the parser has no error class of its own
        cause = str(error) or "it ends too soon"
        raise BrokenMidi(f"cannot read {path} as MIDI: {cause}.") from error
    for warning in caught:
        if warning.category is RuntimeWarning:
            log.warning("%s: %s", path, warning.message)
    parts = [part for part in score.instruments if not part.is_drum]
    events = [_events(part, pedal) for part in parts]
    last = max((each[-1][0] for each in events if each), default=0.0)
    if last > _MAX_HOURS * 3600:  # its silences alone would fill the memory with tokens
        raise BrokenMidi(
            f"{path} lasts {last / 3600:,.0f} hours, and the limit is {_MAX_HOURS}. "
            "Look for a stray late event, or a wrong tempo."
        )
    return [note for pair in zip(parts, events, strict=True) for note in _sustained(*pair, last)]


def _events(part: Any, pedal: bool) -> list[tuple[float, int, int]]:
    """Each one's time, its kind, and the number of its note."""
    events = [
        (float(change.time), _PEDAL_DOWN if change.value >= _DOWN_FROM else _PEDAL_UP, -1)
        for change in part.control_changes
        if pedal and change.number == _SUSTAIN
    ]
    for number, note in enumerate(part.notes):
        events += [(float(note.start), _ONSET, number), (float(note.end), _RELEASE, number)]
    return sorted(events)


def _sustained(part: Any, events: Sequence[tuple[float, int, int]], last: float) -> list[Note]:
    notes = [Note(float(n.start), float(n.end), n.pitch, n.velocity) for n in part.notes]
    ends: dict[int, float] = {}
    sounding: set[int] = set()
    down, erased = False, set()
    for time, kind, number in events:
        ending: set[int] = set()
        if kind in (_PEDAL_DOWN, _PEDAL_UP):
            down = kind == _PEDAL_DOWN
            ending = set() if down else {each for each in sounding if notes[each].end < time}
        elif kind == _ONSET:
            if down:
                ending = {each for each in sounding if notes[each].pitch == notes[number].pitch}
                erased |= {each for each in ending if notes[each].start == time}
            sounding.add(number)
        elif not down:
            ending = {number} & sounding
        sounding -= ending
        ends |= dict.fromkeys(ending, time)
    return [n._replace(end=ends.get(i, last)) for i, n in enumerate(notes) if i not in erased]


def midi_bytes(notes: Sequence[Note]) -> bytes:
    pretty_midi = import_extra("pretty_midi", "music")
    score = pretty_midi.PrettyMIDI(resolution=500, initial_tempo=120)  # a tick is a millisecond
    score.instruments.append(piano := pretty_midi.Instrument(program=0, name="Piano"))
    piano.notes = [pretty_midi.Note(n.velocity, n.pitch, n.start, n.end) for n in notes]
    score.write(file := io.BytesIO())
    return file.getvalue()
