import json
import shutil
from pathlib import Path

import pytest
from scipy import stats

import fw
from fw.config.jsonnet import evaluate_file
from tests.support.helpers import ROOT
from tools.results import page
from tools.results.running import GateFailed, Runner
from tools.results.studies import STUDIES, Study

SHIPPED = [Study.load(file) for file in sorted(STUDIES.glob("*.jsonnet"))]
EXPERIMENT = """function(args={}) {
  model: { name: 'causal_lm', config: { model_type: 'gpt2', n_layer: 1, n_embd: 8, n_head: 1 } },
  data: {},
  stages: [
    { id: 'first', name: 'toy_score', value: 0 },
    { id: 'last', name: 'toy_score', value: args.gain * std.get(args, 'rate', 1) + OFFSET },
  ],
}"""
STUDY = {
    "title": "Toy",
    "about": "About.",
    "finding": "Found.",
    "experiment": "toy/cpu.jsonnet",
    "seeds": [0, 1, 2],
    "scores": [{"heading": "Value", "name": "last:value"}],
    "arms": [
        {"name": "control", "args": {"gain": 1}},
        {"name": "method", "args": {"gain": 10}, "tune": {"rate": [2, 1]}, "against": "control"},
    ],
    "tuning": {"args": {"gain": -1}, "score": "last:value", "mode": "min"},
}


@pytest.fixture
def made():
    """The values of the stages that have run."""
    values = []

    @fw.register("stage", "toy_score")
    class Score(fw.Stage):
        def __init__(self, value: float):
            self.value = value

        def run(self, context):
            values.append(self.value)
            return {"value": self.value * (1 + context.seeds.model % 7 / 7)}

    return values


def toy(offset=0, **changes):
    Path("toy").mkdir(exist_ok=True)
    Path("toy/cpu.jsonnet").write_text(EXPERIMENT.replace("OFFSET", str(offset)))
    Path("study.jsonnet").write_text(json.dumps(STUDY | changes))
    return Runner(Study.load(Path("study.jsonnet").resolve()), Path("runs").resolve())


def written(runner):
    page.write([runner.study], Path())
    return Path("results.md").read_text("utf-8")


def test_a_study_is_tuned_and_goes_on_from_its_score_files_alone(made):
    toy().run(only_first_seed=True)
    assert made == [0, 1, 0, -2, -1, 20]  # a seed's first stage is made once
    assert "`control` (2 of 3), `method` (2 of 3)" in written(toy())
    shutil.rmtree("runs")
    made.clear()
    toy().run()
    assert made == [0, 1, 20] * 2
    ours, theirs = (
        [json.loads(file.read_text())["scores"]["last:value"] for file in sorted(files)]
        for files in (Path("study").glob(f"{name}-*") for name in ("method", "control"))
    )
    low, high = stats.ttest_rel(ours, theirs).confidence_interval()
    assert f"from control ({low:+.3g} to {high:+.3g}, 3 seeds)" in written(toy())
    assert "Seeds not measured" not in written(toy()) and "Found." in written(toy())
    outdated = written(toy(offset=1))
    assert "Not measured yet" in outdated and "Found." not in outdated


def test_two_rows_of_the_same_runs_have_one_note_on_tuning(made):
    runner = toy(arms=[*STUDY["arms"], STUDY["arms"][1] | {"name": "again"}])
    runner.run(only_first_seed=True)
    assert "| again" in written(runner) and written(runner).count("- Tuning") == 1


def test_a_diagnostic_runs_with_its_own_seeds_alone(made):
    runner = toy(arms=[{"name": "probe", "args": {"gain": 7}, "seeds": [2]}])
    runner.run()
    assert [file.name for file in Path("study").iterdir()] == ["probe-seed2.json"]
    assert "| probe" in written(runner) and "Seeds not measured" not in written(runner)


@pytest.mark.parametrize(
    ("subject", "expected"), [({"arm": "method"}, [1, -2, -1, 20]), ({"args": {"gain": 5}}, [5])]
)
def test_a_failed_gate_stops_the_runs_after_it(made, subject, expected):
    runner = toy(gates=[{"says": "The value", "score": "last:value", "above": 99} | subject])
    with pytest.raises(GateFailed, match="The value must be above 99"):
        runner.run()
    assert list(filter(None, made)) == expected
    assert ": failed." in written(runner)


@pytest.mark.slow
@pytest.mark.parametrize("study", SHIPPED, ids=lambda study: study.file.stem)
def test_every_arm_of_a_study_is_a_valid_experiment(study):
    for plugin in study.plugins:
        fw.load_plugin(plugin)
    trials = [study.trial(arm.name, {**arm.args, **arm.points()[0]}, 0) for arm in study.arms]
    trials += filter(None, [study.start_trial(), *map(study.gate_trial, study.gates)])
    for trial in {each.digest: each for each in trials}.values():
        fw.Experiment(trial.config, folder=study.experiment.parent)


def test_the_page_shows_the_stored_scores():
    page.write(SHIPPED, Path())
    stored = (ROOT / "docs/results.md").read_text("utf-8")
    assert Path("results.md").read_text("utf-8") == stored, "Run python -m tools.results."


@pytest.mark.parametrize(
    ("method", "rates"), [("bert", [5e-4, 5e-4]), ("cnn", [2.5e-4, 1.5625e-5])]
)
def test_the_gan_has_the_rates_that_its_authors_had_in_effect(method, rates):
    config = evaluate_file(ROOT / "experiments/gan/paper.jsonnet", f"{{method: '{method}'}}")
    stages = {each["id"]: each for each in config["stages"]}
    rules = [stages["likelihood"], stages["adversarial"]]
    rules.append(stages["adversarial"]["algorithm"]["generator_updates"])
    assert [each["optimizer"]["lr"] for each in rules] == pytest.approx([1e-3, *rates])
    assert [stages[id_]["model"]["checkpoint"] for id_ in ("last", "after")] == ["last", "best"]
