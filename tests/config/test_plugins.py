import os
import subprocess
import sys
from pathlib import Path

import pytest

import fw
from tests.support.helpers import FW, experiment, train, write_config

SIGN_SGD = """
import torch, fw

@fw.register("optimizer", "{name}")
class SignSGD(torch.optim.Optimizer):
    def __init__(self, params, lr: float = 1e-3):
        super().__init__(params, dict(lr=lr))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p -= group["lr"] * p.grad.sign()
"""


def install(module, source, group="fw.plugins", name=None):
    """Lays a distribution out as pip would."""
    info = Path("site") / f"{module}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name or module} = {module}\n")
    (info.parent / f"{module}.py").write_text(source)


def run_fw(*words):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(["site", *sys.path])}
    return subprocess.run([*FW, *words], env=environment, capture_output=True, text=True)


def test_a_plugin_file_provides_an_optimizer():
    Path("random.py").write_text(SIGN_SGD.format(name="sign_from_file"))
    fw.load_plugin("random.py")
    fw.load_plugin("random.py")
    assert hasattr(__import__("random"), "seed"), "the plugin displaced a standard module"
    first, *_, last = train(experiment(optimizer="sign_from_file")).metrics
    assert last["train/loss"] < first["train/loss"]


def test_a_second_provider_is_an_error_that_names_both():
    for module in ("first", "second"):
        Path(f"{module}_twin.py").write_text(SIGN_SGD.format(name="twin_from_file"))
    fw.load_plugin("first_twin")
    with pytest.raises(fw.UserError, match=r"first_twin.SignSGD and second_twin.SignSGD"):
        fw.load_plugin("second_twin")


def test_a_users_component_wins_over_a_built_in_with_a_notice():
    Path("mine.py").write_text(SIGN_SGD.format(name="adamw"))
    listed = run_fw("list", "optimizer", "adamw", "--plugin", "mine.py")
    assert listed.returncode == 0 and "betas" not in listed.stdout
    assert 'Using the optimizer "adamw" of mine.SignSGD, and not fw\'s own' in listed.stderr


def test_a_users_command_wins_over_a_built_in_with_a_notice():
    install("mine", "def add_arguments(p): ...\ndef run(a): print('mine')", "fw.commands", "check")
    done = run_fw("check")
    assert done.stdout == "mine\n" and "not fw's own" in done.stderr


def test_a_broken_plugin_file_shows_its_line():
    Path("broken.py").write_text("x = 1\n1 / 0\n")
    with pytest.raises(fw.UserError, match=r"ZeroDivisionError.*broken.py:2"):
        fw.load_plugin("broken.py")
    with pytest.raises(fw.UserError, match="there is no file"):
        fw.load_plugin("absent.py")


def test_a_plugin_adds_a_command():
    source = "def add_arguments(p): p.add_argument('who')\ndef run(a): print('hi', a.who)"
    install("greeter", source, "fw.commands", "greet")
    assert run_fw("greet", "you").stdout == "hi you\n"
    assert "greet" in run_fw("--help").stdout


@pytest.mark.slow
def test_faulty_installed_plugins_stop_only_the_experiments_that_need_them():
    install("good", SIGN_SGD.format(name="sign_sgd"))
    install("broken", "import not_installed_anywhere")
    install("twin_a", SIGN_SGD.format(name="twin"))
    install("twin_b", SIGN_SGD.format(name="twin"))
    command = ["train", "--config", write_config(experiment()), "--logdir", "runs", "--set"]

    works = run_fw(*command, "train.optimizer=sign_sgd")
    assert works.returncode == 0 and "not_installed_anywhere" in works.stderr
    missing = run_fw(*command, "train.optimizer=lion")
    assert missing.returncode == 2 and 'plugin "broken", which failed' in missing.stderr
    clash = run_fw(*command, "train.optimizer=twin")
    assert clash.returncode == 2 and "twin_a.SignSGD and twin_b.SignSGD" in clash.stderr
