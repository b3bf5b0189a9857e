import json
import re
from pathlib import Path
from statistics import fmean, pstdev

import pytest
import torch

import fw
import fw.testing
from fw.core.runs.weights import weights
from tests.plugins.dinado.test_loss import labelled, steered_model
from tests.support.helpers import ROOT, load_plain, plain_logits

SMOKE = ROOT / "experiments/dinado/smoke.jsonnet"


def smoke(overrides=(), **args):
    return fw.Experiment.load(SMOKE, args=args or None, overrides=overrides)


def rows(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


@pytest.mark.parametrize("adapter", [None, "lora"])
def test_merge_leaves_p_alone_and_exports_as_a_plain_model(adapter):
    run = smoke(adapter=adapter).train("runs")
    model, before = run.load_model(), weights(run.load_model("finetune"))
    after = weights(model.base)
    torch.testing.assert_close({name: after[name] for name in before}, before, rtol=0, atol=0)
    assert (model.copy is None) == (adapter is not None)
    batch = fw.Batch(labelled(model))
    assert not model(batch).allclose(model.base(batch), atol=1e-3)
    exported = load_plain(fw.export(run, "plain"))
    torch.testing.assert_close(plain_logits(exported, batch), model(batch), atol=1e-4, rtol=0)


def test_soft_exports_whole_in_our_own_format():
    run = smoke(method="soft").train("runs")
    model = run.load_model()
    fw.export(run, "soft")
    run.path.rename("elsewhere")
    batch = fw.Batch(labelled(model))
    assert torch.equal(fw.load_model("soft")(batch), model(batch))


@pytest.mark.parametrize("variant", ["merge", "soft"])
@pytest.mark.parametrize(("adapter", "family"), [(None, "gpt2"), ("lora", "llama"), (None, "t5")])
@torch.no_grad()
def test_decoding_steps_equal_the_forward_pass_after_reordering(variant, adapter, family):
    model = steered_model(variant, adapter, family).eval()
    prompts = model.text.encode_prompts(["a =", "longer ="])
    steps = model.begin(prompts)
    steps.advance(torch.tensor([5, 6, 7]), torch.tensor([1, 0, 1]))
    examples = [fw.Example((*prompts[row],), (token, 0)) for row, token in [(1, 5), (0, 6), (1, 7)]]
    torch.testing.assert_close(steps.logits, model(fw.Batch(examples))[1::2], atol=1e-5, rtol=0)


def test_labels_cover_samples_and_references_and_endless_samples_are_counted():
    sampler = {"num_samples": 8, "top_k": 3, "max_new_tokens": 8}
    with pytest.raises(fw.UserError, match=r"max_unfinished.*\d+ of \d+ samples have no end"):
        smoke(sampler=sampler, max_unfinished=0.01).train("runs")
    run = smoke(sampler=sampler, max_unfinished=0.9).train("runs")
    samples = rows(run.path / "stages/sample/outputs.jsonl")
    labels = rows(run.path / "stages/label/outputs.jsonl")
    ended = [row["output_tokens"] for row in samples if row["finished"]]
    assert [row["output_tokens"] for row in labels if row["source"] == "sample"] == ended
    assert 0 < run.results["label"]["dropped"] == len(samples) - len(ended)
    assert run.results["label"]["references_accepted"] == 5
    assert all(row["label"] == ("ox" in row["output"].split()) for row in labels)


def test_redoing_the_labels_with_another_oracle_reuses_the_samples():
    run = smoke().train("runs")
    file = run.path / "stages/sample/outputs.jsonl"
    written = file.stat().st_mtime_ns
    smoke(oracle={"name": "words", "banned": ["ox"]}).train("runs", "label")
    assert file.stat().st_mtime_ns == written
    assert run.results["label"]["references_accepted"] == 3


def test_an_oracle_that_is_no_use_or_raises_stops_before_training_and_keeps_the_samples():
    @fw.register("oracle", "toy_fragile")
    def fragile():
        return lambda prompt, text: 1 / (prompt != "go =") > 0

    for oracle, message in [
        ({"name": "regex", "pattern": ""}, r"accepts all \d+ samples"),
        ({"name": "length", "min": 99}, r"accepts none of the \d+ samples"),
        ("toy_fragile", r"data.sample, example \d+ \(prompt 'go =', text .*ZeroDivisionError"),
    ]:
        with pytest.raises(fw.UserError, match=message):
            smoke(oracle=oracle).train("runs")
        assert list(fw.Run("runs/smoke").results) == ["adapt", "finetune", "sample"]
    assert "after" in smoke().train("runs").results


def test_the_control_takes_as_many_steps_on_accepted_rows_alone():
    steer = {"epochs": 2, "batch_size": 4}
    run = smoke(steer=steer).train("runs")
    steps = run.results["steer"]["step"]
    smoke(steer=steer, method="positives").train("runs", "prepare")
    assert run.results["steer"]["step"] == steps
    config = {"name": "labelled", "run": run.path, "stage": "label", "accepted_only": True}
    examples = fw.build("dataset", config).examples(run.load_model())
    assert all("ox" in each.target_text for each in examples)


def test_scores_and_one_line_for_each_test_key():
    Path("keys.txt").write_text("ox\nox go\nox\n")
    overrides = {"data.test": {"name": "commongen", "concepts": "keys.txt"}}
    table = {"name": "commongen", "table": "sentences.jsonl"}
    data = {"train": table, "val": table, "test": overrides["data.test"]}
    run = smoke(data=data, adapt=None, oracle="concepts").train("runs")
    folder = run.path / "stages/after/predictions"
    one, two = rows(folder / "test-step-00000000.jsonl")
    lines = (folder / "test-step-00000000.txt").read_text().splitlines()
    assert lines == [row["output"].strip() for row in (one, two, one)]
    found = ["ox" in one["output"].split(), *(c in two["output"].split() for c in ("ox", "go"))]
    assert run.results["after"]["test/coverage"] == pytest.approx(100 * sum(found) / 3)
    assert run.results["after"]["test/success"] == 50 * (found[0] + all(found[1:]))


def test_an_adapter_cannot_be_trained_with_the_base_beneath_it():
    with pytest.raises(fw.UserError, match="belongs to the base model"):
        smoke({"stages.steer.trainable": ["ln_f"]}, adapter="lora").train("runs")


def test_added_tokens_and_an_earlier_adapter_belong_to_p():
    config = smoke(method="soft", adapter="lora").config
    config["model"]["adapter"] = "lora"
    config["stages"][0]["trainable"] = config["stages"][1]["trainable"] = ["*"]
    config["stages"].insert(0, {"id": "tokens", "name": "add_tokens", "tokens": ["<|new|>"]})
    run = fw.Experiment(config, "run", SMOKE.parent).train("runs")
    model = run.load_model()
    batch = fw.Batch(labelled(model))
    assert torch.equal(model.base(batch), run.load_model("finetune")(batch))
    assert model(batch).shape[1] == 258


def test_the_oracle_of_the_manual_works():
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/dinado.md").read_text(), re.S)
    Path("my_oracle.py").write_text(code)
    fw.load_plugin("my_oracle.py")
    oracle = fw.build("oracle", {"name": "no_repeats"})
    assert (oracle("", "A dog ran"), oracle("", "a dog and a cat")) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "adapter"), [("merge", "lora"), ("soft", None)])
def test_sharding_and_recomputing_blocks_change_nothing(method, adapter):
    changes = {"parallel": "fsdp", "stages.steer.activation_checkpointing": True}
    # Most of Soft's head begins with a gradient of zero, whose rounding noise Adam would follow.
    changes["stages.steer.optimizer"] = {"name": "sgd", "lr": 0.01}
    fw.testing.check(smoke(changes, method=method, adapter=adapter), only=["ranks"])


def test_balancing_repeats_the_rarer_label_and_drops_no_row():
    run = smoke(use_references=False).train("runs")
    config, model = {"name": "labelled", "run": run.path, "stage": "label"}, run.load_model()
    plain, balanced, control = (
        [(e.tokens, e.extra["label"]) for e in fw.build("dataset", config | more).examples(model)]
        for more in ({}, {"balanced": True}, {"balanced": True, "accepted_only": True})
    )
    assert len(plain) < len(balanced) == len(control) == 2 * sum(label for _, label in balanced)
    assert set(balanced) == set(plain)


def test_the_control_starts_from_p_even_if_p_has_an_adapter():
    model = {"config": smoke().config["model"]["config"], "adapter": "lora"}
    everything = {"stages.adapt.trainable": ["*"], "stages.finetune.trainable": ["*"]}
    run = smoke(everything, model=model, adapter="lora", method="positives").train("runs")
    p, start, end = (run.load_model(stage) for stage in ("finetune", "prepare", "steer"))
    batch = fw.Batch(labelled(p))
    assert torch.equal(start(batch), p(batch))
    changed = [n for n, each in weights(end).items() if not torch.equal(each, weights(start)[n])]
    assert changed and all(".steering." in name for name in changed)


def test_the_scores_follow_the_label_stages_oracle_and_have_their_standard_error():
    @fw.register("oracle", "toy_by_prompt")
    def by_prompt():
        return lambda prompt, text: prompt != "go ="

    run = smoke({"stages.label.oracle": "toy_by_prompt"}).train("runs")
    outputs = rows(run.path / "stages/before/predictions/val-step-00000000.jsonl")
    passed = [row["finished"] and row["prompt"] != "go =" for row in outputs]
    assert 0 < run.results["before"]["val/success"] == pytest.approx(100 * fmean(passed))
    error = 100 * pstdev(passed) / len(passed) ** 0.5
    assert 0 < run.results["before"]["val/success_error"] == pytest.approx(error)


def test_prompts_alone_are_neither_trained_on_nor_compared_with_nothing():
    Path("keys.txt").write_text("ox\n")
    keys = {"name": "commongen", "concepts": "keys.txt"}
    for key, message in [("train", "data.train: all its targets"), ("val", "has no targets")]:
        with pytest.raises(fw.UserError, match=message):
            smoke({f"data.{key}": keys}).check()
    with pytest.raises(fw.UserError, match="sampler must be of the type object, not null"):
        smoke(sampler=None)
