from pathlib import Path

import pretty_midi
import pytest
import torch

import fw
from fw.cli.main import main
from fw_music.composing import compose
from fw_music.encoding import seconds_in
from tests.plugins.music.pieces import tiny_xl, write_midi
from tests.support.helpers import train

TUNE = [(n / 4, round(n / 4 + 0.2, 3), 60 + n % 5, 81) for n in range(12)]


@pytest.fixture
def run():
    model = {"name": "transformer_xl", "layers": 1, "width": 16, "heads": 2, "feed_forward": 16}
    data = {"train": {"name": "midi", "path": str(write_midi("tune.mid", TUNE))}}
    trainer = {"max_steps": 20, "batch_size": 1, "optimizer": {"name": "adam", "lr": 0.03}}
    return str(train({"device": "cpu", "model": model, "data": data, "train": trainer}).path)


def notes_in(file):
    [piano] = pretty_midi.PrettyMIDI(file).instruments
    return sorted((round(n.start, 3), round(n.end, 3), n.pitch, n.velocity) for n in piano.notes)


def test_it_writes_a_piece_and_its_picture_by_the_seed(run):
    for name, seed in [("a", "1"), ("b", "1"), ("c", "2")]:
        assert main(["compose", run, "--out", f"{name}.mid", "--tokens", "60", "--seed", seed]) == 0
    assert notes_in("a.mid") == notes_in("b.mid") != notes_in("c.mid")
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_it_continues_a_file_for_the_time_asked(run):
    cut = ["--prefix", "tune.mid", "--prefix-seconds", "0.98", "--seconds", "2"]
    assert main(["compose", run, "--out", "more.mid", *cut]) == 0
    notes = notes_in("more.mid")
    assert notes[:4] == TUNE[:4]
    assert len(notes) > 4
    assert 1 < max(note[1] for note in notes) <= 2.98


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "tune.mid"], "exists"),
        (["--out", "a.wav"], "ends in .mid"),
        (["--out", "a.mid", "--prefix", "train.csv"], "train.csv as MIDI"),
        (["--out", "a.mid", "--prefix-tokens", "3"], "no prefix"),
    ],
)
def test_mistakes_are_explained(run, capsys, flags, message):
    assert main(["compose", run, *flags]) == 2
    assert message in capsys.readouterr().err


@torch.no_grad()
def test_a_model_that_only_rests_is_held_to_the_longest_rest_and_the_time():
    model = tiny_xl().eval()
    model.head.bias[[101, 180]] = torch.tensor([60.0, 30.0]).double()
    greedy = fw.build("decoder", {"name": "greedy", "max_new_tokens": 50})
    tokens = compose(model, greedy, [101], 0, seconds=4.5, longest_rest=2)
    assert tokens == [101, 180, 101, 101, 180, 101, 51]
    assert seconds_in(tokens) == 4.5
