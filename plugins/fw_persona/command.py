"""What `fw chat` gains for a persona model: facts about the bot, and actions."""

import argparse
import json
import sys
from pathlib import Path

import fw
from fw import cli
from fw.core import ReadsText, Runtime, TextFormat
from fw.data import read_lines
from fw_persona.actions import ACTIONS_FILE
from fw_persona.conversation import Conversation
from fw_persona.formatter import CONTROL_TOKENS
from fw_persona.readers import facts_in
from fw_persona.terminal import CORRECTIONS_FILE, Terminal

_CONTEXT = 1000
_DECODER = {"name": "sample", "top_k": 10, "top_p": 0.92}


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
        "--corrections",
        type=Path,
        metavar="FILE",
        help=f"where /correct adds its action examples; default: {CORRECTIONS_FILE}",
    )
    parser.add_argument(
        "--encoding",
        metavar="NAME",
        help="the text encoding of --persona-file and --actions, such as cp1252",
    )


def open_terminal(
    arguments: argparse.Namespace, model: fw.Model, runtime: Runtime
) -> Terminal | None:
    """None unless it is a persona model, or the command asks for one."""
    is_asked = (
        arguments.persona
        or arguments.persona_file
        or arguments.actions
        or arguments.corrections
        or arguments.mode == "action"
    )
    if not (is_asked or _has_control_tokens(model)):
        return None
    if arguments.system:
        raise fw.UserError("a persona model takes --persona in its place.", "--system")
    facts = _persona(arguments)
    own_actions = _lines(arguments.actions, "--actions", arguments.encoding)
    arguments.default_decoder = _DECODER
    limit = _max_length(model, arguments.max_length)
    conversation = Conversation(
        model, facts, cli.chosen_decoder(arguments), limit, arguments.seed, runtime
    )
    actions = (own_actions, False) if own_actions else _learned_actions(arguments)
    terminal = Terminal(conversation, *actions, arguments.corrections or CORRECTIONS_FILE)
    if arguments.mode == "action":
        terminal.offer_actions()
    return terminal


def _has_control_tokens(model: fw.Model) -> bool:
    text = model.text if isinstance(model, ReadsText) else None
    return isinstance(text, TextFormat) and text.get_vocab().keys() >= set(CONTROL_TOKENS)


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
