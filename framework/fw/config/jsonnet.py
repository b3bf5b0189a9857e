"""Evaluating an experiment file, with its arguments and overrides applied inside Jsonnet."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import _jsonnet

from fw.config.errors import UserError, suggest

_OVERRIDES = Path(__file__).with_name("overrides.libsonnet")
_WRAPPER = "<fw>"
_MAX_STACK = 5000  # the default of 500 is too small for a library that expands many stages
_MOST_FRAMES = 4
_NUMBER = re.compile(r"-?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")

# Jsonnet is lazy, so `used` is called for just those arguments that the file reads.
_CALL_WITH_ARGS = """
local args = std.extVar('args');
assert std.isFunction(file) :
  '--config-args was given, but the file takes none. Begin it with: function(args={})';
assert std.isObject(args) : '--config-args must be an object, such as {lr: 3e-4}';
local watched = args + {
  [key]: if std.native('used')(key) then super[key] for key in std.objectFields(args)
};
assert std.all([std.native('given')(key) for key in std.objectFields(args)]);
file(args=watched)
"""


def evaluate_file(path: Path, args: str | None = None, overrides: Sequence[str] = ()) -> Any:
    """`args` is Jsonnet code for the top-level argument; each override is `PATH=VALUE`."""
    _check_readable(path)
    if args is not None:
        evaluate_code(args, "--config-args", wrap="std.type(({}\n))")
    steps = "".join(
        f"local step{number + 1} = set(step{number}, {_override(text)});\n"
        for number, text in enumerate(overrides)
    )
    given: set[str] = set()
    used: set[str] = set()

    def evaluate(call: str) -> str:
        program = (
            f"local file = import {json.dumps(str(path.resolve()))};\n"
            f"local set = import {json.dumps(str(_OVERRIDES))};\n"
            f"local step0 = ({call});\n"
            "assert std.isObject(step0) : 'an experiment is an object, not ' + std.type(step0);\n"
            f"{steps}step{len(overrides)}"
        )
        return _jsonnet.evaluate_snippet(
            _WRAPPER,
            program,
            max_stack=_MAX_STACK,
            ext_codes={"args": args or "{}"},
            native_callbacks={
                "given": (("key",), lambda key: not given.add(key)),  # type: ignore[func-returns-value]
                "used": (("key",), lambda key: not used.add(key)),  # type: ignore[func-returns-value]
            },
        )

    try:
        try:
            plain = "if std.isFunction(file) then file() else file"
            output = evaluate(plain if args is None else _CALL_WITH_ARGS)
        except RuntimeError as error:
            if args is not None or "parameter args not bound" not in str(error):
                raise
            output = evaluate(_CALL_WITH_ARGS)
    except RuntimeError as error:
        raise UserError(_tidy(error), str(path)) from error
    for key in sorted(given - used):
        words = re.findall(r"\w+", path.read_text(encoding="utf-8"))
        hint = suggest(key, set(words) - {key})
        raise UserError(
            f'{path} never uses "{key}", so it would have no effect. '
            + (hint if hint.endswith("?") and key not in words else "Remove or correct it."),
            "--config-args",
        )
    return json.loads(output)


def evaluate_code(code: str, place: str, wrap: str = "{}") -> Any:
    try:
        return json.loads(_jsonnet.evaluate_snippet(place, wrap.format(code)))
    except RuntimeError as error:
        raise UserError(_tidy(error), place) from error


def evaluate_value(text: str, place: str) -> Any:
    """A value on the command line: a number, Jsonnet code if it looks like it, else plain text."""
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("-").isdigit() else float(text)
    if text not in ("true", "false", "null") and not text.startswith(("{", "[", '"', "'")):
        return text
    try:
        return evaluate_code(text, place)
    except UserError as error:
        error.message += f"\nIf it is meant as text, quote it for Jsonnet too: \"'{text}'\""
        raise


def _override(text: str) -> str:
    path, equals, value = text.partition("=")
    keys = re.sub(r"\[(\d+)\]", r".\1", path.strip()).split(".")
    if not equals or not all(keys):
        raise UserError("expected PATH=VALUE, such as train.optimizer.lr=1e-4.", f"--set {text}")
    return f"{json.dumps(keys)}, {json.dumps(evaluate_value(value, f'--set {path}'))}"


def _check_readable(path: Path) -> None:
    if not path.exists():
        nearby = [str(file) for file in path.parent.glob("*.jsonnet")]
        hint = suggest(str(path), nearby) if nearby else "`fw init DIR` writes a starter."
        raise UserError(f"there is no experiment file {path}. {hint}")
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a .jsonnet file.")
    try:
        path.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _tidy(error: RuntimeError) -> str:
    """Jsonnet's message with the user's own frames, and the line that it points at."""
    first, *frames = str(error).strip().splitlines()
    message = re.sub(r"^(STATIC|RUNTIME) ERROR: ", "", first)
    ours = (_WRAPPER, str(_OVERRIDES), "std.jsonnet")
    theirs = [
        frame.strip().split("\t")[0]
        for frame in frames
        if re.search(r":\(?\d+:\d+", frame) and not frame.strip().startswith(ours)
    ]
    lines = [message, *(f"  at {frame}" for frame in list(dict.fromkeys(theirs))[:_MOST_FRAMES])]
    spot = re.search(r"^(?:  at )?(.+?):\(?(\d+):\d+", "\n".join(lines), re.MULTILINE)
    if spot and Path(spot[1]).is_file():
        source = Path(spot[1]).read_text(encoding="utf-8", errors="replace").splitlines()
        lines += [f"  {spot[2]} | {line.strip()}" for line in source[int(spot[2]) - 1 :][:1]]
    return "\n".join(lines)
