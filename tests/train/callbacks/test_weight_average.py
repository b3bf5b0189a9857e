import pytest
import torch

import fw
from tests.support import toys  # noqa: F401 (registers its components)
from tests.support.helpers import (
    assert_same_run,
    experiment,
    final_weights,
    interrupt,
    load_plain,
    train,
)


def test_the_average_is_evaluated_saved_and_exported_and_training_is_unchanged():
    settings = {"max_steps": 4, "optimizer": {"lr": 0.01}, "eval_every_n": 2, "keep_last": 4}
    plain = train(experiment(**settings, save_every_n=1), "plain")
    run = train(experiment(**settings, ema_decay=0.5))
    steps = [final_weights(plain, checkpoint=step) for step in (1, 2, 3, 4)]
    expected = {
        name: sum(share * each[name] for share, each in zip([1, 2, 4, 8], steps, strict=True)) / 15
        for name in steps[0]
    }
    torch.testing.assert_close(final_weights(run), expected)
    assert [each["train/loss"] for each in run.metrics] == [r["train/loss"] for r in plain.metrics]
    assert run.results["train"]["val/loss"] == pytest.approx(fw.evaluate(run)["val/loss"])
    assert run.results["train"]["val/loss"] != pytest.approx(plain.results["train"]["val/loss"])
    fw.export(run, "out")
    exported = load_plain("out").transformer.wpe.weight.detach()
    torch.testing.assert_close(exported, expected["network.transformer.wpe.weight"])


def test_it_resumes_and_is_extended_to_the_bit():
    config = experiment(ema_decay=0.9)
    interrupt(experiment(ema_decay=0.9, max_steps=4), 4)
    train(experiment(ema_decay=0.9, max_steps=4))
    assert_same_run(train(config), train(config, "unbroken"))
