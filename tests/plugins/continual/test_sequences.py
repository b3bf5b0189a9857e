import itertools
import json
from pathlib import Path

import attrs
import pytest
import torch

import fw
import fw.testing
from fw.cli import main
from fw.evaluation import Output, Prompt
from fw.optim import Updater
from fw.testing.conditions import around
from fw_continual import replay
from fw_continual.report import summary
from tests.plugins.continual.sequences import (
    accept_samples,
    backbone,
    examples_of,
    fresh_model,
    learn,
    logits_of,
    run_stage,
    sequence,
    task,
)
from tests.support.helpers import assert_same_run, final_weights, train
from tests.support.matrix import exhaustive

THREE = ("up", "back", "twice")


def changed(run, before, after):
    old, new = (final_weights(run, stage=stage) for stage in (before, after))
    return {name for name in old.keys() & new.keys() if not torch.equal(old[name], new[name])}


def report(run):
    return json.loads((run.stages()[-1].path / "report.json").read_text())


def test_each_stage_changes_only_what_it_should():
    settings = {"batch_size": 4, "optimizer": {"lr": 0.01}, "save_every_n": 2, "keep_last": 9}
    decision = {"optimizer": {"lr": 0.02}}
    run = train(sequence(trainer=settings, fit_epochs=1, decision=decision, replay_from="store"))
    assert all(".task_up." in name for name in changed(run, "up_begin", "back_score"))
    decided = changed(run, "back_begin", "back_decide")
    assert {"choices.0", "choices.1"} < decided
    assert all(".task_back." in name or "choices" in name for name in decided)
    warm = final_weights(run, stage="back_decide", checkpoint=2)
    assert warm["choices.0"].tolist() == torch.tensor([0.15, -0.15]).tolist()
    assert all(".task_back." in name for name in changed(run, "back_path", "back_fit"))
    rates = [r["train/lr"] for r in run.metrics if r["stage"] == "back_decide"]
    assert rates == [0.02]


def test_a_replayed_step_leaves_what_is_off_its_path_and_the_rate_ends_near_zero():
    config = sequence(reuse_bias=-1, decision_epochs=0, replay="all", replay_from="store")
    steps = []

    def watch(call, updater):
        def snapshot():
            return [
                [p.clone(), *(each.clone() for each in updater.optimizer.state.get(p, {}).values())]
                for p in updater.parameters
            ]

        before = snapshot()
        call()
        pairs = zip(before, snapshot(), strict=True)
        steps.append([len(a) == len(b) and all(map(torch.equal, a, b)) for a, b in pairs])

    with around(Updater, "step", watch):
        run = train(config)
    new, old, *later = steps[4:]
    assert [not each for each in new] == old and sum(new) == sum(old) == 16
    assert later == [new, old] * 3
    last_rates = {r["stage"]: r["train/lr"] for r in run.metrics if "train/lr" in r}
    assert last_rates == pytest.approx({"up_learn": 0.01 / 4, "back_learn": 0.01 / 8})


@pytest.mark.parametrize(
    ("family", "adapter"), [("gpt2", "houlsby"), ("llama", "houlsby"), ("llama", "lora")]
)
def test_adapter_cl_never_changes_an_earlier_tasks_logits(family, adapter):
    run = train(sequence(THREE, method="adapter_cl", model=backbone(family), adapter=adapter))
    first, last = run.load_model("up_score"), run.load_model()
    assert torch.equal(logits_of(first, "up"), logits_of(last, "up"))
    assert not torch.equal(logits_of(last, "up"), logits_of(last, "back"))
    results = run.results
    assert (
        results["twice_score"]["adapter_parameters"]
        == 3 * results["up_score"]["adapter_parameters"]
    )


def test_shared_modules_forget_without_replay_and_much_less_with_it():
    def outcome(name, **changes):
        settings = {"batch_size": 6, "optimizer": {"lr": 0.02}, "report_every_n": 999}
        fixed = {"model": backbone(), "epochs": 120, "replay_ratio": 8}
        fixed |= {"decision_epochs": 0, "reuse_bias": 1}
        # A random frozen network makes a poor writer, so its writing gets more weight and care.
        fixed |= {"generator_weight": 1, "replay_decoder": {"name": "sample", "top_p": 0.7}}
        tasks = [task("up", question="!"), task("back", question="?")]
        return report(train(sequence(**fixed, tasks=tasks, trainer=settings, **changes), name))

    without, replayed = outcome("without", replay="none"), outcome("replayed")
    assert without["matrix"]["up"]["up"] == 100 and without["backward_transfer"] <= -80
    assert replayed["backward_transfer"] >= -20 and replayed["matrix"]["back"]["back"] >= 80
    assert replayed["replay_kept"] + replayed["replay_rejected"] == 48
    assert replayed["routes"] == {"up": ["up", "up"], "back": ["up", "up"]}


@pytest.mark.parametrize(
    ("method", "logged", "replays"),
    [
        ("finetune", set(), False),
        ("ewc", {"penalty"}, False),
        ("lamol", {"generator_loss"}, True),
        ("stored_replay", set(), True),
        ("multitask", set(), False),
        ("multitask_lm", {"generator_loss"}, False),
        ("lamol_ewc", {"generator_loss", "penalty"}, True),
    ],
)
def test_the_baselines_that_train_the_whole_network(method, logged, replays):
    run = train(sequence(method=method))
    weights = final_weights(run)
    trained = {name for name in weights if name.startswith(("network", "added_tokens"))}
    assert trained <= changed(run, "up_begin", run.stages()[-1].id)
    last = [record for record in run.metrics if "train/loss" in record][-1]
    assert {name for name in ("penalty", "generator_loss") if f"train/{name}" in last} == logged
    found = report(run)
    assert found["adapter_parameters"] == 0 and list(found["matrix"]["back"]) == ["up", "back"]
    assert (found["replay_kept"] + found["replay_rejected"] == 6) == replays
    assert ("backward_transfer" in found) == (not method.startswith("multitask"))


@pytest.mark.parametrize("method", ["multitask", "lamol_stream"])
def test_a_method_that_trains_no_task_by_itself_watches_each_val(method):
    tasks = [each | {"val": each["test"]} for each in map(task, ("up", "back"))]
    stages = sequence(method=method, tasks=tasks)["stages"]
    trainers = [each for each in stages if each["name"] == "task_trainer"]
    watched = {tuple(each["data"] for each in stage["evaluators"]) for stage in trainers}
    assert watched == {("up_val", "back_val")}


def test_a_stream_is_cut_across_the_tasks_and_replays_its_earlier_chunks(monkeypatch):
    accept_samples(monkeypatch)
    run = train(sequence(method="lamol_stream"))
    model, answers = run.load_model(), []
    for name in ("chunk_1", "chunk_2", "chunk_3"):
        examples = fw.build("dataset", run.config["data"][f"{name}_train"]).examples(model)
        assert {each.task for each in examples} == {name}
        answers.append(" ".join(each.target_text for each in examples))
    assert answers == ["AB BA CA BC", "CB AC ba ab", "ac cb bc ca"]
    found = report(run)
    assert {name: list(row) for name, row in found["matrix"].items()} == {
        f"chunk_{number}": ["up", "back"] for number in (1, 2, 3)
    }
    counts = {"kept": 4, "rejected": 0, "share_kept": 1, "kept/chunk_1": 2, "kept/chunk_2": 2}
    assert found["replay"]["chunk_3"] == counts and "backward_transfer" not in found


def test_unseen_leaves_out_every_example_of_a_prompt_that_was_seen():
    table = task("up")["train"]
    Path("seen.csv").write_text("word,answer\nab,other\nca,CA\n")
    config = {"name": "unseen", "data": table, "seen": table | {"path": "seen.csv"}, "limit": 3}
    examples = fw.build("dataset", config).examples(fresh_model())
    assert [each.prompt_text for each in examples] == ["ba", "bc", "cb"]
    with pytest.raises(fw.UserError, match="no example remains"):
        fw.build("dataset", config | {"seen": table}).examples(fresh_model())


def test_replay_reports_the_shares_of_kept_samples_and_of_valid_prompts(monkeypatch):
    texts = itertools.cycle(["ab?[ANS]c", "ba?[ANS]c", "abc?[ANS]c", "a?[ANS]ab", "ab"])
    judge = replay.judged_sample

    def judged(model, output):
        tokens = (*model.text.tokenize([next(texts)])[0], model.text.end)
        return judge(model, Output(output.prompt, tokens, "", True))

    monkeypatch.setattr(replay, "judged_sample", judged)
    tasks = [task("up", question="?", prompt_pattern="[ab]{2}"), task("back", sample=5)]
    results = train(sequence(method="adapter_lamol", tasks=tasks)).results["back_replay"]
    assert (results["share_kept"], results["share_valid/up"]) == (4 / 5, 2 / 4)
    tasks[0]["prompt_pattern"] = "("
    with pytest.raises(fw.UserError, match=r"prompt_patterns.up: it is no regular expression"):
        train(sequence(tasks=tasks), "other")


def test_ewcs_importance_adds_up_and_its_penalty_holds_the_weights():
    run = train(sequence(method="ewc"))
    expected = 0
    for name in ("up", "back"):
        model = run.load_model(f"{name}_learn")
        examples = fw.build("dataset", run.config["data"][f"{name}_train"]).examples(model)
        for part in (fw.Batch(examples[:4]), fw.Batch(examples[4:])):
            loss = torch.nn.functional.cross_entropy(model(part), part.targets) / len(part)
            expected += torch.autograd.grad(loss, next(model.parameters()))[0] ** 2 / 6
    model = run.load_model()
    torch.testing.assert_close(model.anchors[0].importance, expected)
    next(model.parameters()).data += 0.5
    values = fw.build("objective", "task_likelihood")(model, fw.Batch(examples))
    assert values["penalty"].item() == pytest.approx(1e6 * 0.25 * expected.sum().item(), rel=1e-4)


@pytest.mark.parametrize("method", ["compositional", "stored_replay", "ewc"])
def test_a_task_is_appended_without_the_earlier_training_data(method, monkeypatch):
    accept_samples(monkeypatch)
    whole = train(sequence(THREE, method=method), "whole")
    before = train(sequence(method=method)).metrics
    longer = sequence(THREE, method=method)
    for name in ("up", "back"):
        Path(f"{name}-train.csv").unlink()
    run = train(longer)
    assert run.metrics[: len(before)] == before
    assert_same_run(run, whole)


def test_only_tasks_that_share_a_module_are_replayed_and_each_equally(monkeypatch):
    accept_samples(monkeypatch)
    model = fresh_model()
    for name, path in {"a": [], "b": [-1, -1], "c": [-1, 0], "d": [-1, 0]}.items():
        learn(model, name, path)
    results = run_stage(model, {"name": "replay", "data": "train"}, range(1001))
    rows = [json.loads(line) for line in Path("samples.jsonl").read_text().splitlines()]
    assert [row["task"] for row in rows] == ["a"] * 100 + ["c"] * 100
    assert results["kept"] + results["rejected"] == 200


@pytest.mark.parametrize(
    ("text", "finished", "rejected"),
    [
        ("ab[ANS]c", True, None),
        ("abc", True, "not_one_answer"),
        ("a[ANS]b[ANS]c", True, "not_one_answer"),
        ("ab[ANS]c", False, "cut_off"),
        ("a[GEN_3]b[ANS]c", True, "stray_token"),
    ],
)
def test_which_samples_are_rejected(text, finished, rejected):
    model = fresh_model()
    tokens = model.text.tokenize([text])[0] + (model.text.end,) * finished
    output = Output(Prompt("", (), ""), tokens, text, finished)
    assert replay.judged_sample(model, output)["rejected"] == rejected


def test_losing_every_sample_is_refused():
    decoder = {"name": "sample", "banned_tokens": ["[ANS]"]}
    with pytest.raises(fw.UserError, match=r'every sample of "up" was rejected.*replay_from'):
        train(sequence(method="adapter_lamol", replay_decoder=decoder))


def test_a_task_that_loses_every_sample_draws_again(monkeypatch):
    accept_samples(monkeypatch, after=100)
    model = fresh_model()
    learn(model, "up", [])
    learn(model, "back", [0, 0])
    results = run_stage(model, {"name": "replay", "data": "train"}, range(15))
    assert (results["kept"], results["rejected"]) == (3, 0)


def test_a_weight_counts_as_that_many_copies():
    model, objective = fresh_model(), fw.build("objective", "task_likelihood")
    learn(model, "up", [])
    a, b, c, *_ = examples_of(model, "up")
    weighted = [attrs.evolve(a, weight=3), b, attrs.evolve(c, weight=0)]
    torch.testing.assert_close(
        *(objective(model, fw.Batch(each)) for each in (weighted, [a, a, a, b]))
    )


def test_a_task_with_no_new_module_has_nothing_to_learn_partially(messages):
    run = train(sequence(update="new", reuse_bias=9, fit_epochs=1))
    assert not changed(run, "up_score", "back_score") and "back_replay" not in run.results
    assert "back_fit: skipped" in messages.text and "back_learn: skipped" in messages.text


def test_the_summary():
    matrix = {"a": {"a": 50}, "b": {"a": 40, "b": 70}, "c": {"a": 30, "b": 74, "c": 16}}
    assert summary(matrix) == {"mean": 40, "backward_transfer": -8}


def test_the_commands_pick_a_tasks_path(capsys):
    settings = {"batch_size": 6, "optimizer": {"lr": 0.02}, "report_every_n": 999}
    tasks = [task("up", question="!"), task("back")]
    config = sequence(
        method="adapter_cl", model=backbone(), tasks=tasks, epochs=100, trainer=settings
    )
    run = train(config)
    for picture in ("matrix.png", "routes.png"):
        assert (run.path / "stages/back_score" / picture).read_bytes().startswith(b"\x89PNG")
    fw.export(run, "exported")
    for folder, name, answer in [(run.path, "up", "CA"), ("exported", "back", "ac")]:
        assert main(["generate", str(folder), "--task", name, "--prompt", "ca"]) == 0
        assert capsys.readouterr().out == f"{answer}\n"
    assert main(["generate", str(run.path), "--prompt", "ca"]) == 2
    assert main(["eval", str(run.path), "--task", "down"]) == 2
    step = [each["step"] for each in run.results.values() if each["step"]][-1]
    assert fw.evaluate(run) == {
        "step": step,
        "up_test/exact_match": 100,
        "back_test/exact_match": 100,
    }
    assert fw.evaluate(run, "up_test", task="back")["up_test/exact_match"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ewc", exhaustive("stored_replay")])
def test_the_baselines_pass_every_check(method):
    fw.testing.check(fw.Experiment(sequence(method=method, ewc_weight=10)))


@pytest.mark.slow
def test_a_sequence_runs_under_fsdp():
    config = sequence(replay_from="store") | {"parallel": "fsdp"}
    fw.testing.check(fw.Experiment(config), only=["ranks"])
