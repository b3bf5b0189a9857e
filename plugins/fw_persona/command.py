"""Talk with a run's persona model."""

import argparse
import importlib
import json
import sys
from contextlib import suppress
from pathlib import Path

import fw
from fw import cli
from fw.data import read_lines
from fw_persona.actions import ACTIONS_FILE
from fw_persona.conversation import Conversation
from fw_persona.readers import facts_in
from fw_persona.terminal import Terminal

_CONTEXT = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    cli.add_saved_run(parser)
    parser.add_argument(
        "--persona",
        action="append",
        default=[],
        metavar="FACT",
        help="a fact about the bot, such as 'i have two cats.'; may be repeated",
    )
    parser.add_argument("--persona-file", type=Path, metavar="FILE", help="one fact to a line")
    parser.add_argument(
        "--mode",
        choices=["persona", "action"],
        default="persona",
        help="type your turns (the default), or pick actions for the model to write them",
    )
    parser.add_argument(
        "--actions", type=Path, metavar="FILE", help="one to a line; default: those of the run"
    )
    parser.add_argument(
        "--encoding",
        metavar="NAME",
        help="the text encoding of --persona-file and --actions, such as cp1250",
    )
    parser.add_argument(
        "--max-length",
        type=int,
        metavar="N",
        help=f"tokens of context and reply; default: {_CONTEXT}, or the model's limit if lower",
    )
    cli.add_decoder(parser, {"name": "sample", "top_k": 10, "top_p": 0.92})
    cli.add_device(parser)
    cli.add_precision(parser)


def run(arguments: argparse.Namespace) -> None:
    facts = _persona(arguments)
    own_actions = _lines(arguments.actions, "--actions", arguments.encoding)
    decoder = cli.chosen_decoder(arguments)
    cli.load_plugins(arguments)
    with cli.chosen_model(arguments) as (model, runtime):
        limit = _max_length(model, arguments.max_length)
        conversation = Conversation(model, facts, decoder, limit, arguments.seed, runtime)
        actions = (own_actions, False) if own_actions else _learned_actions(arguments)
        _talk(Terminal(conversation, *actions), arguments.mode)


def _talk(terminal: Terminal, mode: str) -> None:
    if mode == "action":
        terminal.offer_actions()
    with suppress(ImportError):
        importlib.import_module("readline")  # gives input() its editing keys and history
    print("Type /help for the commands, and /quit to leave.")
    try:
        terminal.run()
    except KeyboardInterrupt:
        print()
        raise


def _persona(arguments: argparse.Namespace) -> list[str]:
    facts = facts_in(arguments.persona)
    facts += _lines(arguments.persona_file, "--persona-file", arguments.encoding)
    if not facts:
        raise fw.UserError("the bot needs a persona. Give --persona FACT, or --persona-file FILE.")
    try:
        "".join(facts).encode()
    except UnicodeError as error:
        raise fw.UserError(
            "it is not valid text in this terminal's encoding.", "--persona"
        ) from error
    return facts


def _max_length(model: fw.Model, limit: int | None) -> int:
    if limit is None:
        limit = min(_CONTEXT, model.text.max_length or _CONTEXT)
    if not 8 <= limit <= (most := model.text.max_length or sys.maxsize):
        raise fw.UserError(f"expected 8 to the model's {most}; got {limit}.", "--max-length")
    return limit


def _lines(path: Path | None, flag: str, encoding: str | None) -> list[str]:
    if path is None:
        return []
    if not path.exists():
        raise fw.UserError(f"there is no file {path}.", flag)
    try:
        lines = facts_in(read_lines(path, encoding))
    except fw.UserError as error:
        error.place = "--encoding" if error.place == ".encoding" else flag
        raise
    if not lines:
        raise fw.UserError(f"{path} is empty.", flag)
    return lines


def _learned_actions(arguments: argparse.Namespace) -> tuple[list[str], bool]:
    """Those listed up to the chosen stage, and whether any came from the stand-in."""
    if not (arguments.folder / "run.json").is_file():  # an export
        return [], False
    run = fw.Run(arguments.folder)
    last = run.stage(arguments.stage, arguments.checkpoint).record["position"]
    files = [stage.path / ACTIONS_FILE for stage in run.stages()[: last + 1]]
    lists = [json.loads(file.read_text(encoding="utf-8")) for file in files if file.is_file()]
    actions = sorted({action for each in lists for action in each["actions"]})
    return actions, any(each["stand_in"] for each in lists)
