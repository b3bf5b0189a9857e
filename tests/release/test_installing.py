"""Installing with pip into an environment of its own, which borrows only the dependencies."""

import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import fw
from fw.cli import main
from fw.config import import_extra
from tests.support.helpers import ROOT

SOURCES = ("framework", "plugins", "setup.py", "pyproject.toml")
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0"}


def sh(command):
    path = f"{Path('env/bin').resolve()}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | OFFLINE | {"PATH": path, "PYTHONPATH": ""}
    words = shlex.split(command)
    words = ["python", "-m", *words] if words[0] in ("pip", "pytest") else words
    process = subprocess.run(words, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, f"{command}\n{process.stdout}\n{process.stderr}"
    return process.stdout


@pytest.fixture
def environment():
    for name in ("train.csv", "val.csv"):  # they would come before the starters' own
        Path(name).unlink()
    venv.create("env")
    [own] = Path("env/lib").glob("*/site-packages")
    # A folder named in a .pth file has its own .pth files ignored, and so the checkout too.
    (own / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    Path("source").mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, f"source/{name}")


THREE_KINDS = """
import fw

shape = {"model_type": "gpt2", "n_layer": 1, "n_embd": 16, "n_head": 1}
turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
for name, model, rows, objective in [
    ("chat", {"chat_template": "./chatml.jinja"}, [{"messages": turns}], "likelihood"),
    ("labels", {"name": "classifier"}, [{"text": t, "label": t} for t in "ab"], "likelihood"),
    ("dpo", {}, [{"prompt": "a", "chosen": "b", "rejected": "c"}], "dpo"),
]:
    train = {"max_steps": 20, "optimizer": {"lr": 0.01}, "objective": objective}
    config = {"model": {"name": "causal_lm", "config": shape} | model, "data": {"train": rows}}
    fw.Experiment(config | {"train": train}, name).train("kinds")
"""


def assert_trains_a_chat_model_a_classifier_and_dpo():
    shutil.copy(ROOT / "experiments/chat/chatml.jinja", ".")
    Path("three_kinds.py").write_text(THREE_KINDS)
    sh("python three_kinds.py")
    for name in ("chat", "labels", "dpo"):
        first, last = fw.Run(f"kinds/{name}").metrics
        assert last["train/loss"] < 0.9 * first["train/loss"]


@pytest.mark.slow
def test_from_a_wheel_the_libraries_load_and_the_guide_runs_as_written(environment):
    sh("pip wheel ./source --wheel-dir wheels")
    sh(f"pip install --ignore-installed {next(Path('wheels').glob('*.whl'))}")
    shutil.rmtree("source")
    [installed] = Path("env/lib").glob("*/site-packages/fw")
    assert str(installed.resolve()) in sh("python -c 'import fw; print(fw.__file__)'")
    for package in installed.parent.glob("fw*/__init__.py"):
        assert package.with_name("py.typed").exists()
    libraries = [f"import '{f.parent.name}/{f.name}'" for f in ROOT.glob("plugins/*/*.libsonnet")]
    Path("libraries.jsonnet").write_text(
        f"{{ found: std.map(std.type, [{', '.join(libraries)}]) }}"
    )
    code = "from fw.config.jsonnet import *; print(evaluate_file(Path('libraries.jsonnet')))"
    assert sh(f'python -c "{code}"').count("function") == 4

    guide = (ROOT / "docs/new-method.md").read_text("utf-8")
    for language, code in re.findall(r"```(\w+)\n(.*?)```", guide, re.DOTALL):
        if language == "sh":
            told = [sh(line) for line in code.splitlines()]
        elif language == "python":
            Path("mean_teacher/src/mean_teacher/__init__.py").write_text(code)
        else:
            file = Path("mean_teacher/experiments/smoke.jsonnet")
            file.write_text(re.sub("objective:.*\n", code, file.read_text()))
    assert "weight=1" in told[-1] and "train/divergence" in Path("report.html").read_text("utf-8")
    assert_trains_a_chat_model_a_classifier_and_dpo()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_from_a_git_url_the_starters_work(environment):
    for words in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m all"):
        sh(f"git -C source {words}")
    sh(f"pip install --ignore-installed git+{Path('source').resolve().as_uri()}")
    shutil.rmtree("source")
    sh("fw init --plugin my-method")
    sh("pip install ./my-method")
    sh("pytest my-method")
    sh("fw train --config my-method/experiments/smoke.jsonnet --logdir runs")
    assert fw.Run("runs/smoke").results["train"]["step"] == 6
    assert_trains_a_chat_model_a_classifier_and_dpo()


@pytest.mark.parametrize(
    ("folder", "told"),
    [("3d", "cannot name"), ("torch", "already has"), ("fw-train", "already uses")],
)
def test_a_plugin_needs_a_usable_name(folder, told, capsys):
    assert main(["init", "--plugin", folder]) == 2 and told in capsys.readouterr().err
    assert not Path(folder).exists()


def test_a_missing_extra_names_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pretty_midi", None)
    with pytest.raises(fw.UserError, match=r"Run: pip install 'matplotlib>=.*' 'pretty_midi>="):
        import_extra("pretty_midi", "music")


@pytest.mark.parametrize("words", [["--help"], ["check", "--config", "slip.jsonnet"]])
def test_help_and_a_syntax_error_need_no_torch(words):
    Path("slip.jsonnet").write_text("{ model: }")
    command = [sys.executable, "-X", "importtime", "-m", "fw", *words]
    imported = subprocess.run(command, capture_output=True, text=True).stderr
    assert "fw.cli.options" in imported and not re.search(r"\| +(torch|numpy)\n", imported)
