"""Shared prefixes run once, with the results of plain transformers."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fw
import fw.testing
from fw.core.text.prefixes import TokenCounts, counting_tokens
from fw.train.parallel.blocks import wrap_blocks
from tests.models import encoders
from tests.support.helpers import (
    experiment,
    gradients,
    model_config,
    plain_logits,
    plain_loss,
    randomize,
    tiny_model,
    train,
)

SHORT, LONG = "one prompt =", "a prompt that is long enough to be attended alone ="
likelihood = fw.build("objective", "likelihood")


def answers(model, prompt):
    targets = [" yes", " yes sir", " no", " yes", " é"]
    return fw.Batch(model.text.encode([prompt] * 4 + ["b"], targets))


def rows_read(model, work):
    """How many tokens the embedding is given in each pass."""
    sizes = []
    embedding = model.network.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel())):
        work()
    return sizes


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("prompt", [SHORT, LONG])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_loss_and_gradients_are_those_of_separate_examples(family, prompt, recompute):
    model = randomize(tiny_model(family, dropout=True, adapter="lora")).requires_grad_().train()
    batch = answers(model, prompt)
    with fw.testing.without_dropout():
        (expected := plain_loss(model.network, batch.examples)).backward()
        theirs = gradients(model)
        model.zero_grad()
        wrap_blocks(model, recompute, False)
        with counting_tokens(counts := TokenCounts()):
            (loss := likelihood(model, batch)["loss"]).backward()
    assert counts.run < 0.7 * counts.given
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model), theirs, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("prompt", [SHORT, LONG])
def test_second_derivatives_are_those_of_separate_examples(prompt):
    model = tiny_model("llama").double().train()
    batch, weights = answers(model, prompt), list(model.parameters())

    def curvature(loss):
        slopes = torch.autograd.grad(loss, weights, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in slopes), weights)

    with sdpa_kernel(SDPBackend.MATH):
        ours = curvature(likelihood(model, batch)["loss"])
        theirs = curvature(batch.token_losses(plain_logits(model.network, batch)).mean())
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_each_distinct_prefix_is_read_once():
    model = tiny_model()
    batch = answers(model, SHORT)
    distinct = {e.tokens[:end] for e in batch.examples for end in range(1, len(e))}
    assert rows_read(model, lambda: model(batch)) == [len(distinct)]


def test_copies_of_an_example_get_dropout_masks_of_their_own():
    model = tiny_model(dropout=True).train()
    first, second = model(fw.Batch(model.text.encode([SHORT] * 2, [" yes"] * 2))).chunk(2)
    assert not first.isclose(second).all(-1).any()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("decoder", ["greedy", "beam", {"name": "sample", "num_samples": 3}])
def test_decoding_reads_a_shared_prompt_once(family, decoder):
    model = randomize(tiny_model(family, adapter="lora"))
    prompts = model.text.encode_prompts([SHORT, f"{SHORT} a", "b", SHORT])
    decode = fw.Lazy("decoder", decoder).replace(max_new_tokens=5).build()
    with torch.no_grad():
        alone = [decode(model, [prompt], [n])[0] for n, prompt in enumerate(prompts)]
        assert decode(model, prompts, range(4)) == alone
        assert rows_read(model, lambda: model.begin(prompts)) == [len(SHORT) + 3]
        states = torch.cat([model.begin_states([prompt]).logits for prompt in prompts])
        torch.testing.assert_close(model.begin_states(prompts).logits, states)


def test_a_causal_classifier_shares_prefixes_and_an_encoder_does_not():
    texts = ["the cat sat on a mat", "the cat sat", "the cat sat on it", "b"]
    for family, shares in (("llama", True), ("bert", False)):
        model = encoders.built(
            "classifier", encoders.pretrained(family, folder=family), regression=True
        )
        examples = encoders.labelled(model, [None] * 4, texts)
        with counting_tokens(counts := TokenCounts()):
            outputs = model(fw.Batch(examples))
        assert (counts.run < counts.given) == shares
        alone = [model.network(torch.tensor([each.prompt])).logits for each in examples]
        torch.testing.assert_close(outputs, torch.cat(alone), rtol=1e-4, atol=1e-5)


def test_the_run_says_what_was_saved(messages):
    train(experiment(max_steps=1, top={"model": model_config(fast_path=False)}), "padded")
    assert "shared prefixes" not in messages.text
    train(experiment(max_steps=1))
    assert "shared prefixes saved" in messages.text
