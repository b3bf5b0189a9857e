"""The ways in which families differ: marks, spaces, auxiliary losses, adapter sites and exports."""

import sys
import weakref
from pathlib import Path

import pytest
import torch
import transformers

import fw
from fw.core import TextFormat
from fw.core.runs.stored_models import load_weights
from fw.models.export import check as export_check
from fw.models.export import formats as export_formats
from tests.models.architectures import END, START, save
from tests.support import toys  # noqa: F401 (registers its components)
from tests.support.helpers import (
    experiment,
    load_plain,
    randomize,
    train,
    trainer,
)
from tests.support.matrix import exhaustive

LETTERS = [chr(code) for code in range(33, 127)]


def sentencepiece():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *LETTERS]
    pieces += [f"▁{letter}" for letter in LETTERS]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    merges = [("▁", letter) for letter in LETTERS]
    return transformers.LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)


@pytest.mark.parametrize("prompt", ["Answer:\n", "Answer:", "Answer: ", "half a wo", ""])
@pytest.mark.parametrize("target", ["Green.", " green", "    return x", "\n{é}"])
def test_prompt_and_target_read_as_the_data_does(prompt, target):
    text = TextFormat(tokenizer := sentencepiece())
    [example] = text.encode([prompt], [target])
    whole = tokenizer(prompt + target)["input_ids"]
    assert tokenizer.decode(example.tokens[:-1]) == tokenizer.decode(whole)
    if prompt:
        assert text.decode(example.target[:-1], prompt) == target
    if not prompt.endswith(" "):
        assert list(example.tokens[:-1]) == whole


@pytest.mark.parametrize(("prompt", "target"), [("<s>a", "b</s>"), ("", "<s>b</s>"), ("a", "b")])
def test_a_typed_special_token_is_not_added_again(prompt, target):
    [example] = TextFormat(sentencepiece()).encode([prompt], [target])
    assert (example.tokens.count(1), example.tokens.count(2)) == (1, 1)


def multilingual(kind, folder):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *LETTERS]
    tokenizer = kind(vocab=[(piece, -1.0) for piece in pieces])
    config = save("mbart", folder, eos_token_id=2, pad_token_id=1, decoder_start_token_id=2)
    tokenizer.save_pretrained(folder)
    return config | {"tokenizer_config": {"src_lang": "en_XX", "tgt_lang": "de_DE"}}


@pytest.mark.parametrize("kind", ["MBartTokenizer", "MBart50Tokenizer"])
def test_a_target_has_its_language_marks_in_training_decoding_and_export(kind):
    config = multilingual(getattr(transformers, kind), "base")
    model = fw.build("model", config)
    tokenizer = transformers.AutoTokenizer.from_pretrained("base", **config["tokenizer_config"])
    inputs = tokenizer(["a cat"], text_target=["eine Katze"], return_tensors="pt")
    [example] = model.text.encode(["a cat"], ["eine Katze"])
    assert [list(example.target)] == inputs["labels"].tolist()
    loss = -model.target_log_probs(fw.Batch([example])).mean()
    torch.testing.assert_close(loss, load_plain("base")(**inputs).loss)

    stage = {"max_steps": 40, "batch_size": 1, "optimizer": {"lr": 0.01}, "evaluators": []}
    Path("train.csv").write_text("question,answer\ncat,Katze\n")
    run = train(experiment([stage], {"model": config}))
    assert fw.generate(run, ["cat ="])[0]["output"] == "Katze"
    exported = transformers.AutoTokenizer.from_pretrained(fw.export(run, "out"))
    [ids] = load_plain("out").generate(**exported("cat =", return_tensors="pt"), max_new_tokens=9)
    assert exported.decode(ids, skip_special_tokens=True) == "Katze"
    assert exported.convert_tokens_to_ids("de_DE") in ids[:2]


@pytest.mark.parametrize(
    ("settings", "message"), [({"tgt_lang": "german"}, "language"), ({"tgt": "x"}, "no setting")]
)
def test_a_wrong_setting_of_the_tokenizer_is_refused(settings, message):
    config = multilingual(transformers.MBart50Tokenizer, "base")
    with pytest.raises(fw.UserError, match=message):
        fw.build("model", config | {"tokenizer_config": settings})


def test_the_targets_language_must_be_given_unless_the_model_names_it():
    config = multilingual(transformers.MBart50Tokenizer, "base") | {"tokenizer_config": None}
    with pytest.raises(fw.UserError, match=r"language of the targets.*tgt_lang"):
        fw.build("model", config)
    german = transformers.AutoTokenizer.from_pretrained("base").convert_tokens_to_ids("de_DE")
    settings = transformers.GenerationConfig.from_pretrained("base", forced_bos_token_id=german)
    settings.save_pretrained("base")
    [example] = fw.build("model", config).text.encode(["cat"], ["Katze"])
    assert example.target[0] == german


@pytest.mark.parametrize("setting", ["decoder_start_token_id", "forced_bos_token_id"])
def test_a_trained_encoder_decoder_begins_its_output_as_in_training(setting):
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0}
    sizes |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "forced_eos_token_id": None}
    fresh = {"name": "seq2seq_lm", "config": {"model_type": "bart", **sizes}}
    fw.build("model", fresh).export(Path("base"))
    transformers.GenerationConfig.from_pretrained("base", **{setting: 33}).save_pretrained("base")
    config = {"name": "seq2seq_lm", "pretrained": "base"}
    assert fw.build("model", config).generation_settings()[setting] == 33

    Path("train.csv").write_text("question,answer\ncat,AB\n")
    stage = {"max_steps": 30, "batch_size": 1, "optimizer": {"lr": 0.01}, "evaluators": []}
    run = train(experiment([stage], {"model": config}))
    assert run.load_model().generation_settings()[setting] != 33
    assert fw.generate(run, ["cat ="])[0]["output"] == " AB"
    exported = transformers.AutoTokenizer.from_pretrained(fw.export(run, "out"))
    [ids] = load_plain("out").generate(**exported("cat =", return_tensors="pt"), max_new_tokens=9)
    assert exported.decode(ids, skip_special_tokens=True) == " AB"
    lora = experiment([stage | {"max_steps": 1}], {"model": config | {"adapter": "lora"}})
    with pytest.raises(fw.UserError, match="would not begin its outputs"):
        fw.export(train(lora, "lora"), "adapter", format="peft")


def test_the_auxiliary_loss_is_logged():
    run = train(experiment(top={"model": save("mixtral", "base")}, max_steps=2))
    assert 0 < run.metrics[0]["train/aux_loss"] < 0.01


def test_a_model_that_reads_ahead_is_refused():
    config = save("gemma3_text", "base", use_bidirectional_attention=True)
    with pytest.raises(fw.UserError, match="depends on the tokens after it"):
        fw.build("model", config)


@pytest.mark.parametrize(
    ("family", "target", "reason"),
    [
        ("mamba", "dt_proj", "never called"),
        ("mamba", "out_proj", "read without a call"),
        ("gemma3", "fc1", "never called on text"),
    ],
)
def test_naming_a_layer_that_cannot_be_adapted_is_an_error(family, target, reason):
    with pytest.raises(fw.UserError, match=reason):
        fw.build("model", save(family, "base") | {"adapter": {"name": "lora", "targets": [target]}})


def test_a_parallel_adapter_reads_the_input_of_a_bare_mlp():
    model = randomize(fw.build("model", save("opt", "base") | {"adapter": "parallel"}))
    block, seen = model.network.model.decoder.layers[0], []
    for module in (block.fc1, block.fc2.adapters["default"]):
        module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(fw.Batch(model.text.encode(["a"], ["b"])))
    assert len(seen) == 2 and seen[0] is seen[1]


@pytest.mark.parametrize("trainable", [None, ["*"]])
def test_sinusoidal_positions_stay_fixed(trainable):
    run = train(experiment(top={"model": save("marian", "base")}, max_steps=1, trainable=trainable))
    ours, base = (each.model.decoder for each in (run.load_model().network, load_plain("base")))
    assert ours.embed_positions.weight.equal(base.embed_positions.weight)
    assert not ours.layers[0].fc1.weight.equal(base.layers[0].fc1.weight)


def test_an_export_stops_at_the_token_that_was_trained():
    config = save("llama", "base") | {"adapter": "lora", "tokenizer_config": {"eos_token": "<s>"}}
    run = train(experiment(top={"model": config}, max_steps=1))
    assert load_plain(fw.export(run, "out")).generation_config.eos_token_id == [START, END]
    with pytest.raises(fw.UserError, match="would not stop at <s>"):
        fw.export(run, "adapter", format="peft")


@pytest.mark.parametrize("has_peft", [True, False])
@pytest.mark.parametrize("format", ["transformers", "peft", "fw"])
def test_an_export_that_differs_is_an_error_and_no_file(format, has_peft, monkeypatch):
    if not has_peft:
        monkeypatch.setitem(sys.modules, "peft", None)
    stages = [{"id": "new", "name": "add_tokens", "tokens": list("αβγδεζηθ")}]
    stages.append(trainer(max_steps=2, optimizer={"lr": 0.1}))
    run = train(experiment(stages, {"model": save("phi", "base") | {"adapter": "lora"}}))
    assert fw.export(run, "good", format=format).is_dir()
    if format == "fw":
        monkeypatch.setattr("fw.core.runs.stored_models.load_weights", lambda *_: loads.pop()(*_))
        loads = [lambda *_: None, load_weights]
    elif format == "peft":
        write = export_formats.storage.write_json
        monkeypatch.setattr(
            export_formats.storage, "write_json", lambda p, c: write(p, c | {"lora_alpha": 1})
        )
    else:
        monkeypatch.setattr(export_formats.LowRank, "weight_change", lambda _: 0)
    with pytest.raises(fw.UserError, match="would not load as trained"):
        fw.export(run, "bad", format=format)
    assert not list(Path().glob("*bad*"))


def test_the_trained_model_is_freed_before_its_export_is_loaded(monkeypatch):
    run, alive = train(experiment(max_steps=1)), []
    probe, check = export_check.Probe.of, export_check.check
    monkeypatch.setattr(
        export_check.Probe, "of", lambda m: (alive.append(weakref.ref(m.network)), probe(m))[1]
    )
    monkeypatch.setattr(
        export_check, "check", lambda *call: (alive.append(alive[0]()), check(*call))
    )
    fw.export(run, "out")
    assert alive[1] is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google/flan-t5-small", exhaustive("facebook/bart-large-cnn")])
@torch.no_grad()
def test_a_real_model_gives_the_loss_and_the_text_of_transformers(name):
    prompts = [
        "Summarize: The river rose overnight, and the town closed its only bridge.",
        "Is snow cold?",
    ]
    targets = ["The bridge is closed.", "Yes, it is."]
    model = fw.build("model", {"name": "seq2seq_lm", "pretrained": name})
    network, tokenizer = load_plain(name), transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(prompts, text_target=targets, padding=True, return_tensors="pt")
    inputs["labels"][inputs["labels"] == tokenizer.pad_token_id] = -100
    loss = -model.target_log_probs(fw.Batch(model.text.encode(prompts, targets))).mean()
    torch.testing.assert_close(loss, network(**inputs).loss, rtol=0, atol=1e-4)
    del inputs["labels"]
    plain = {
        "num_beams": 1,
        "min_length": 0,
        "no_repeat_ngram_size": 0,
        "forced_eos_token_id": None,
    }
    expected = network.generate(**inputs, **plain, max_new_tokens=12)
    decoder = fw.build("decoder", {"name": "greedy", "max_new_tokens": 12})
    ours = [ids for [ids] in decoder(model, model.text.encode_prompts(prompts), [0, 0])]
    texts = [model.text.decode([each for each in ids if each != model.text.end]) for ids in ours]
    assert texts == tokenizer.batch_decode(expected, skip_special_tokens=True)


def test_an_evaluation_leaves_an_expert_its_capacity_for_training():
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_experts": 4}
    sizes |= {
        f"{side}_{key}": 1 for side in ("encoder", "decoder") for key in ("layers", "sparse_step")
    }
    model = fw.build("model", {"name": "seq2seq_lm", "config": {"model_type": "nllb-moe", **sizes}})
    routers = [each for each in model.train().modules() if hasattr(each, "expert_capacity")]
    assert {each.expert_capacity for each in routers} == {model.network.config.expert_capacity}


def test_a_family_that_fails_the_trial_is_refused():
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
    with pytest.raises(fw.UserError, match="fsmt failed a trial"):
        fw.build("model", {"name": "seq2seq_lm", "config": {"model_type": "fsmt", **sizes}})


def test_a_special_token_without_a_row_is_refused_only_in_a_text():
    config = save("bart", "base", vocab_size=258, bos_token_id=0) | {"adapter": "lora"}
    model = fw.build("model", config)
    with pytest.raises(fw.UserError, match="no row for its tokenizer's <s>"):
        model(fw.Batch(model.text.encode(["a<s>"], ["b"])))
    model.add_tokens(["<new>"])
    assert model(fw.Batch(model.text.encode(["a<new>"], ["<new>"]))).shape == (2, 260)
    for format in ("transformers", "peft"):
        Path(format).mkdir()
        randomize(model).export(Path(format), format)
    assert load_plain("transformers").config.vocab_size == 260
