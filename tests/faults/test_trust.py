import json
import os
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fw
from fw.config import Secret
from fw.config.secrets import HIDDEN, redact
from fw.models import CausalLM
from tests.support import toys  # noqa: F401 (registers its components)
from tests.support.helpers import (
    FW,
    GPT2,
    assert_same_run,
    experiment,
    interrupt,
    model_config,
    pretrained_config,
    train,
    write_config,
)

OWN_CODE = """
from pathlib import Path
import transformers

Path("ran").touch()

class Config(transformers.GPT2Config):
    model_type = "own"

class Network(transformers.GPT2LMHeadModel):
    config_class = Config
"""

JUDGE = """
import fw
from fw.config import Secret
from fw.train.objectives.likelihood import Likelihood

@fw.register("objective", "judged")
def judged(passphrase: Secret):
    return Likelihood()
"""


def edit_json(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


@pytest.mark.slow
def test_a_model_runs_its_own_code_only_on_request():
    config = write_config(experiment(top={"model": pretrained_config("base", adapter="lora")}))
    Path("base/own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Network"}
    edit_json("base/config.json", model_type="own", auto_map=classes)
    with pytest.raises(fw.UserError, match=r"code of its own.*--trust-model"):
        fw.Experiment.load(config).check()
    assert not Path("ran").exists()
    command = [*FW, "train", "--config", config, "--logdir", "runs", "--trust-model"]
    environment = os.environ | {"HF_MODULES_CACHE": str(Path("modules").resolve())}
    subprocess.run(command, check=True, env=environment)
    Path("ran").unlink()
    with pytest.raises(fw.UserError, match="--trust-model"):  # the run does not remember the trust
        fw.load_model("runs/exp")
    assert not Path("ran").exists()


def test_pickled_weights_are_loaded_only_on_request_and_run_nothing(monkeypatch):
    class Touch:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    config = pretrained_config("base")
    torch.save(safetensors.torch.load_file("base/model.safetensors"), "base/pytorch_model.bin")
    Path("base/model.safetensors").unlink()
    with pytest.raises(fw.UserError, match="only pickled weights"):
        fw.build("model", config)
    monkeypatch.setenv("FW_TRUST_MODEL", "1")
    assert fw.build("model", config).network.config.n_layer == 2
    torch.save({"weight": Touch()}, "base/pytorch_model.bin")
    with pytest.raises(fw.UserError, match="cannot load the model"):
        fw.build("model", config)
    assert not Path("ran").exists()


def test_a_kernel_from_a_hub_is_refused():
    config = pretrained_config("base")
    edit_json("base/config.json", attn_implementation="someone/kernel")
    with pytest.raises(fw.UserError, match="attention kernel"):
        fw.build("model", config)


def test_a_run_loads_no_plugin_and_holds_no_pickle():
    run = train(experiment())
    suffixes = {file.suffix for file in run.path.rglob("*.*")}
    assert suffixes == {"", ".json", ".jsonl", ".safetensors", ".txt"}
    fw.export(run, "theirs", format="fw")
    for folder in (".", "theirs"):
        Path(folder, "their_plugin.py").write_text("open('ran', 'w')")
    edit_json("theirs/model.json", source={"config": {"name": "their_plugin"}, "search": ["."]})
    with pytest.raises(fw.UserError, match="unknown model"):
        fw.load_model("theirs")
    assert not Path("ran").exists()


def test_keys_reach_no_file_and_may_change_between_attempts(monkeypatch, capsys):
    @fw.register("evaluator", "toy_judge")
    class Judge:
        scores = ("judge/score",)

        def __init__(self, api_key: str, address: str, token: str):
            self.told = f"{api_key} {address} {os.environ['SOME_TOKEN']}"

        def __call__(self, context):
            if "first" in self.told:
                raise RuntimeError(f"refused {self.told}")
            return {"judge/score": float("sesame" in self.told)}

    def config(key):
        address = f"https://me:{key}-b@example.org/judge?n=1&access_token={key}-c"
        judge = {"name": "toy_judge", "api_key": f"{key}-a", "address": address, "token": "<|a|>"}
        return experiment(evaluators=[judge], best={"metric": "judge/score", "mode": "max"})

    monkeypatch.setenv("SOME_TOKEN", "sesame-of-the-environment")
    with pytest.raises(RuntimeError):
        train(config("first-sesame"))
    run = train(config("second-sesame"))
    assert run.results["train"]["judge/score"] == 1
    assert "refused <hidden> https://<hidden>@example.org" in (run.path / "log.txt").read_text()
    assert run.config["train"]["evaluators"][0]["token"] == "<|a|>"
    assert not [f for f in run.path.rglob("*") if f.is_file() and b"sesame" in f.read_bytes()]


@pytest.mark.slow
def test_a_key_on_the_command_line_does_not_reach_wandb():
    Path("judge.py").write_text(JUDGE)
    config = experiment(top={"loggers": [{"name": "wandb", "mode": "offline"}]}, objective="judged")
    command = [*FW, "train", "--config", write_config(config), "--logdir", "runs"]
    setting = "train.objective={name: 'judged', passphrase: 'open sesame'}"
    subprocess.run([*command, "--plugin", "judge.py", "--set", setting], check=True)
    files = [file for file in Path("runs").rglob("*") if file.is_file()]
    assert any(file.suffix == ".wandb" for file in files)
    assert not [file for file in files if b"sesame" in file.read_bytes()]


@pytest.mark.parametrize("name", ["apiKey", "openai_key", "api_keys", "db_passwd", "my_token"])
def test_keys_are_known_by_many_names(name):
    key = f"sk-0123456789-of-{name}"
    assert redact({name: key, "more": {name: [key]}}) == {name: HIDDEN, "more": {name: [HIDDEN]}}


def test_what_only_sounds_like_a_key_is_kept(monkeypatch):
    monkeypatch.setenv("SORT_KEY", "validation_loss")
    config = {
        "sort_key": "validation_loss",
        "eos_token": "end_of_the_turn",
        "prompt": "https://example.org/?key={id}&sort_key=name",
    }
    assert redact(config) == config


@pytest.mark.parametrize(
    "text",
    [
        "See https://example.org/?key=colour first. ",
        "https://me@example.org/?key=colour&token=a_long_word_of_text",
        "<|end_of_text|> ",
        "hf_" + "abc" * 12,
    ],
)
def test_stored_text_reads_back_as_it_was_written(text, monkeypatch):
    monkeypatch.setenv("EOS_TOKEN", "<|end_of_text|>")
    model = model_config(prompt_prefix=text, config=GPT2 | {"n_positions": 160})
    config = experiment(top={"model": model})
    config["data"]["val"]["target"] += text
    interrupt(config, 4)
    run = train(config)
    assert run.config == config and run.load_model().text.prompt_prefix == text
    assert fw.evaluate(run)["val/loss"] == run.results["train"]["val/loss"]


def test_credentials_in_an_address_are_hidden_and_the_rest_is_kept():
    config = {
        "base_url": "https://example.org/?key=short&n=1",
        "store": "postgres://me:p@ss@example.org/db?api_key=a&key=colour&sig=b",
    }
    assert redact(config) == {
        "base_url": "https://example.org/?key=<hidden>&n=1",
        "store": "postgres://<hidden>@example.org/db?api_key=<hidden>&key=colour&sig=<hidden>",
    }


def test_a_resumed_model_gets_its_secret_and_a_loaded_one_asks_for_it(monkeypatch):
    given = []

    @fw.register("model", "test_locked")
    def locked(passphrase: Secret):
        given.append(passphrase)
        return CausalLM(config=GPT2)

    config = experiment(top={"model": {"name": "test_locked", "passphrase": "abracadabra"}})
    interrupt(config, 4)
    run = train(config)
    assert given == ["abracadabra"] * 2
    assert not [f for f in run.path.rglob("*") if f.is_file() and b"abraca" in f.read_bytes()]
    with pytest.raises(fw.UserError, match="FW_SECRET_PASSPHRASE"):
        run.load_model()
    monkeypatch.setenv("FW_SECRET_PASSPHRASE", "sesame")
    run.load_model()
    assert given[-1] == "sesame"


def test_a_run_whose_text_an_earlier_release_hid_resumes():
    config = experiment()
    config["data"]["train"]["prompt"] = "?key=colour {question}"
    interrupt(config, 4)
    file = Path("runs/run/stages/train/stage.json")
    file.write_text(file.read_text().replace("key=colour", "key=<hidden>"))
    assert_same_run(train(config), train(config, "unbroken"))
