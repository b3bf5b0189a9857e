"""Write a MIDI file and its piano roll with a run's model."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fw
from fw import cli
from fw.config import import_extra
from fw.core import Decoder, write_bytes
from fw_music.composing import compose, first_seconds
from fw_music.encoding import decode, encode, seconds_in, with_rests_collapsed
from fw_music.midi import midi_bytes, read_notes
from fw_music.piano_roll import piano_roll
from fw_music.transformer_xl import TransformerXL

_TOKENS = 4096
_MAX_TOKENS_PER_SECOND = 1000
"""Far above any pianist, so that a model whose time stands still comes to an end."""


def _positive(kind: type) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"expected a number above 0; got {text}")
        return value

    return positive_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count: dict[str, Any] = {"type": _positive(int), "metavar": "N"}
    seconds: dict[str, Any] = {"type": _positive(float), "metavar": "S"}
    cli.add_saved_run(parser)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="FILE.mid", help="FILE.png is written beside it")
    add("--tokens", **count, help=f"how many to generate; default: {_TOKENS}")
    add("--seconds", **seconds, help="how long to generate for")
    add("--prefix", type=Path, metavar="FILE.mid", help="continue this piece")
    cut = parser.add_mutually_exclusive_group()
    cut.add_argument("--prefix-tokens", **count, help="use only its first tokens")
    cut.add_argument("--prefix-seconds", **seconds, help="use only its first seconds")
    add("--window", **count, help="tokens to look back over; default: the model's")
    add("--longest-rest", **count, help="forbid more whole seconds than this without an event")
    add("--longest-note", **seconds, help="shorten longer notes to this")
    add("--collapse-rests", action="store_true", help="write several such seconds as one")
    cli.add_decoder(parser, {"name": "sample", "top_k": 32, "temperature": 0.95})
    cli.add_device(parser)
    cli.add_precision(parser)


def run(arguments: argparse.Namespace) -> None:
    midi, picture = _outputs(arguments.out)
    prefix, decoder = _prefix(arguments), _decoder(arguments)
    with cli.chosen_model(arguments) as (model, runtime), runtime.autocast():
        if not isinstance(model, TransformerXL):
            kind = type(model).__name__
            raise fw.UserError(f"that is a {kind}. Name a transformer_xl's --stage.")
        model.window = arguments.window or model.window
        tokens = compose(
            model, decoder, prefix, arguments.seed, arguments.seconds, arguments.longest_rest
        )
    tidy = with_rests_collapsed if arguments.collapse_rests else list
    notes = decode(tidy(prefix + tokens), arguments.longest_note)
    if not notes:
        raise fw.UserError("the model wrote no note. Ask for more, or try another --seed.")
    midi.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(midi, midi_bytes(notes), replace=False)
    write_bytes(picture, piano_roll(notes, seconds_in(tidy(prefix))), replace=False)
    length = max(note.end for note in notes)
    print(f"Wrote {len(notes)} notes, {length:.1f} s, to {midi}, and their picture to {picture}")


def _outputs(midi: Path) -> tuple[Path, Path]:
    if midi.suffix.lower() not in (".mid", ".midi"):
        raise fw.UserError(f"expected a name that ends in .mid; got {midi}.", "--out")
    for file in (midi, picture := midi.with_suffix(".png")):
        if file.exists():
            raise fw.UserError(f"{file} exists. Name a new file.", "--out")
    for module in ("pretty_midi", "matplotlib"):
        import_extra(module, "music")
    return midi, picture


def _prefix(arguments: argparse.Namespace) -> list[int]:
    if arguments.prefix is None:
        if arguments.prefix_tokens or arguments.prefix_seconds:
            raise fw.UserError("there is no prefix to cut. Give --prefix FILE.mid.")
        return []
    tokens: list[int] = encode(read_notes(arguments.prefix)).tolist()
    if not tokens:
        raise fw.UserError(f"{arguments.prefix} has no notes that a piano can play.", "--prefix")
    if arguments.prefix_seconds:
        return first_seconds(tokens, arguments.prefix_seconds)
    return tokens[: arguments.prefix_tokens]


def _decoder(arguments: argparse.Namespace) -> Decoder:
    config = cli.chosen_decoder(arguments)
    by_time = arguments.seconds and math.ceil(arguments.seconds * _MAX_TOKENS_PER_SECOND)
    limit = arguments.tokens or config.get("max_new_tokens") or by_time or _TOKENS
    if config.get("num_samples", 1) != 1:
        raise fw.UserError("a file holds one sample. For more, change --seed.", "--decoder")
    cli.load_plugins(arguments)
    return fw.Lazy[Decoder]("decoder", config | {"max_new_tokens": limit}, "--decoder").build()
