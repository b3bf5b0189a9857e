from pathlib import Path

import pytest
import torch

import fw
from tests.support.helpers import (
    FAMILIES,
    GPT2,
    LLAMA,
    batch_for,
    gradients,
    load_plain,
    plain_loss,
    pretrained_config,
    tiny_model,
)


def assert_matches_transformers(model):
    model.export(Path("plain"))
    plain, batch = load_plain("plain", attn_implementation="eager"), batch_for(model)
    ours, theirs = (
        fw.build("objective", "likelihood")(model, batch)["loss"],
        plain_loss(plain, batch.examples),
    )
    (ours + theirs).backward()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(gradients(model.network), gradients(plain), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_equal_plain_transformers(family, fast):
    model = tiny_model(family, fast_path=fast)
    assert model.packed == (fast and family != "t5")
    assert_matches_transformers(model)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            LLAMA
            | {"model_type": "llama4_text", "attention_chunk_size": 6, "head_dim": 8}
            | {"attn_temperature_tuning": False, "moe_layers": [], "intermediate_size_mlp": 48},
            "longer than the attention window",
        ),
        ({"model_type": "bloom", "n_layer": 2, "hidden_size": 32, "n_head": 2}, "padded batches"),
        (
            LLAMA | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
            "padded batches",
        ),
    ],
)
def test_a_model_that_cannot_be_packed_is_padded_and_says_so(config, message, messages):
    assert_matches_transformers(fw.build("model", {"name": "causal_lm", "config": config}))
    assert message in messages.text


def test_the_fast_path_does_no_work_on_padding_or_unscored_logits():
    model = tiny_model()
    batch, seen = batch_for(model), []
    for layer in (model.network.transformer.h[0].mlp, model.network.lm_head):
        layer.register_forward_hook(lambda _, __, output: seen.append(output.shape[:-1].numel()))
    model(batch)
    assert seen == [sum(len(each) - 1 for each in batch.examples), len(batch.targets)]


def test_attention_dropout_is_on_in_the_fast_path():
    config = GPT2 | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0.5}
    model = fw.build("model", {"name": "causal_lm", "config": config}).train()
    assert not torch.equal(model(batch_for(model)), model(batch_for(model)))


def test_a_bf16_folder_loads_in_fp32():
    tiny_model().bfloat16().export(Path("half"))
    model = fw.build("model", {"name": "causal_lm", "pretrained": "half"})
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give pretrained"),
        ({"pretrained": "./gone"}, 'model.pretrained: "./gone" does not exist'),
        ({"pretrained": "."}, "model.pretrained: cannot load the model"),
        ({"pretrained": "not a/valid/name"}, "model.pretrained: cannot load .* Check the spelling"),
        ({"config": {"model_type": "gtp2"}}, 'Did you mean "gpt2"'),
        ({"config": GPT2 | {"n_layers": 1}}, 'model.config: gpt2 has no setting "n_layers"'),
        ({"config": GPT2 | {"n_layer": "two"}}, "model.config: .*n_layer"),
        ({"config": GPT2 | {"vocab_size": 10}}, "model.tokenizer: it has 257 tokens"),
        ({"config": GPT2 | {"activation_function": "gelu2"}}, "model.config: .*gelu2"),
        ({"config": {"model_type": ["gpt2"]}}, "unknown model type"),
        ({"config": {"model_type": "t5"}}, "Use name: 'seq2seq_lm'"),
        ({"config": {"model_type": "bert"}}, "does not predict the next token"),
    ],
)
def test_a_wrong_model_is_explained(arguments, message):
    with pytest.raises(fw.UserError, match=message):
        fw.build("model", {"name": "causal_lm", **arguments})


def test_a_folder_without_a_tokenizer_is_refused():
    config = pretrained_config("base")
    for file in Path("base").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(fw.UserError, match="tokenizer"):
        fw.build("model", config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pretrained"),
    [
        ("causal_lm", "distilbert/distilgpt2"),
        ("causal_lm", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("seq2seq_lm", "google-t5/t5-small"),
    ],
)
def test_published_models_give_the_loss_of_plain_transformers(name, pretrained):
    model = fw.build("model", {"name": name, "pretrained": pretrained})
    batch = batch_for(model)
    assert model.packed == (name == "causal_lm")
    with torch.no_grad():
        expected = plain_loss(load_plain(pretrained, dtype=torch.float32), batch.examples)
        torch.testing.assert_close(
            batch.token_losses(model(batch)).mean(), expected, rtol=1e-4, atol=0
        )


@pytest.mark.parametrize(
    "settings", [{}, {"model_type": "gemma2", "final_logit_softcapping": 0.1, "head_dim": 8}]
)
@torch.no_grad()
def test_logits_from_states_are_those_of_the_forward_pass_even_if_capped(settings):
    model = tiny_model("llama", config=FAMILIES["llama"] | settings).eval()
    batch = batch_for(model)
    torch.testing.assert_close(model.predict(model.states(batch)[2:]), model(batch)[2:])
