from pathlib import Path

import pytest
import torch
from torch.nn.functional import dropout

import fw
import fw.testing
from fw.models.layouts import cpu_kernels
from tests.support import toys  # noqa: F401
from tests.support.helpers import GPT2, experiment, model_config, write_rows

IN_PROCESS = [name for name in fw.testing.CHECKS if name != "ranks"]


def by_hand(fault=""):
    return fw.Experiment(experiment(max_steps=5, algorithm={"name": "toy_by_hand", "fault": fault}))


def forgetful(counts_training):
    model = {"name": "toy_forgetful", "base": model_config(), "counts_training": counts_training}
    return fw.Experiment(experiment(top={"model": model}, max_steps=5, best={}))


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_sound_components_pass(family):
    generation = {"name": "generation", "metrics": ["bleu"], "decoder": {"max_new_tokens": 3}}
    config = experiment(
        top={"model": model_config(family)},
        max_steps=4,
        activation_checkpointing=True,
        optimizer="lamb",
        evaluators=["loss", generation],
    )
    fw.testing.check(fw.Experiment(config), IN_PROCESS)


@pytest.mark.parametrize(
    ("check", "faulty"),
    [
        ("resume", lambda: by_hand("state")),
        ("micro_batches", lambda: by_hand("share")),
        ("device", lambda: by_hand("device")),
        ("evaluation", lambda: forgetful(counts_training=False)),
        ("reload", lambda: forgetful(counts_training=True)),
        pytest.param("ranks", lambda: by_hand("bypass"), marks=pytest.mark.slow),
    ],
)
def test_each_check_catches_its_fault(check, faulty):
    with pytest.raises(AssertionError, match=rf"(?s)^{check}: .*(differ\. |meta)"):
        fw.testing.check(faulty(), [check])


@pytest.mark.slow
def test_the_same_algorithm_without_a_fault_passes_every_check():
    fw.testing.check(by_hand())


def test_an_unknown_check_is_refused():
    with pytest.raises(fw.UserError, match='Did you mean "resume"'):
        fw.testing.check(by_hand(), ["resum"])


@pytest.mark.parametrize("recompute", [False, True])
def test_the_stock_trainer_passes_where_numpy_draws_the_masks(recompute):
    write_rows(Path("train.csv"), range(1000, 1064))
    model = model_config(config=GPT2 | {"n_embd": 64})
    settings = {"max_steps": 2, "batch_size": 32, "activation_checkpointing": recompute}
    fw.testing.check(fw.Experiment(experiment(top={"model": model}, **settings)), ["micro_batches"])


def test_every_kind_of_dropout_is_switched_off():
    values = torch.randn(4, 64, 128)
    layers = [
        torch.nn.AlphaDropout(0.5),
        torch.nn.Sequential(torch.nn.TransformerEncoderLayer(128, 2, 8, dropout=0.5)),
        torch.nn.LSTM(128, 4, 2, dropout=0.5),
    ]
    expected = [layer.eval()(values)[0] for layer in layers]
    with fw.testing.without_dropout():
        torch.testing.assert_close([layer.train()(values)[0] for layer in layers], expected)
        assert torch.equal(dropout(values, 0.5), values)
        assert torch.equal(cpu_kernels.dropout(values, 0.5), values)
    assert not torch.equal(cpu_kernels.dropout(values, 0.5), values)
