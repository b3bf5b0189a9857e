"""An export is the model that was trained, and is prompted as that was."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import fw
from fw.core.runs.weights import weights
from tests.support import toys  # noqa: F401 (registers its components)
from tests.support.helpers import (
    ROOT,
    batch_for,
    experiment,
    load_plain,
    model_config,
    plain_logits,
    pretrained_config,
    train,
    trainer,
)
from tests.support.matrix import SMOKE

FORMATS = ["transformers", "peft", "fw"]
SHORT = {"name": "greedy", "max_new_tokens": 4}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ASKED = [{"role": "user", "content": "hi"}]
CHATS = [{"messages": [*ASKED, {"role": "assistant", "content": "yes"}]}]
PAIRS = [{"prompt": ASKED, "chosen": "yes", "rejected": "no"}]
SHIPPED = [*SMOKE.values(), *sorted(ROOT.glob("experiments/compositions/*.jsonnet"))]


@pytest.fixture
def chat_model():
    Path("chatml.jinja").write_text(CHATML)
    fw.build("model", model_config("llama", chat_template="chatml.jinja")).export(Path("base"))
    return {"name": "causal_lm", "pretrained": "base", "adapter": "lora"}


def trained(model, rows, name="run", **settings):
    return train(
        {"model": model, "data": {"train": rows}, "train": {"max_steps": 1} | settings}, name
    )


def uses_chat(source):
    outputs = [fw.generate(source, ["hi"], SHORT, chat=each) for each in (None, True, False)]
    assert outputs[1] != outputs[2]
    return outputs[0] == outputs[1]


def without_record(run):
    """As a checkpoint whose stage was no trainer."""
    for file in run.path.glob("stages/*/checkpoints/*/model.json"):
        description = json.loads(file.read_text())
        del description["prompting"]
        file.write_text(json.dumps(description))
    return run.stage().checkpoints.all()[-1]


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_of_a_chat_model_is_prompted_through_its_template(chat_model, format):
    run = trained(chat_model, CHATS)
    export = fw.export(run, "out", format=format)
    assert fw.load_model(export).prompting == run.load_model().prompting
    assert uses_chat(export)


@pytest.mark.parametrize("as_messages", [True, False])
def test_dpo_is_chat_if_its_rows_hold_messages(chat_model, as_messages):
    rows = PAIRS if as_messages else [PAIRS[0] | {"prompt": "hi"}]
    run = trained(chat_model, rows, objective="dpo")
    assert uses_chat(run) == as_messages
    assert without_record(run).load_model().prompting.chat == as_messages


def test_a_stage_that_only_scores_leaves_the_record(chat_model):
    run = trained(chat_model, CHATS)
    stages = [{"id": "score", "name": "evaluate", "evaluators": ["loss"]}]
    scored = train(experiment(stages, {"model": {"name": "saved", "run": str(run.path)}}), "later")
    assert scored.load_model().prompting.chat


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_keeps_its_prefix_and_its_templates(format):
    model = pretrained_config("base", adapter="lora", prompt_prefix="Task: ")
    run = train(experiment(top={"model": model}, max_steps=1))
    export = fw.export(run, "out", format=format)
    assert fw.evaluate(export, "val.csv") == pytest.approx(fw.evaluate(run, "val.csv"))
    assert fw.load_model(export).text.prompt_prefix == "Task: "
    Path("other.csv").write_text("prompt,target\nsay 1 =,1\n")
    assert fw.evaluate(export, "other.csv")


def test_an_exports_prefix_can_be_replaced_and_does_not_come_with_its_tokenizer():
    fw.build("model", model_config(prompt_prefix="Task: ")).export(Path("base"))
    for model in (
        {"name": "causal_lm", "pretrained": "base", "prompt_prefix": ""},
        model_config(tokenizer="base"),
    ):
        assert fw.build("model", model).text.prompt_prefix == ""


def test_an_export_keeps_the_prompt_form_of_a_plugins_data_set():
    folder, form = ROOT / "experiments/sql", {"keys": True, "links": False}
    files = {"path": str(folder / "questions.json"), "tables": str(folder / "tables.json")}
    run = trained(model_config("t5"), {"name": "spider", **files, **form})
    assert fw.load_model(fw.export(run, "out")).prompting.data.items() >= form.items()


def test_peft_is_refused_only_if_it_would_run_past_a_learned_stop(chat_model):
    transformers.GenerationConfig(eos_token_id=256).save_pretrained("base")
    run = trained(chat_model, CHATS)
    with pytest.raises(fw.UserError, match=r"not stop at <\|im_end\|>.*--format transformers"):
        fw.export(run, "out", format="peft")
    assert not Path("out").exists()
    turn_end = run.load_model().text.get_vocab()["<|im_end|>"]
    assert turn_end in load_plain(fw.export(run, "out")).generation_config.eos_token_id
    fw.export(trained(chat_model, [{"prompt": "a", "target": "b"}], "plain"), "p", format="peft")


def test_an_exports_tokenizer_appends_no_end_that_training_left_out():
    model = pretrained_config("base", "llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|endoftext|> $A <|endoftext|>", special_tokens=[("<|endoftext|>", 256)]
    )
    tokenizer.save_pretrained("base")
    run = train(experiment(top={"model": model}, max_steps=1))
    exported = transformers.AutoTokenizer.from_pretrained(fw.export(run, "out"))
    assert exported("a cat").input_ids == tokenizer("a cat").input_ids[:-1]
    assert exported("a cat").input_ids == list(run.load_model().text.encode_prompts(["a cat"])[0])


def test_lora_is_merged_beside_an_idle_bottleneck():
    attach = {"id": "attach", "name": "adapters", "add": {"a": "lora", "b": "houlsby"}, "use": "a"}
    run = train(experiment([attach, trainer(max_steps=2, optimizer={"lr": 0.01})]))
    batch = batch_for(model := run.load_model())
    torch.testing.assert_close(plain_logits(load_plain(fw.export(run, "out")), batch), model(batch))


def test_a_users_partial_folders_are_left_alone():
    run = train(experiment(max_steps=1))
    for folder in ("full/.partial", ".new.partial"):
        Path(folder).mkdir(parents=True)
        Path(folder, "mine").touch()
    with pytest.raises(fw.UserError, match="not empty"):
        fw.export(run, "full")
    fw.export(run, "new")
    assert Path("full/.partial/mine").exists() and Path(".new.partial/mine").exists()


def test_a_failed_run_exports_only_a_chosen_checkpoint():
    @fw.register("stage", "test_failing")
    class Failing(fw.Stage):
        def run(self, context):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(experiment([trainer(max_steps=1), {"id": "fail", "name": "test_failing"}]))
    with pytest.raises(fw.UserError, match=r"--checkpoint.*has failed"):
        fw.export("runs/run", "out")
    fw.export("runs/run", "by-step", checkpoint=1)
    fw.export("runs/run", "by-stage", stage="train")


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize("gone", ["base", "base/model.safetensors"])
def test_a_fully_trained_run_outlives_its_base(family, gone):
    stages = [trainer(max_steps=2), {"id": "score", "name": "evaluate", "evaluators": ["loss"]}]
    run = train(experiment(stages, {"model": pretrained_config("base", family)}))
    expected, export = weights(run.load_model()), fw.export(run, "own", format="fw")
    (shutil.rmtree if gone == "base" else Path.unlink)(Path(gone))
    for source in (run, export):
        torch.testing.assert_close(weights(fw.load_model(source)), expected, rtol=0, atol=0)
    assert fw.evaluate(run)["val/loss"] == pytest.approx(run.results["score"]["val/loss"])
    assert load_plain(fw.export(run, "out"))


@pytest.mark.parametrize("kind", ["bart", "untied t5"])
def test_a_buffer_or_an_untied_layer_does_not_tie_a_run_to_its_base(kind):
    if kind == "bart":
        config = {"model_type": "bart", "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
        model = fw.build("model", {"name": "seq2seq_lm", "config": config})
    else:
        model = fw.build("model", model_config("t5"))
        head = model.network.lm_head
        head.weight = torch.nn.Parameter(torch.randn_like(head.weight))
    model.network.save_pretrained("base")
    model.text.tokenizer.save_pretrained("base")
    run = train(
        experiment(top={"model": {"name": "seq2seq_lm", "pretrained": "base"}}, max_steps=2)
    )
    shutil.rmtree("base")
    assert fw.evaluate(run)["val/loss"] == pytest.approx(run.results["train"]["val/loss"])


def test_an_adapter_keeps_its_tokenizer_and_config_but_needs_its_bases_weights():
    run = train(experiment(top={"model": pretrained_config("base", adapter="lora")}, max_steps=1))
    for name, change in [
        ("tokenizer.json", {"normalizer": {"type": "Prepend", "prepend": "x"}}),
        ("config.json", {"layer_norm_epsilon": 1.0}),
    ]:
        file = Path("base", name)
        file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert fw.evaluate(run)["val/loss"] == pytest.approx(run.results["train"]["val/loss"])
    shutil.rmtree("base")
    with pytest.raises(fw.UserError, match=r"base.*does not exist"):
        run.load_model()


@pytest.mark.slow
@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_every_shipped_experiments_run_exports(file):
    run = fw.Experiment.load(file).train("runs")
    assert fw.load_model(fw.export(run, "out")).prompting.data == run.load_model().prompting.data


def test_peft_takes_added_rows_that_fit_an_untied_head_with_spare_ones():
    """As with Flan-T5, whose config says that its head is tied."""
    fw.build("model", model_config("t5")).export(Path("small"))
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained("small")
    network.resize_token_embeddings(320, mean_resizing=False)
    network.lm_head.weight = torch.nn.Parameter(torch.randn_like(network.lm_head.weight))
    network.save_pretrained("small")
    model = {"name": "seq2seq_lm", "pretrained": "small", "adapter": "lora"}
    stages = [{"id": "new", "name": "add_tokens", "tokens": ["<x>"]}, trainer(max_steps=1)]
    run = train(experiment(stages, top={"model": model}))
    config = json.loads((fw.export(run, "out", format="peft") / "adapter_config.json").read_text())
    assert "lm_head" in config["modules_to_save"]
