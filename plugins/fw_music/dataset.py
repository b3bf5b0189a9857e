"""MIDI files as a data set, encoded once and cached by their content."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from fw import Example, Model, UserError, register
from fw.config import Count, files_in, suggest
from fw.core import ReadsText
from fw.data import cached_arrays, read_rows
from fw_music.encoding import encode
from fw_music.events import START, VOCABULARY, EventFormat
from fw_music.midi import BrokenMidi, read_notes

log = logging.getLogger("fw.music")

_ENCODING_VERSION = 1
_STRETCHES, _TRANSPOSITIONS = (1.0, 0.95, 0.975, 1.025, 1.05), (0, -3, -2, -1, 1, 2, 3)
_ID_OBJECTS = np.array(range(VOCABULARY), dtype=object)
"""So that a tuple of ids holds no new integer object for each token."""


@register("dataset", "midi")
class Midi:
    """An example for each piece: of a MIDI file, a folder, or a `split` of MAESTRO's index.

    `augment` gives 35 variants of each, by five tempos and seven keys. `limit` keeps the first
    files, and `max_length` the start of each piece. `encoding` is the text encoding of the index.

    Args:
        path: A MIDI file, a folder of them, or MAESTRO's index.
        split: The part of that index to read.
        augment: Whether each piece also comes stretched in time and transposed, in 35 variants.
        pedal: Whether a note that is released under the sustain pedal lasts until the pedal lifts.
        skip_broken: Whether a broken file gives a warning, and not an error.
        limit: Only this many of the first files are read.
        max_length: Only this many of each piece's first events are kept.
        encoding: The text encoding of the index.
    """

    def __init__(
        self,
        path: Path,
        split: str | None = None,
        augment: bool = False,
        pedal: bool = True,
        skip_broken: bool = False,
        limit: Count | None = None,
        max_length: Count | None = None,
        encoding: str | None = None,
    ) -> None:
        self.pieces: list[np.ndarray] = []
        self.max_length = max_length
        files, silent, broken = _files(path, split, encoding)[:limit], [], []
        for file in files:
            try:
                variants = _encoded(file, augment, pedal)
            except BrokenMidi as error:
                if not skip_broken:
                    raise UserError(f"{error} Remove it, or set skip_broken: true.") from error
                broken.append(file)
                continue
            self.pieces += [each for each in variants if len(each)]
            if not any(map(len, variants)):
                silent.append(file)
        for left_out, why in ((silent, "have no usable notes"), (broken, "are broken")):
            if left_out:
                names = ", ".join(map(str, left_out))
                log.warning("%d of %d files %s: %s", len(left_out), len(files), why, names)
        if not self.pieces:
            raise UserError(f"{path} has no notes that a piano can play.")

    def examples(self, model: Model) -> Sequence[Example]:
        if isinstance(model, ReadsText) and not isinstance(model.text, EventFormat):
            raise UserError("this model's tokens are those of text. Use 'transformer_xl'.")
        return _Pieces(self.pieces, self.max_length)


class _Pieces(Sequence[Example]):
    """Made on demand: as tuples, the tokens would take four times the memory."""

    def __init__(self, pieces: Sequence[np.ndarray], max_length: int | None) -> None:
        self._pieces, self._max_length = pieces, max_length

    def __len__(self) -> int:
        return len(self._pieces)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Example]: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Pieces(self._pieces[index], self._max_length)
        piece = self._pieces[index]
        kept = piece[: self._max_length]
        return Example((START,), _ID_OBJECTS[kept].tolist(), cut=len(piece) - len(kept))


def _files(path: Path, split: str | None, encoding: str | None) -> list[Path]:
    if path.is_file() and path.name.lower().endswith((".csv", ".csv.gz", ".tsv", ".xlsx")):
        return _indexed(path, split, encoding)
    if split:
        raise UserError("only MAESTRO's CSV index has splits. Remove it.", ".split")
    if encoding:
        raise UserError("only MAESTRO's CSV index has a text encoding. Remove it.", ".encoding")
    if path.is_file():
        return [path]
    files = [file for file in files_in(path) if file.suffix.lower() in (".mid", ".midi")]
    if not files:
        raise UserError(f"there is no .mid or .midi file under {path}.")
    return files


def _indexed(index: Path, split: str | None, encoding: str | None) -> list[Path]:
    rows = list(read_rows(index, wanted=["split", "midi_filename"], encoding=encoding))
    if not rows or not all(name in rows[0].cells for name in ("split", "midi_filename")):
        raise UserError(f"{index} needs the columns split and midi_filename, as MAESTRO's has.")
    if split not in (splits := {row.cells["split"] for row in rows}):
        raise UserError(f"name a split of {index}. {suggest(split or '', splits)}", ".split")
    files = []
    for row in rows:
        if row.cells["split"] == split:
            files.append(index.parent / row.cells["midi_filename"])
            if not files[-1].is_file():
                raise UserError(f"{row.origin} names {files[-1]}, which is not there.")
    return files


def _encoded(file: Path, augment: bool, pedal: bool) -> list[np.ndarray]:
    variants = [(s, t) for s in _STRETCHES for t in _TRANSPOSITIONS][: None if augment else 1]
    try:
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
    except OSError as error:
        raise BrokenMidi(f"cannot read {file}: {error.strerror}.") from error

    def compute() -> dict[str, np.ndarray]:
        notes = np.asarray(read_notes(file, pedal))
        pieces = [encode(notes, *variant) for variant in variants]
        return {"tokens": np.concatenate(pieces), "ends": np.cumsum(list(map(len, pieces)))}

    arrays = cached_arrays("midi", [_ENCODING_VERSION, digest, variants, pedal], compute)
    return np.split(arrays["tokens"], arrays["ends"][:-1])
