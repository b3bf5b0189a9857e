import math
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pretty_midi
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fw
from fw.config import cache_folder
from fw_music.encoding import decode, encode, with_rests_collapsed
from fw_music.midi import Note, midi_bytes, read_notes
from tests.plugins.music.pieces import tokens_of, write_midi

TWO_NOTES = [(0, 0.5, 60, 80), (0.5, 2, 64, 80)]
PLAIN = [297, 180, 51, 181, 188, 101, 51, 189]


def test_the_worked_example_with_and_without_the_pedal():
    file = write_midi("a.mid", TWO_NOTES, pedal=[(0.25, 64), (1, 63)], drums=[(0, 1, 40, 90)])
    assert tokens_of(file) == [[297, 180, 51, 188, 51, 181, 101, 189]]
    assert tokens_of(file, pedal=False) == [PLAIN]


def test_restriking_under_the_pedal_ends_a_note_and_a_held_one_ends_with_the_last_event():
    notes = [(0, 0.1, 60, 80), (0.5, 0.6, 60, 80), (0.7, 2, 62, 80)]
    read = read_notes(write_midi("a.mid", notes, pedal=[(0, 127)]))
    assert [time for note in read for time in note[:2]] == pytest.approx([0, 0.5, 0.5, 2, 0.7, 2])


def test_augmentation_stretches_and_transposes_and_drops_keys_beyond_the_piano():
    variants = tokens_of(write_midi("a.mid", [(0, 2, 60, 80), (0, 2, 107, 80)]), augment=True)
    found = {(round(n[0].end, 2), tuple(each.pitch for each in n)) for n in map(decode, variants)}
    keys = [tuple(p + t for p in (60, 107) if p + t <= 108) for t in range(-3, 4)]
    assert len(variants) == 35
    assert found == {(end, own) for end in (1.9, 1.95, 2, 2.05, 2.1) for own in keys}


notes_on_the_grid = st.lists(
    st.tuples(st.integers(0, 400), st.integers(1, 300), st.integers(21, 108), st.integers(0, 31)),
    min_size=1,
    unique_by=lambda note: note[2],
)


@given(notes_on_the_grid)
def test_notes_survive_tokens_and_a_midi_file(steps):
    notes = sorted(Note(at / 100, (at + n) / 100, pitch, 4 * b + 1) for at, n, pitch, b in steps)
    assert decode(encode(notes)) == notes
    Path("again.mid").write_bytes(midi_bytes(notes))
    assert encode(read_notes(Path("again.mid"))).tolist() == encode(notes).tolist()


def test_decoding_forgives_what_a_model_gets_wrong():
    stray, on, off, instant = 189, 180, 181, [182, 183]
    tokens = [stray, on, 11, 297, on, *instant, 11, off, 101, 101, 101, 101]
    assert decode(tokens) == [(0, 0.2, 60, 100), (0.1, 4.2, 60, 77)]
    assert decode(tokens, longest_note=3)[1].end == 3.1
    assert decode(with_rests_collapsed(tokens))[1].end == 1.2


def test_real_files_meet_their_published_oracles(real_data):
    source = (real_data / "piano/SOURCE.md").read_text()
    rows = re.findall(r"^\| `(\S+\.mid)` \|(?:.*?\|)?? (\d+) \| (\d+) \| (\d+) \|", source, re.M)
    assert len(rows) == 16
    for name, *expected in rows:
        [file] = (real_data / "piano").glob(f"*/{name}")
        tokens = encode(read_notes(file)).tolist()
        onsets = sum(102 <= token < 278 and token % 2 == 0 for token in tokens)
        assert [onsets, len(tokens), sum(tokens)] == list(map(int, expected)), name


def test_files_without_usable_notes_are_counted_and_named(real_data, messages):
    assert len(tokens_of(real_data / "piano/odd")) == 8
    assert re.search(r"3 of 11 .*beat.mid.*empty.mid.*example_event_order.mid", messages.text)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_count_models_have_their_known_losses_on_the_piano_data(real_data):
    train, val = (
        [pair for piece in tokens_of(real_data / "piano" / split) for pair in pairwise([0, *piece])]
        for split in ("train", "valid")
    )
    pairs, firsts, seconds = Counter(train), *map(Counter, zip(*train, strict=True))
    unigram = -sum(math.log((seconds[b] + 1) / (len(train) + 310)) for _, b in val) / len(val)
    bigram = -sum(math.log((pairs[a, b] + 0.1) / (firsts[a] + 31)) for a, b in val) / len(val)
    assert (unigram, bigram) == pytest.approx((4.82, 4.05), abs=0.006)


@pytest.mark.parametrize("content", [b"", b"not MIDI", midi_bytes([Note(0, 1, 60, 80)])[:-6]])
def test_a_broken_file_is_named_and_skipped_only_on_request(content, messages):
    write_midi("songs/good.MID", TWO_NOTES)
    Path("songs/bad.mid").write_bytes(content)
    with pytest.raises(fw.UserError, match=r"bad\.mid as MIDI.*skip_broken"):
        tokens_of("songs")
    assert tokens_of("songs", skip_broken=True) == [PLAIN]
    assert re.search(r"1 of 2 files are broken: .*bad\.mid", messages.text)


def test_the_maestro_index_chooses_files_by_split():
    write_midi("maestro/2004/a.midi", TWO_NOTES)
    write_midi("maestro/2006/b.midi", TWO_NOTES[:1])
    Path("maestro/index.csv").write_text(
        "canonical_title,split,midi_filename\n"
        '"Sonata, Op. 1",train,2004/a.midi\nEtude,validation,2006/b.midi\nGone,test,c.midi\n'
    )
    assert tokens_of("maestro/index.csv", split="train") == [PLAIN]
    assert tokens_of("maestro/index.csv", split="validation") == [PLAIN[:4]]
    for split, message in [("valid", "validation"), ("test", r"4 names .*c\.midi")]:
        with pytest.raises(fw.UserError, match=message):
            tokens_of("maestro/index.csv", split=split)


def test_the_cache_follows_content_and_mends_itself(monkeypatch):
    parsed, parse = [], pretty_midi.PrettyMIDI
    file = write_midi("a.mid", TWO_NOTES)
    other = write_midi("b.mid", TWO_NOTES[:1]).read_bytes()
    monkeypatch.setattr(pretty_midi, "PrettyMIDI", lambda data: parsed.append(1) or parse(data))
    assert tokens_of(file) == [PLAIN]
    file = file.rename("moved.mid")
    assert tokens_of(file) == [PLAIN]
    assert len(parsed) == 1
    [entry] = (cache_folder() / "midi").iterdir()
    entry.write_bytes(entry.read_bytes()[:40])
    assert tokens_of(file) == [PLAIN]
    file.write_bytes(other)
    assert tokens_of(file) == [PLAIN[:4]]
