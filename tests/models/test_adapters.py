import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

import fw
from tests.support.helpers import (
    FAMILIES,
    GPT2,
    batch_for,
    load_plain,
    plain_logits,
    plain_loss,
    pretrained_config,
    randomize,
    tiny_model,
)

DEFAULT_TARGETS = {
    "gpt2": ["attn.c_attn", "attn.c_proj"],
    "llama": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "t5": ["q", "k", "v", "o"],
}


def adapted(family="gpt2", **adapters):
    model = tiny_model(family)
    for name, config in adapters.items():
        model.adapters.add(name, config)
    return randomize(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_lora_logits_and_gradients_equal_those_of_peft(family):
    tiny_model(family).export(Path("base"))
    model = adapted(family, a={"name": "lora", "rank": 3, "alpha": 7})
    model.adapters.use("a")
    config = peft.LoraConfig(
        r=3, lora_alpha=7, target_modules=DEFAULT_TARGETS[family], fan_in_fan_out=family == "gpt2"
    )
    theirs = peft.get_peft_model(load_plain("base"), config).base_model.model
    pairs = []
    for site, ours in model.adapters.modules("a").items():
        layer = theirs.get_submodule(site)
        pairs += [
            (ours.down.weight, layer.lora_A.default.weight),
            (ours.up.weight, layer.lora_B.default.weight),
        ]
    assert len(pairs) == sum(parameter.requires_grad for parameter in theirs.parameters())
    for our_weight, their_weight in pairs:
        their_weight.data.copy_(our_weight)

    batch = batch_for(model)
    torch.testing.assert_close(model(batch), plain_logits(theirs, batch))
    (batch.token_losses(model(batch)).mean() + plain_loss(theirs, batch.examples)).backward()
    for our_weight, their_weight in pairs:
        torch.testing.assert_close(our_weight.grad, their_weight.grad, rtol=1e-4, atol=1e-6)


def test_lora_starts_as_the_base_model_and_its_dropout_works():
    model = tiny_model(adapter={"name": "lora", "dropout": 0.5})
    batch = batch_for(model)
    assert torch.equal(model(batch), tiny_model()(batch))
    randomize(model)
    assert torch.equal(model(batch), model(batch))
    assert not torch.equal(model.train()(batch), model(batch))


@pytest.mark.parametrize("placement", ["houlsby", "pfeiffer", "parallel"])
def test_bottlenecks_follow_their_formulas(placement):
    model, plain = (
        adapted(a={"name": placement, "reduction": 4}),
        tiny_model().network.transformer.h[0],
    )
    model.adapters.use("a")
    parts = model.adapters.modules("a")

    def change(site, h):
        part = parts[f"transformer.h.0.{site}"]
        return part.up(torch.nn.functional.silu(part.down(h)))

    x = torch.randn(1, 5, 32)
    attended = plain.attn(plain.ln_1(x))[0]
    middle = x + attended + (change("attn", attended) if placement == "houlsby" else 0)
    fed = plain.mlp(plain.ln_2(middle))
    expected = middle + fed + change("mlp", plain.ln_2(middle) if placement == "parallel" else fed)
    torch.testing.assert_close(model.network.transformer.h[0](x), expected)


@pytest.mark.parametrize(
    ("placement", "per_layer"), [("houlsby", 2), ("pfeiffer", 1), ("parallel", 1)]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_bottlenecks_reach_every_layer_of_every_family(family, placement, per_layer):
    model = adapted(family, a=placement)
    model.adapters.use("a")
    batch = batch_for(model)
    model(batch).square().sum().backward()
    assert len(model.adapters.modules("a")) == per_layer * (4 if family == "t5" else 2)
    assert all(parameter.grad.any() for parameter in model.adapters.parameters())


def test_a_houlsby_layer_has_the_published_size():
    config = GPT2 | {"n_embd": 768, "n_layer": 1}
    model = fw.build("model", {"name": "causal_lm", "config": config, "adapter": "houlsby"})
    assert sum(parameter.numel() for parameter in model.adapters.parameters()) == 149_088


@pytest.mark.parametrize("kind", ["lora", "houlsby"])
def test_routing_and_mixing(kind):
    model = adapted(a=kind, b=kind)
    model.adapters.copy("twin", model.adapters, "a")
    batch = batch_for(model)

    def logits(route):
        with model.adapters.using(route):
            return model(batch)

    torch.testing.assert_close(
        logits([{"a": 1.0, "b": 0.0}, {"a": 0.0, "b": 1.0}]), logits(["a", "b"])
    )
    torch.testing.assert_close(logits({"a": 0.3, "twin": 0.7}), logits("a"))
    assert not torch.allclose(logits(["a", "b"]), logits("a"))
    assert torch.equal(model(batch), tiny_model()(batch)), "using() restores the route"

    logits(["a", "b"]).sum().backward()
    used = {
        (site.split(".")[2], name)
        for name in model.adapters.names
        for site, part in model.adapters.modules(name).items()
        if part.up.weight.grad is not None
    }
    assert used == {("0", "a"), ("1", "b")}

    expected = logits(["a", "b"])
    model.adapters.use(["a", "b"])
    model.adapters.remove("a", layers=[1])
    model.adapters.remove("b", layers=[0])
    model.adapters.remove("twin")
    assert torch.equal(model(batch), expected)
    assert len(model.adapters.parameters()) == len(model.default_trainable())


def test_mixing_weights_get_their_gradient():
    model = adapted(a="houlsby", b="houlsby").double()
    batch = batch_for(model)

    def loss(z):
        with model.adapters.using([dict(zip("ab", row.softmax(0), strict=True)) for row in z]):
            return batch.token_losses(model(batch)).mean()

    assert torch.autograd.gradcheck(loss, torch.randn(2, 2, dtype=torch.double, requires_grad=True))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda a: a.add("x", fw.Lazy("adapter", {"name": "lora", "targets": ["q_proj"]})),
            'adapter.targets: the pattern "q_proj" matches no linear.*c_attn',
        ),
        (lambda a: a.add("a", fw.Lazy("adapter", "lora")), "already has"),
        (lambda a: a.add("train", fw.Lazy("adapter", "lora")), "does not allow"),
        (lambda a: a.use("b"), 'no adapter "b". Choose from: a'),
        (lambda a: a.use(["a"]), "has 2 layers"),
        (lambda a: a.copy("x", adapted("llama", a="lora").adapters, "a"), "another shape"),
    ],
)
def test_mistakes_with_adapters(action, message):
    with pytest.raises(fw.UserError, match=message):
        action(adapted(a="lora").adapters)


def with_tokens(family, spare_rows=0, **more):
    tiny = tiny_model(family)
    tiny.network.resize_token_embeddings(257 + spare_rows, mean_resizing=False)
    tiny.export(Path("base"))
    name = "seq2seq_lm" if family == "t5" else "causal_lm"
    model = fw.build("model", {"name": name, "pretrained": "base", **more})
    model.add_tokens(["<a>", "<b>"])
    model.add_tokens(["<c>"], special=False)
    return randomize(model), fw.Batch(model.text.encode(["x<a> y", "<c>"], ["<b>z<c>", "w"]))


@pytest.mark.parametrize("spare_rows", [0, 2, 7])
@pytest.mark.parametrize("family", FAMILIES)
def test_both_exports_reproduce_the_logits_with_added_tokens(family, spare_rows):
    model, batch = with_tokens(family, spare_rows, adapter="lora")
    model.adapters.use({"default": 0.5})
    expected = model(batch)
    for format in ("transformers", "peft"):
        Path(format).mkdir()
        model.export(Path(format), format)
        tokenizer = transformers.AutoTokenizer.from_pretrained(format)
        assert tokenizer("<b>z<c>")["input_ids"] == list(batch.examples[0].target[:-1])
    auto = peft.AutoPeftModelForSeq2SeqLM if family == "t5" else peft.AutoPeftModelForCausalLM
    for network in (load_plain("transformers"), auto.from_pretrained("peft")):
        torch.testing.assert_close(plain_logits(network, batch), expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(model(batch), expected), "exporting leaves the model as it was"


@pytest.mark.parametrize("family", FAMILIES)
def test_added_rows_get_the_gradient_of_a_resized_embedding(family):
    model, batch = with_tokens(family)
    model.export(Path("plain"))
    plain = load_plain("plain")
    (batch.token_losses(model(batch)).mean() + plain_loss(plain, batch.examples)).backward()
    ours = torch.cat(
        [
            model.network.get_input_embeddings().weight.grad,
            *(g.input.grad for g in model.added_tokens),
        ]
    )
    torch.testing.assert_close(ours, plain.get_input_embeddings().weight.grad, rtol=1e-4, atol=1e-5)


def test_a_token_cannot_be_added_twice():
    with pytest.raises(fw.UserError, match="is a token already"):
        tiny_model().add_tokens(["<|endoftext|>"])


def test_peft_format_refuses_what_it_would_lose():
    model = fw.build("model", pretrained_config("base", adapter="lora"))
    model.network.transformer.ln_f.bias.data += 1
    with pytest.raises(fw.UserError, match=r"ln_f\.bias, are not those of"):
        model.export(Path(), "peft")
    shallow = fw.build("model", pretrained_config("base", adapter="lora", config={"n_layer": 1}))
    with pytest.raises(fw.UserError, match="changed setting n_layer"):
        shallow.export(Path(), "peft")
    with pytest.raises(fw.UserError, match="holds one LoRA adapter"):
        tiny_model(adapter="houlsby").export(Path(), "peft")


@pytest.mark.slow
def test_a_process_without_fw_loads_the_merged_export():
    model, batch = with_tokens("gpt2", adapter="lora")
    model.export(Path("out"))
    code = (
        "import sys, transformers as t;"
        "ids = t.AutoTokenizer.from_pretrained('out')('x<a> y', return_tensors='pt');"
        "print(t.AutoModelForCausalLM.from_pretrained('out')(**ids).logits[0, -1, -1].item());"
        "assert 'fw' not in sys.modules"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert float(printed) == pytest.approx(model(batch)[0, -1].item(), abs=1e-4)
