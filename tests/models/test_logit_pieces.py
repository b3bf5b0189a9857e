"""The loss in pieces against whole logits."""

from pathlib import Path

import pytest
import torch

from fw.models.heads import logit_pieces
from tests.support.helpers import (
    FAMILIES,
    batch_for,
    experiment,
    final_weights,
    gradients,
    model_config,
    randomize,
    tiny_model,
    train,
)
from tests.support.sizes import train_in_processes


def cut_into_pieces(monkeypatch):
    """Returns the numbers of rows that the output layer is then given."""
    seen, call_on_rows = [], logit_pieces.call_on_rows

    def counting(function, others, logits, rows):
        seen.append(len(logits))
        return call_on_rows(function, others, logits, rows)

    monkeypatch.setattr(logit_pieces, "WHOLE_ELEMENTS", 0)
    monkeypatch.setattr(logit_pieces, "PIECE_ELEMENTS", 257 * 5)
    monkeypatch.setattr(logit_pieces, "call_on_rows", counting)
    return seen


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients_are_those_of_whole_logits(family, monkeypatch):
    seen = cut_into_pieces(monkeypatch)
    model = randomize(tiny_model(family, adapter="lora")).requires_grad_()
    batch = batch_for(model)
    weights = torch.linspace(-1, 2, len(batch.targets))
    expected = model(batch).log_softmax(-1).gather(1, batch.targets[:, None])[:, 0]
    (expected @ weights).backward()
    wanted = gradients(model)
    model.zero_grad()
    result = model.target_log_probs(batch)
    (result @ weights).backward()
    assert max(seen) == 5
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(gradients(model), wanted, rtol=1e-4, atol=1e-4)


def test_second_order_maml_stays_exact(monkeypatch):
    settings = {"name": "meta_trainer", "max_steps": 2, "optimizer": {"name": "sgd", "lr": 1}}
    config = experiment(top={"model": model_config(dropout=False)}, **settings)
    expected = final_weights(train(config, "whole"))
    seen = cut_into_pieces(monkeypatch)
    torch.testing.assert_close(final_weights(train(config)), expected, rtol=0, atol=1e-5)
    assert max(seen) == 5


@pytest.mark.slow
def test_a_large_vocabulary_needs_little_memory(record_property):
    Path("long.txt").write_text(("x" * 1023 + "\n") * 4)
    model = model_config("llama")
    model["config"] |= {"hidden_size": 16, "vocab_size": 150_000, "max_position_embeddings": 1025}
    data = {"name": "text", "path": "long.txt"}
    top = {"model": model, "data": {"train": data, "val": data}}
    peak = train_in_processes(experiment(top=top, max_steps=1, batch_size=4))["host"]
    record_property("figure", peak / 1e9)
    assert peak <= 1.2e9
