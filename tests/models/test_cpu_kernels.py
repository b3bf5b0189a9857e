import math

import pytest
import torch

import fw
from fw.models.heads import sliced_loss
from fw.models.layouts import cpu_kernels
from tests.support.helpers import (
    LLAMA,
    NO_DROPOUT,
    T5,
    batch_for,
    gradients,
    load_plain,
    plain_loss,
    tiny_model,
)

WIDE = {
    "gpt2": {"model_type": "gpt2", "n_layer": 1, "n_embd": 256, "n_head": 2} | NO_DROPOUT["gpt2"],
    "llama": LLAMA | {"hidden_size": 256, "max_position_embeddings": 256},
}


@pytest.fixture
def onednn(monkeypatch):
    """On any processor, so that every machine tests it."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(cpu_kernels, "prefers_onednn", lambda: True)


def two_derivatives(function, *inputs):
    result = function(*inputs)
    first = torch.autograd.grad(result.sin().sum(), inputs, create_graph=True)
    second = torch.autograd.grad(sum(each.square().sum() for each in first), inputs)
    return result, first, second, torch.autograd.grad(function(*inputs).sin().sum(), inputs)


def assert_same_derivatives(ours, plain, *inputs):
    inputs = [each.requires_grad_() for each in inputs]
    assert ours(*inputs).grad_fn.name() != plain(*inputs).grad_fn.name()
    expected = two_derivatives(plain, *(each.double() for each in inputs))
    found = two_derivatives(ours, *inputs)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, check_dtype=False)


@pytest.mark.parametrize("transposed", [False, True])
def test_linear_has_the_derivatives_of_a_matrix_product(onednn, transposed):
    torch.manual_seed(0)
    matrix = (torch.randn(300, 256).T if transposed else torch.randn(256, 300)) / 16
    inputs = torch.randn(2, 130, 256) / 4, matrix, torch.randn(300)
    assert_same_derivatives(cpu_kernels.linear, lambda x, w, b: x @ w + b, *inputs)


def test_a_vocabulary_alone_can_go_through_onednn(onednn, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "prefers_onednn", lambda: False)
    monkeypatch.setattr(cpu_kernels, "prefers_onednn_for_logits", lambda: True)
    inputs = torch.randn(5, 8) / 4, torch.randn(8200, 8).T / 16, torch.randn(8200)
    assert_same_derivatives(cpu_kernels.linear, lambda x, w, b: x @ w + b, *inputs)


def test_dropout_has_its_rate_and_follows_the_seed():
    def dropped(seed):
        torch.manual_seed(seed)
        return [cpu_kernels.dropout(torch.ones(999, 1001), 0.2) for _ in range(2)]

    first, second = dropped(0)
    assert first.unique().tolist() == [0, 1.25]
    assert float((first == 0).float().mean()) == pytest.approx(0.2, abs=0.002)
    assert float(((first == 0) & (second == 0)).float().mean()) == pytest.approx(0.04, abs=0.001)
    half = cpu_kernels.dropout(torch.randn(2**20).bfloat16().exp(), 0.1).float()
    assert float(half.mean()) == pytest.approx(math.exp(0.5), rel=0.01)
    assert torch.equal(dropped(0)[0], first) and not torch.equal(dropped(1)[0], first)


@pytest.mark.parametrize("family", WIDE)
@pytest.mark.parametrize("longest", [30, 150])
def test_a_wide_model_has_the_gradients_of_plain_transformers(onednn, family, longest, tmp_path):
    # A rate too small to drop anything, which still takes attention's path with dropout.
    rare = {"attn_pdrop": 1e-12} if family == "gpt2" else {"tie_word_embeddings": True}
    model = tiny_model(config=WIDE[family] | rare).train()
    model.export(tmp_path / "plain")
    plain = load_plain(tmp_path / "plain")
    targets = [" abcdefg" * 20, " xyz" * 7, " mn" * 9] * 2
    batch = fw.Batch(model.text.encode(["a =", "b c", "d"] * 2, targets, longest))
    batch.token_losses(model(batch)).mean().backward()
    plain_loss(plain, batch.examples).backward()
    torch.testing.assert_close(gradients(model.network), gradients(plain), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("family", ["llama", "gemma"])
@torch.no_grad()
def test_a_wide_model_decodes_past_its_spare_room_as_plain_transformers(family, tmp_path):
    model = tiny_model(config=WIDE["llama"] | {"model_type": family, "head_dim": 64})
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.normal_()
    model.export(tmp_path / "plain")
    rows = torch.randint(256, (4, 120))
    steps = model.begin(rows[:, :40].tolist())
    for length in range(40, 120):
        order = torch.tensor([2, 0, 0, 3, 1]) if length == 50 else None
        rows = rows if order is None else rows[order]
        steps.advance(rows[:, length], order)
    expected = load_plain(tmp_path / "plain")(rows).logits[:, -1]
    torch.testing.assert_close(steps.logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("spread", [0, 0.5, 3, 30])
@pytest.mark.parametrize("mass", [1e-6, 0.3, 0.9, 0.999, 2])
def test_the_nucleus_ends_where_a_whole_sort_ends_it(spread, mass):
    torch.manual_seed(0)
    for chances in (torch.randn(5, 20_001) * spread).softmax(-1):
        descending = chances[chances > 0].sort(descending=True).values
        last = min(int((descending.double().cumsum(0) < mass).sum()), len(descending) - 1)
        found = cpu_kernels.nucleus_cutoff(chances, mass)
        if mass < 1:
            assert found == float(descending[last])
        else:  # what it leaves out is lost in rounding
            assert float(chances[chances < found].sum()) < 1e-12


@pytest.mark.parametrize("trains", [True, False])
def test_the_sliced_loss_has_the_derivatives_of_cross_entropy(trains):
    torch.manual_seed(0)
    states, weight = torch.randn(9, 16), torch.randn(9000, 16)
    targets = torch.tensor([0, 4095, 4096, 8191, 8192, 8999, 5, 5, 7000])

    def plain(states, weight=weight):
        return torch.nn.functional.cross_entropy(
            states @ weight.to(states.dtype).T, targets, reduction="none"
        )

    def ours(states, weight=weight):
        return sliced_loss.losses(states, weight, targets)

    assert_same_derivatives(ours, plain, states, *[weight] * trains)


def test_the_sliced_loss_refuses_a_target_beyond_the_vocabulary():
    with pytest.raises(IndexError, match="9000"):
        sliced_loss.losses(torch.ones(2, 16), torch.ones(9000, 16), torch.tensor([0, 9000]))


def test_in_bf16_the_sliced_loss_keeps_the_gradient_of_a_token_that_is_nearly_certain():
    torch.manual_seed(0)
    weight, targets = torch.randn(5000, 64), torch.arange(0, 5000, 500)
    states = (0.25 * weight[targets]).requires_grad_()
    expected = torch.nn.functional.cross_entropy(states @ weight.T, targets, reduction="none")
    with torch.autocast("cpu"):
        found = sliced_loss.losses(states, weight, targets)
    assert expected.min() < 0.003
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    ours, exact = (torch.autograd.grad(each.sum(), states)[0] for each in (found, expected))
    assert ((ours - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.02


def test_a_model_takes_the_sliced_loss_only_if_its_output_layer_is_a_plain_product(monkeypatch):
    monkeypatch.setattr(sliced_loss, "LEAST_LOGITS", 0)
    model = tiny_model()
    for is_sliced in (True, False):
        found = model.target_log_probs(batch := batch_for(model))
        assert ("_Losses" in found.grad_fn.next_functions[0][0].name()) == is_sliced
        torch.testing.assert_close(found, -batch.token_losses(model(batch)))
        model.network.lm_head.register_forward_hook(lambda *given: 2 * given[2])


@pytest.mark.skipif(not cpu_kernels.has_fast_bf16(), reason="the processor has no bf16")
@pytest.mark.parametrize("family", [*WIDE, "t5"])
def test_in_bf16_training_and_padded_decoding_stay_near_fp32(family, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_has_bf16_without_amx", lambda: True)
    if family == "t5":
        model = tiny_model("t5", config=T5 | NO_DROPOUT["t5"] | {"feed_forward_proj": "gated-gelu"})
        for name, weight in model.named_parameters():
            if "relative_attention_bias" in name:
                torch.nn.init.normal_(weight)  # so that it matters
    else:
        model = tiny_model(config=WIDE[family] | {"initializer_range": 0.08})
    shared = "what both of them begin with, at some length, so that each goes alone"
    batch = fw.Batch(model.text.encode([shared, shared, "d"], [" abc" * 5, " xyz", " mn"]))
    found = []
    for is_half in (False, True):
        with torch.autocast("cpu", enabled=is_half):
            model.target_log_probs(batch).mean().backward()
            with torch.no_grad():
                steps = model.begin([(3, 4, 5, 6), (3, 4), (9,)])
                for number in range(36):
                    rows = torch.tensor([2, 0]) if number == 3 else None
                    steps.advance(torch.full((3 if number < 3 else 2,), number), rows)
        found.append((steps.logits, torch.cat([*map(torch.ravel, gradients(model).values())])))
        model.zero_grad()
    for exact, half in zip(*found, strict=True):
        assert 0 < (exact - half).norm() < 0.04 * exact.norm()
