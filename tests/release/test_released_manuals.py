"""Programs that follow a released manual keep working.

`manuals/<commit>/` has each release's pages for users, as they were released. Never edit them.
"""

import ast
import contextlib
import importlib
import inspect
import io
import json
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

import _jsonnet
import pytest

import fw
from fw.cli import main

HERE = Path(__file__).parent
MANUALS = HERE / "manuals"
RELEASES = ["08a8f54", "08b3b96"]

INTENDED_BREAKS = ["as_now", "rehearse", "by_first_rules", "gan", "TextFormat(rules)"]
"""Whatever has one of these in its name may be gone. The changelog needs a step for each."""
NEW_DEFAULTS = [
    *["dataset dialogues: also_second", "logger wandb: project"],
    *["metric bleu: tokenize", "metric self_bleu: tokenize"],
    *["model causal_lm: prompt_prefix", "model seq2seq_lm: prompt_prefix"],
    *["model saved: checkpoint", "stage adapters: load.checkpoint"],
]
"""These must stay, but with another default. Each needs a step too."""

ENTRY_POINT_GROUPS = {"fw.plugins", "fw.commands", "fw.chat"}
FLAGS_OF_OTHER_PROGRAMS = {
    *["--cases", "--config_args", "--corrections", "--experiments", "--lora", "--max-length"],
    *["--precisions", "--repeats"],
}
USUAL_VARIABLES = {
    "batch": "fw.Batch",
    "context": "fw.StageContext",
    "example": "fw.Example",
    "training": "fw.Training",
}
RUN_PAGES = [
    "08a8f54/plugins.md",
    "08b3b96/plugins.md",
    "08b3b96/concepts.md",
    "08b3b96/notebooks.md",
    pytest.param("08a8f54/new-method.md", marks=[pytest.mark.slow, pytest.mark.exhaustive]),
    pytest.param("08b3b96/new-method.md", marks=pytest.mark.slow),
    pytest.param("08b3b96/examples.md", marks=pytest.mark.slow),
    pytest.param("08b3b96/grpo.md", marks=pytest.mark.slow),
    pytest.param("08b3b96/logging.md", marks=pytest.mark.slow),
]

_BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)
_FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
_MODEL = {"name": "causal_lm", "pretrained": "base"}
_TABLE = {"name": "table", "path": "train.csv", "target": "{answer}"}
_DATA = dict.fromkeys(
    ["train", "val", "test", "plain_text", "old_task", "pairs", "held_out_pairs"], _TABLE
)


def mentions(text, name):
    return re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text) is not None


def assert_none_missing(missing):
    """`missing` has pairs: a name that is gone, and where it was shown or what is wrong."""
    lines = [
        f"{name}  ({remark})"
        for name, remark in sorted(dict(missing).items())
        if not any(mentions(name, each) for each in INTENDED_BREAKS)
    ]
    if lines:
        advice = "Restore these, or add each to INTENDED_BREAKS and to CHANGELOG.md's upgrade steps"
        pytest.fail("\n".join([f"{advice}:", *lines]), pytrace=False)


def pages(release):
    return {page.name: page.read_text("utf-8") for page in sorted((MANUALS / release).iterdir())}


def code_in(release):
    """Each block and each piece of inline code, after its page's name."""
    for page, text in pages(release).items():
        yield from ((page, code) for _, code in _BLOCK.findall(text))
        yield from ((page, code) for code in re.findall(r"`([^`\n]+)`", _BLOCK.sub("", text)))


def sections(text, level):
    """Each heading's first word, and the text under it."""
    parts = re.split(rf"(?m)^{'#' * level} `?([\w.]+).*\n", text)
    return list(zip(parts[1::2], parts[2::2], strict=True))


@cache
def output_of(*words):
    """None if the command is refused."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            status = main(words)
        except SystemExit as end:  # after --help
            status = end.code
    return None if status else output.getvalue()


def resolve(name):
    """None if it is gone. An export, such as `fw.cli.main`, comes before a module of its name."""
    owner, _, member = name.rpartition(".")
    if owner and (value := getattr(resolve(owner), member, None)) is not None:
        return value
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return None


def has_member(owner, name):
    """A class's instances may get it only in their constructor."""
    if hasattr(owner, name):
        return True
    bases = [each for each in getattr(owner, "__mro__", ()) if each.__module__.startswith("fw")]
    assigned = re.compile(rf"\bself\.{name}\b(: [^=\n]+|(, [\w.]+)*) = ")
    return any(
        name in inspect.get_annotations(base) or assigned.search(inspect.getsource(base))
        for base in bases
    )


def exists(name):
    owner, _, member = name.rpartition(".")
    return resolve(name) is not None or has_member(resolve(owner), member)


@pytest.mark.parametrize("release", RELEASES)
def test_every_python_name_that_was_shown_exists(release):
    shown = {}
    for page, code in code_in(release):
        names = re.findall(r"(?<![\w./-])fw(?:_\w+)?(?:\.\w+)+", code)
        for module, imported in re.findall(r"from (fw[\w.]*) import ([\w, ]+)", code):
            names += [f"{module}.{name.split()[0]}" for name in imported.split(",")]
        for variable, owner in USUAL_VARIABLES.items():
            members = re.findall(rf"(?<![\w/-]){variable}\.(?!md\b)(\w+)", code)
            names += [f"{owner}.{member}" for member in members]
        shown |= dict.fromkeys(set(names) - ENTRY_POINT_GROUPS, page)
    assert {"fw.Experiment.load", "fw.config.NonNegative", "fw.Training.keep"} <= shown.keys()
    assert_none_missing((name, page) for name, page in shown.items() if not exists(name))


def broken_calls(name, shown, function):
    """How a call that fitted the signature `shown` may fail now."""
    then = ast.parse(f"def {shown}: pass").body[0].args
    by_position = [each.arg for each in (*then.posonlyargs, *then.args)]
    required = by_position[: len(by_position) - len(then.defaults)]
    required += [a.arg for a, d in zip(then.kwonlyargs, then.kw_defaults, strict=True) if not d]
    now = {n: p for n, p in inspect.signature(function).parameters.items() if n != "self"}
    kinds = {each.kind for each in now.values()}
    positions = [n for n, each in now.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    for argument in [*by_position, *(each.arg for each in then.kwonlyargs)]:
        if argument not in now:
            if inspect.Parameter.VAR_KEYWORD not in kinds:
                yield f"{name}({argument})", "is gone"
        elif (
            argument in by_position and argument not in positions[by_position.index(argument) :][:1]
        ):
            yield f"{name}({argument})", "has moved"
    for argument, each in now.items():
        is_variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if each.default is each.empty and not is_variadic and argument not in required:
            yield f"{name}({argument})", "is now required"


def broken_parts(name, text):
    """Of one entry in api.md."""
    if (value := resolve(name)) is None:
        yield name, "is gone"
        return
    if signature := re.search(r"```text\n(\w+\(.*?)\n```", text, re.DOTALL):
        yield from broken_calls(name, " ".join(signature[1].split()), value)
    for shown, member in re.findall(r"(?m)^- `((\w+)[^`]*)`", text):
        if not has_member(value, member):
            yield f"{name}.{member}", "is gone"
        elif shown.startswith(f"{member}(") and hasattr(value, member):
            yield from broken_calls(f"{name}.{member}", shown, getattr(value, member))


def test_the_python_api_keeps_its_names_members_and_parameters():
    entries = sections(pages(RELEASES[-1])["api.md"], 3)
    assert len(entries) > 100
    assert_none_missing(each for name, text in entries for each in broken_parts(name, text))


def is_other_default(then, now):
    """An object may gain keys."""
    if "required" in (then, now):
        return False
    then, now = json.loads(then.replace("\\|", "|")), json.loads(now)
    if isinstance(then, dict) and isinstance(now, dict):
        now = {key: value for key, value in now.items() if key in then}
    return then != now


def broken_arguments(kind, name, text, is_last):
    """Of one entry in reference.md."""
    if (listed := output_of("list", kind, name)) is None:
        yield f"{kind} {name}", "is gone"
        return
    now = dict(re.findall(r"(?m)^([\w.]+) +\((?:default: )?(.*)\)$", listed))
    then = dict(re.findall(r"(?m)^\| `([\w.]+)` \| `?(.*?)`? \|", text))
    for argument, default in then.items():
        if argument not in now:
            yield f"{kind} {name}: {argument}", "is gone"
        elif f"{kind} {name}: {argument}" in NEW_DEFAULTS:
            continue
        elif is_last and is_other_default(default, now[argument]):
            yield f"{kind} {name}: {argument}", f"its default was {default}"
    for argument, default in now.items():
        # Only the last release listed the keys of an argument that is an object.
        owner = argument.rpartition(".")[0]
        was_usable = not owner or (is_last and owner in then)
        if default == "required" and then.get(argument) != "required" and was_usable:
            yield f"{kind} {name}: {argument}", "is now required"


@pytest.mark.parametrize("release", RELEASES)
def test_every_component_keeps_its_name_and_arguments(release):
    """Defaults are those of the last release."""
    kinds = sections(pages(release)["reference.md"], 2)
    entries = [(kind, *entry) for kind, text in kinds for entry in sections(text, 3)]
    assert len(entries) > 100
    is_last = release == RELEASES[-1]
    assert_none_missing(each for entry in entries for each in broken_arguments(*entry, is_last))


def flags_of(command):
    text = output_of(command, "--help")
    return text and set(re.findall(r"(?m)(?:^  |, )(--[\w-]+)", text))


@pytest.mark.parametrize("release", RELEASES)
def test_every_command_and_flag_that_was_shown_exists(release):
    missing, commands, alone = [], set(), {}
    for page, code in code_in(release):
        for command, rest in re.findall(
            r"(?m)^fw ([a-z]+)(.*?)(?: #.*)?$", code.replace("\\\n", "")
        ):
            commands.add(command)
            if (flags := flags_of(command)) is None:
                missing.append((f"fw {command}", page))
            else:
                missing += [(f"fw {command} {x}", page) for x in set(_FLAG.findall(rest)) - flags]
        if code.startswith("--"):
            alone |= dict.fromkeys(_FLAG.findall(code), page)
    assert {"train", "compose"} <= commands and "--trust-model" in alone
    known = FLAGS_OF_OTHER_PROGRAMS.union(*filter(None, map(flags_of, commands)))
    assert_none_missing([*missing, *(each for each in alone.items() if each[0] not in known)])


@pytest.mark.parametrize("release", RELEASES)
def test_every_extra_that_was_shown_exists(release):
    shown = {
        extra: page
        for page, code in code_in(release)
        for extras in re.findall(r"'\.\[([\w,]+)\]'", code)
        for extra in extras.split(",")
    }
    assert "parsing" in shown
    provided = metadata.metadata("fw-train").get_all("Provides-Extra")
    assert_none_missing((f"extra {x}", page) for x, page in shown.items() if x not in provided)


def experiments_around(code):
    """The texts of whole experiments: the block itself, or one with each of its parts in place."""
    if code.startswith("{\n  name:"):  # a task of continual learning
        options = f"model: {{ pretrained: 'base' }}, tasks: [{code}]"
        return [f"(import 'fw_continual/continual.libsonnet')({{ {options} }})"]
    if re.match(r"(//.*\n)*(\{|local |function)", code) and not code.rstrip().endswith(","):
        return [
            code.replace("/* ... */", f"model: {json.dumps(_MODEL)}, data: {json.dumps(_DATA)},")
        ]
    if code.startswith("{"):
        code = f"stages: [{code}]"
    code = code.replace("<64 hex digits>", "0" * 64)
    is_choice = len(re.findall(r"(?m)^model:", code)) > 1
    found = []
    for each in code.splitlines() if is_choice else [code]:
        part = json.loads(_jsonnet.evaluate_snippet("block", f"{{\n{each}\n}}"))
        if "val" in part:
            part = {"data": part}
        elif "path" in part:
            part = {"data": {"train": _TABLE | part}}
        elif not part.keys() & {"model", "data", "train", "stages", "loggers"}:
            part = {"train": {"max_steps": 10} | part}
        whole = {"model": _MODEL, "train": {"max_steps": 10}}
        if "stages" in part:
            del whole["train"]
        found.append(json.dumps(whole | part | {"data": _DATA | part.get("data", {})}))
    return found


@pytest.mark.parametrize("release", RELEASES)
def test_every_jsonnet_block_is_still_a_valid_experiment(release):
    """Two pages name components of their own. They are run below."""
    blocks = [
        (page, code)
        for page, text in pages(release).items()
        for language, code in _BLOCK.findall(text)
        if language == "jsonnet" and page not in ("examples.md", "new-method.md")
    ]
    assert len(blocks) > 20
    shutil.copytree(HERE / "format-1" / "run", "runs/other")
    refused = []
    for page, code in blocks:
        for text in experiments_around(code):
            Path("block.jsonnet").write_text(text, "utf-8")
            try:
                fw.Experiment.load("block.jsonnet")
            except fw.UserError as error:
                refused.append((re.split(r"\n| Choose from", str(error))[0], page))
    assert_none_missing(refused)


@pytest.mark.parametrize("page", RUN_PAGES)
def test_a_pages_examples_run_as_they_were_written(page):
    (folder := Path("empty").resolve()).mkdir()
    paths = filter(None, [str(folder / "mean_teacher" / "src"), os.environ.get("PYTHONPATH")])
    done = subprocess.run(
        [sys.executable, HERE / "follow_page.py", MANUALS / page],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "MPLBACKEND": "agg"},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_changelog_has_an_upgrade_step_for_each_intended_break():
    changelog = (HERE.parents[1] / "CHANGELOG.md").read_text("utf-8")
    under_headings = re.findall(r"(?ims)^(#+) [^\n]*upgrad.*?\n(.*?)(?=^(?!\1#)#+ |\Z)", changelog)
    steps = _BLOCK.sub("", "".join(text for _, text in under_headings))
    code = " ".join(re.findall(r"`([^`]+)`", steps))
    arguments = [re.split("[ .]", each)[-1] for each in NEW_DEFAULTS]
    assert [name for name in [*INTENDED_BREAKS, *arguments] if not mentions(code, name)] == []
