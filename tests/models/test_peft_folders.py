import json
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import fw
import fw.models
from fw.core.runs.stored_models import build_model
from tests.models import encoders
from tests.support.helpers import (
    LLAMA,
    batch_for,
    experiment,
    load_plain,
    model_config,
    plain_logits,
    train,
    trainer,
)

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
CASES = {
    "gpt2": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}, False),
    "t5": ("t5", {}, False),
    "patterns": (
        "llama",
        {
            "target_modules": "all-linear",
            "rank_pattern": {"1.self_attn.q_proj": 2, "up_proj": 6},
            "alpha_pattern": {"v_proj": 3},
        },
        False,
    ),
    "rslora": (
        "llama",
        ATTENTION | {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "layers_to_transform": [1]},
        False,
    ),
    "norms": ("llama", ATTENTION | {"modules_to_save": ["input_layernorm", "lm_head"]}, False),
    "tied head": ("tied", ATTENTION | {"modules_to_save": ["lm_head"]}, False),
    "lora on tables": ("tied", {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}, False),
    "tokens, whole": ("llama", ATTENTION | {"modules_to_save": ["embed_tokens", "lm_head"]}, True),
    "tokens, whole and tied": (
        "tied",
        ATTENTION | {"modules_to_save": ["embed_tokens", "lm_head"]},
        True,
    ),
    "tokens, rows": ("tied", ATTENTION | {"trainable_token_indices": [5, 257, 258]}, True),
    "tokens, untrained": ("tied", ATTENTION, True),
}


def save_adapter(family="llama", settings=ATTENTION, adds_tokens=False, folder="adapter", seed=0):
    """Returns the model that peft has."""
    torch.manual_seed(0)
    tied = {"name": "causal_lm", "config": LLAMA | {"tie_word_embeddings": True}}
    fw.build("model", tied if family == "tied" else model_config(family)).export(Path("base"))
    network, tokenizer = (
        load_plain(Path("base").resolve()),
        transformers.AutoTokenizer.from_pretrained("base"),
    )
    if adds_tokens:
        tokenizer.add_tokens(["<a>"], special_tokens=True)
        tokenizer.add_tokens([" sat"])
        network.resize_token_embeddings(len(tokenizer))
        tokenizer.save_pretrained(folder)
    task = "SEQ_2_SEQ_LM" if family == "t5" else "CAUSAL_LM"
    model = peft.get_peft_model(
        network, peft.LoraConfig(task_type=task, r=4, lora_alpha=12, **settings)
    )
    torch.manual_seed(seed)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def assert_same_logits(ours, theirs):
    batch = batch_for(ours)
    torch.testing.assert_close(ours(batch), plain_logits(theirs, batch), atol=2e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_it_loads_with_equal_logits_trains_on_and_exports_against_its_base(case):
    theirs = save_adapter(*CASES[case])
    assert_same_logits(fw.load_model("adapter"), theirs)
    name = "seq2seq_lm" if case == "t5" else "causal_lm"
    loading = {"id": "load", "name": "adapters", "load": {"old": "adapter"}}
    steps = trainer(max_steps=2, evaluators=[])
    staged = train(
        experiment([loading, steps], {"model": {"name": name, "pretrained": "base"}}), "staged"
    )
    assert_same_logits(staged.load_model("load"), theirs)
    run = train(experiment([steps], {"model": {"name": name, "pretrained": "adapter"}}))
    ours, folder = run.load_model(), fw.export(run, "out", format="peft")
    assert not ours(batch_for(ours)).allclose(plain_logits(theirs, batch_for(ours)), atol=1e-4)
    assert json.loads((folder / "adapter_config.json").read_text())[
        "base_model_name_or_path"
    ] == str(Path("base").resolve())
    auto = peft.AutoPeftModelForSeq2SeqLM if case == "t5" else peft.AutoPeftModelForCausalLM
    assert_same_logits(ours, auto.from_pretrained(folder))
    assert_same_logits(fw.load_model(folder), auto.from_pretrained(folder))
    assert_same_logits(staged.load_model(), load_plain(fw.export(staged, "merged")))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start", ["gaussian", "orthogonal", "mica", "nora"])
def test_a_start_that_leaves_the_base_alone_has_pefts_logits(start):
    theirs = save_adapter(settings=ATTENTION | {"init_lora_weights": start})
    assert_same_logits(fw.load_model("adapter"), theirs)


@pytest.mark.filterwarnings("ignore")
def test_a_table_that_peft_changes_for_one_module_alone_is_refused():
    save_adapter("t5", {"modules_to_save": ["embed_tokens"]})
    with pytest.raises(fw.UserError, match="apart from the modules that share its weight"):
        fw.load_model("adapter")


def test_new_tokens_without_rows_must_train_before_they_are_used():
    save_adapter()
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    tokenizer.add_tokens(["say"])
    tokenizer.save_pretrained("adapter")
    with pytest.raises(fw.UserError, match="never been trained in added_tokens"):
        fw.generate("adapter", ["a"])
    run = train(
        experiment(top={"model": {"name": "causal_lm", "pretrained": "adapter"}}, max_steps=1)
    )
    assert fw.evaluate(run)["val/loss"] > 0


def test_the_module_names_of_an_older_transformers_are_translated():
    text = {key: value for key, value in LLAMA.items() if key != "model_type"}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=text | {"vocab_size": 300, "head_dim": 8},
        vision_config=vision | {"num_attention_heads": 2, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained("base")
    fw.models.text_format("bytes").tokenizer.save_pretrained("base")
    lora = peft.LoraConfig(target_modules=r".*language_model.*q_proj", init_lora_weights=False)
    theirs = peft.get_peft_model(load_plain(Path("base").resolve()), lora).eval()
    theirs.save_pretrained("adapter")
    tensors = safetensors.torch.load_file(file := "adapter/adapter_model.safetensors").items()
    old = {k.replace("model.language_model.", "language_model.model."): v for k, v in tensors}
    safetensors.torch.save_file(old, file)
    assert_same_logits(fw.load_model("adapter"), theirs)


def test_two_adapters_mix_as_pefts_weighted_sum():
    save_adapter(folder="b", seed=1)
    theirs = save_adapter(folder="a")
    theirs.load_adapter("b", "b")
    theirs.add_weighted_adapter(["default", "b"], [0.7, 0.3], "mix", combination_type="cat")
    theirs.set_adapter("mix")
    stage = {"name": "adapters", "load": {"b": {"run": "b"}}, "use": {"default": 0.7, "b": 0.3}}
    run = train(experiment([stage], {"model": {"name": "causal_lm", "pretrained": "a"}}))
    assert_same_logits(run.load_model(), theirs.eval())


def test_a_classifiers_adapter_brings_its_head():
    run = train(encoders.experiment({"pretrained": encoders.pretrained(), "adapter": "lora"}))
    folder = fw.export(run, "out", format="peft")
    assert fw.predict(folder, encoders.TEXTS) == fw.predict(run, encoders.TEXTS)
    again = train(
        encoders.experiment({"pretrained": str(folder)}, max_steps=1, optimizer={"lr": 0}), "again"
    )
    assert again.results["train"]["val/loss"] == pytest.approx(run.results["train"]["val/loss"])


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
        ({"use_dora": True}, "DoRA"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": "OLoRA"}, "OLoRA"),
        ({"init_lora_weights": "astra"}, "astra"),
        ({"target_modules": ["q_proj"]}, "does not target"),
        ({"layers_to_transform": 0}, "does not target"),
        ({"exclude_modules": ["v_proj"]}, "does not target"),
        ({"bias": "all"}, 'bias="all"'),
    ],
)
def test_another_method_is_refused_by_name(changes, name):
    save_adapter()
    file = Path("adapter/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(fw.UserError, match=name):
        build_model(fw.Lazy("model", {"name": "causal_lm", "pretrained": "adapter"}))
