import json
from pathlib import Path

import pytest
import torch

import fw
from fw.cli import main
from fw.core.runs import storage
from fw.models.decoding.sampling import Sample
from tests.support import toys  # noqa: F401
from tests.support.helpers import (
    assert_same_run,
    batch_for,
    experiment,
    final_weights,
    interrupt,
    model_config,
    pretrained_config,
    train,
    trainer,
    write_config,
)

SAMPLE = {"name": "sample", "num_samples": 2, "max_new_tokens": 6}


def read(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]


def changed(run, earlier, later):
    before, after = final_weights(run, stage=earlier), final_weights(run, stage=later)
    return [name for name in after if not torch.equal(before[name], after[name])]


def reshaping(family="gpt2"):
    stages = [
        {"id": "tokens", "name": "add_tokens", "tokens": ["<a>", "<b>"]},
        trainer(id="first"),
        {
            "id": "grow",
            "name": "adapters",
            "add": {"b": "houlsby"},
            "load": {"c": {"stage": "first"}},
        },
        trainer(id="second"),
        {"id": "prune", "name": "adapters", "remove": ["c"], "use": {"default": 0.5, "b": 0.5}},
        trainer(id="third"),
    ]
    config = experiment(stages, top={"model": pretrained_config("base", family, adapter="lora")})
    config["data"]["train"]["target"] = "<a>{answer}"
    return config


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_tokens_and_adapters_come_and_go_and_resume_exactly(family):
    config = reshaping(family)
    for stage in ("first", "second", "third"):
        interrupt(config, 4, stage=stage)
    run = train(config)
    assert_same_run(run, train(config, "unbroken"))

    def owners(names):
        return {name.split("adapters.")[-1].split(".")[0] for name in names}

    assert owners(changed(run, "tokens", "first")) == {"default", "added_tokens"}
    assert owners(changed(run, "grow", "second")) == {"b", "c", "added_tokens"}
    stored = json.loads((run.checkpoint().path / "model.json").read_text())["stored"]
    assert owners(stored) == {"default", "b", "added_tokens"}
    grown = final_weights(run, stage="grow")
    assert all(torch.equal(w, grown[n.replace(".c.", ".default.")]) for n, w in grown.items())


def test_added_rows_move_at_their_own_rate():
    groups = [{"match": ["added_tokens"], "lr": 5e-2}, {"match": ["wte"], "lr": 1e-4}]
    step = trainer(max_steps=1, optimizer={"weight_decay": 0, "eps": 1e-12}, param_groups=groups)
    run = train(experiment([{"id": "tokens", "name": "add_tokens", "tokens": ["say"]}, step]))
    before, after = final_weights(run, stage="tokens"), final_weights(run)
    for name, rate in [("added_tokens.0.input", 5e-2), ("network.transformer.wte.weight", 1e-4)]:
        # Adam's first step moves each coordinate by its rate.
        assert (after[name] - before[name]).abs().median().item() == pytest.approx(rate, rel=1e-2)


def test_an_adapter_that_cannot_be_merged_is_exported_for_fw(messages):
    run = train(experiment(top={"model": pretrained_config("base", adapter="houlsby")}))
    fw.export(run, "out")
    assert "Plain transformers cannot load this model" in messages.text
    model, batch = run.load_model(), batch_for(run.load_model())
    for loaded in (fw.load_model("out"), fw.build("model", {"name": "saved", "run": "out"})):
        assert torch.equal(loaded(batch), model(batch))
    assert fw.generate("out", ["say"], SAMPLE) == fw.generate(run, ["say"], SAMPLE)
    with pytest.raises(fw.UserError, match="name: 'saved'"):
        fw.build("model", {"name": "causal_lm", "pretrained": "out"})


def test_a_stage_starts_from_an_earlier_best_or_from_another_run():
    scripted = [{"name": "toy_scripted", "values": [9, 9, 9, 9, 1]}]
    first = trainer(id="a", evaluators=scripted, best={"metric": "toy/score", "mode": "min"})
    back = {
        "id": "b",
        "name": "toy_idle",
        "model": {"name": "saved", "stage": "a", "checkpoint": "best"},
    }
    run = train(experiment([first, back]))
    best = final_weights(run, checkpoint="best")
    torch.testing.assert_close(final_weights(run), best, rtol=0, atol=0)
    last = final_weights(run, stage="a", checkpoint="last")
    assert not all(each.equal(last[name]) for name, each in best.items())

    borrowed = {"name": "saved", "run": "runs/run", "stage": "a", "checkpoint": 4}
    other = train(experiment(["toy_idle"], top={"model": borrowed}), "other")
    Path("runs/run").rename("gone")
    torch.testing.assert_close(final_weights(other), best, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (
            trainer(model={"name": "saved", "stage": "frist"}),
            'model.stage: there is no earlier stage "frist". Did you mean "first"',
        ),
        (trainer(model={"name": "saved", "stage": "later"}), 'no earlier stage "later"'),
        (trainer(model="saved"), "give an earlier stage's id"),
        (trainer(model={"name": "saved", "stage": "first", "checkpoint": "best"}), "keeps no best"),
        (trainer(data="later"), 'no data set or earlier output "later"'),
        (
            {"name": "adapters", "load": {"a": {"stage": "x"}}},
            'load.a.stage: there is no earlier stage "x"',
        ),
        ({"name": "generate", "data": "val"}, "both its output and a data set"),
    ],
)
def test_a_missing_earlier_stage_is_caught_before_anything_runs(stage, message):
    stages = [trainer(id="first"), stage, {"id": "later", "name": "generate", "data": "val"}]
    with pytest.raises(fw.UserError, match=message):
        fw.Experiment(experiment(stages))


def self_training(**second):
    sampling = {
        "id": "samples",
        "name": "generate",
        "data": "val",
        "decoder": SAMPLE,
        "batch_size": 4,
    }
    return experiment(
        [trainer(id="first"), sampling, trainer(id="second", data="samples", **second)]
    )


def test_later_stages_train_on_the_sampled_ids():
    assert "data.val" in fw.Experiment(self_training()).check()
    run = train(self_training())
    rows = read(run.path / "stages/samples/outputs.jsonl")
    assert [row["prompt"] for row in rows] == [f"say {n} =" for n in range(100, 107) for _ in "12"]
    assert run.results["samples"]["cut_off"] == sum(row["output_tokens"][-1] != 256 for row in rows)
    dataset = fw.build("dataset", {"name": "generated", "run": "runs/run", "stage": "samples"})
    assert [list(e.target) for e in dataset.examples(run.load_model())] == [
        r["output_tokens"] for r in rows
    ]
    assert run.info["data"]["samples"]["examples"] == 14
    assert "samples/loss" in fw.evaluate(run, "samples")

    written = (run.path / "stages/samples/outputs.jsonl").stat().st_mtime_ns
    train(self_training(max_steps=2), redo="second")
    assert (run.path / "stages/samples/outputs.jsonl").stat().st_mtime_ns == written


def test_samples_are_tokenised_again_for_a_model_with_other_tokens(messages):
    run = train(self_training(model=model_config(tokenizer="distilbert/distilgpt2"), max_steps=1))
    model = run.load_model()
    examples = fw.build(
        "dataset", {"name": "generated", "run": "runs/run", "stage": "samples"}
    ).examples(model)
    assert model.text.decode(examples[0].prompt) == "say 100 ="
    assert "tokenised again" in messages.text


@pytest.fixture
def stops_at_third_batch(monkeypatch):
    """Interrupts sampling once, and counts the prompts that are decoded."""
    sizes, original = [], Sample.__call__

    def counted(self, model, prompts, seeds):
        sizes.append(len(prompts))
        if self.max_new_tokens == 2:  # a rehearsal
            sizes.pop()
        elif len(sizes) == 3:
            sizes[-1] = 0
            raise KeyboardInterrupt
        return original(self, model, prompts, seeds)

    monkeypatch.setattr(Sample, "__call__", counted)
    return sizes


def test_a_generate_stage_resumes_part_way(stops_at_third_batch):
    with pytest.raises(KeyboardInterrupt):
        train(self_training())
    [journal] = Path("runs/run/stages/samples").glob("*.unfinished")
    journal.write_text(journal.read_text() + "[[4, [[1, 2")  # as a kill would leave it
    run = train(self_training())
    assert sum(stops_at_third_batch) == 7 and not journal.exists()
    assert_same_run(run, train(self_training(), "unbroken"))


def test_an_interruption_just_after_the_outputs_are_written_leaves_no_trace(monkeypatch):
    sync = storage.sync

    def interrupted(path):
        if (path / "outputs.jsonl").exists():
            raise KeyboardInterrupt
        sync(path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(storage, "sync", interrupted)
        train(self_training())
    [journal] = Path("runs/run/stages/samples").glob("*.unfinished")
    run, unbroken = train(self_training()), train(self_training(), "unbroken")
    assert not journal.exists()
    assert run.stages()[1].record["outputs"] == unbroken.stages()[1].record["outputs"] != {}


def test_fw_generate_resumes_and_keeps_the_other_columns(stops_at_third_batch, capsys):
    train(experiment())
    Path("in.jsonl").write_text(
        "".join(json.dumps({"id": n, "prompt": "ab" * n}) + "\n" for n in range(1, 6))
    )
    command = ["generate", "runs/run", "--input", "in.jsonl", "--decoder", json.dumps(SAMPLE)]
    assert main([*command, "--output", "out.jsonl", "--batch-size", "2"]) == 130
    assert main([*command, "--output", "out.jsonl"]) == 0
    assert sum(stops_at_third_batch) == 5 and not list(Path().glob("*.unfinished"))
    capsys.readouterr()
    assert main(command) == 0
    assert capsys.readouterr().out == Path("out.jsonl").read_text()
    assert [row["id"] for row in read("out.jsonl")] == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--prompt", " "], "prompt 1: the prompt is empty"),
        (["--prompt", "a", "--prompt", "x" * 99], "prompt 2: the prompt has 99 tokens"),
        (["--input", "in.jsonl"], 'in.jsonl:2: expected an object such as {"prompt"'),
        (["--prompt", "a", "--output", "val.csv"], "val.csv exists"),
        (["--prompt", "a", "--decoder", "{name: 'sample', topp: 1}"], 'Did you mean "top_p"'),
    ],
)
def test_mistakes_with_fw_generate(words, message, capsys):
    train(experiment(max_steps=1))
    Path("in.jsonl").write_text('{"prompt": "a"}\n{"text": "b"}\n')
    assert main(["generate", "runs/run", *words]) == 2
    assert message in capsys.readouterr().err


def test_the_generation_evaluator_groups_references_and_saves_predictions(capsys):
    Path("train.csv").write_text("question,answer\nx,yes\ny,no\n")
    Path("val.csv").write_text("question,answer\nx,maybe\ny,never\nx,yes\n")
    evaluator = {
        "name": "generation",
        "metrics": {"match": "exact_match"},
        "decoder": {"max_new_tokens": 9},
    }
    stages = [
        trainer(max_steps=60, optimizer={"lr": 1e-2}, eval_every_n=None, save_every_n=None),
        {"id": "test", "name": "evaluate", "evaluators": [evaluator]},
        {"id": "shown", "name": "generate", "data": "val"},
    ]
    assert main(["train", "--config", write_config(experiment(stages)), "--logdir", "runs"]) == 0
    assert capsys.readouterr().out.endswith("x =\n  shown: yes\n\ny =\n  shown: no\n")
    run = fw.Run("runs/exp")
    assert run.results["test"]["val/match"] == 50
    assert read(run.path / "stages/test/predictions/val-step-00000000.jsonl") == [
        {"prompt": "x =", "output": " yes", "finished": True, "references": [" maybe", " yes"]},
        {"prompt": "y =", "output": " no", "finished": True, "references": [" never"]},
    ]
    assert fw.evaluate(run, "train", stage="test")["train/match"] == 100
    assert fw.evaluate(run, checkpoint=60).keys() == {
        "step",
        "val/loss",
        "val/perplexity",
        "val/match",
    }


def evaluating(*decoders, **more):
    common = {"name": "generation", "metrics": ["token_f1"], **more}
    evaluators = [
        common | {"decoder": each, "label": f"val-{n}"} for n, each in enumerate(decoders)
    ]
    return experiment(
        [trainer(max_steps=1), {"id": "test", "name": "evaluate", "evaluators": evaluators}]
    )


def test_an_interruption_keeps_the_generations_of_earlier_evaluators(stops_at_third_batch):
    with pytest.raises(KeyboardInterrupt):
        train(evaluating(SAMPLE, SAMPLE | {"top_k": 3}, batch_size=8))
    run = train(evaluating(SAMPLE, SAMPLE | {"top_k": 3}, batch_size=4))
    assert sum(stops_at_third_batch) == 14 and not list(run.path.rglob("*.unfinished"))
    assert fw.evaluate(run, "train", stage="test").keys() == {"step", "train/token_f1"}


def test_a_mistake_in_a_decoder_shows_before_training():
    with pytest.raises(fw.UserError, match="is not one token"):
        train(evaluating({"banned_tokens": ["two"]}))
    assert not Path("runs/run/stages").exists()


def test_generation_gets_the_whole_prompt_whatever_the_target():
    config = experiment(
        [{"id": "out", "name": "generate", "data": "val", "decoder": {"max_new_tokens": 1}}]
    )
    config["data"]["val"]["max_length"] = 64
    Path("val.csv").write_text(f"question,answer\n{'p' * 45},{'t' * 30}\n")
    [row] = read(train(config).path / "stages/out/outputs.jsonl")
    assert len(row["prompt_tokens"]) == 47

    config["data"]["val"]["target"] = ""
    Path("val.csv").write_text(f"question\n{'p' * 99}\n")
    with pytest.raises(
        fw.UserError, match=r"data\.val, example 1 .*val.csv:2.: the prompt has 101 tokens"
    ):
        train(config, "long")


def test_a_loaded_adapter_brings_its_added_rows_and_refuses_another_base():
    tokens = {"id": "tokens", "name": "add_tokens", "tokens": ["say"]}
    stages = [tokens, trainer(max_steps=2, evaluators=[], optimizer={"lr": 0.1})]
    base = pretrained_config("base")
    source = train(experiment(stages, {"model": base | {"adapter": "lora"}}), "source").load_model()
    load, batch = {"name": "adapters", "load": {"old": {"run": "runs/source"}}}, batch_for(source)
    for name, before in (("bare", []), ("with_tokens", [tokens])):
        loaded = train(experiment([*before, load], {"model": base}), name).load_model()
        assert loaded(batch).equal(source(batch))
    with pytest.raises(fw.UserError, match=r'another added_tokens.0.input than .*"default"'):
        train(experiment([tokens, load], {"model": base | {"adapter": "lora"}}), "two")
    with pytest.raises(fw.UserError, match="a base with other weights"):
        train(experiment([load], {"model": pretrained_config("other", seed=1)}), "other")
