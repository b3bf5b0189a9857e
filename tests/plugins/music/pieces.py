"""Tiny models, and MIDI files written by pretty_midi alone."""

from pathlib import Path

import pretty_midi
import torch

import fw


def tiny_xl(**options):
    torch.manual_seed(0)
    sizes = {
        "layers": 2,
        "width": 12,
        "heads": 3,
        "feed_forward": 10,
        "dropout": 0,
        "init_std": 0.3,
    }
    return fw.build("model", {"name": "transformer_xl"} | sizes | options).double()


def random_tokens(rows, length, seed=0):
    """Mostly the onsets and releases of a few keys, so that the note status changes."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(98, 110, (rows, length), generator=generator)


def write_midi(path, notes, pedal=(), drums=()):
    """A note is (start, end, pitch, velocity), and a pedal event (time, value)."""
    score = pretty_midi.PrettyMIDI(resolution=500)
    for own, is_drum in ((notes, False), (drums, True)):
        score.instruments.append(part := pretty_midi.Instrument(0, is_drum))
        part.notes = [pretty_midi.Note(v, pitch, start, end) for start, end, pitch, v in own]
    score.instruments[0].control_changes = [pretty_midi.ControlChange(64, v, t) for t, v in pedal]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    score.write(str(path))
    return Path(path)


def tokens_of(path, **options):
    dataset = fw.build("dataset", {"name": "midi", "path": str(path), **options})
    return [list(each.target) for each in dataset.examples(tiny_xl())]
