import pytest

import fw
import fw.testing
from fw.base.downloads import PublicFile
from fw.config.jsonnet import evaluate_file
from fw.config.registry import is_built_in, registry
from fw.train import Trainer
from tests.support.helpers import ROOT
from tests.support.matrix import ONE_FOR_EACH_ALGORITHM, SMOKE, smoke_experiments

EXPERIMENTS = ROOT / "experiments"
SHIPPED = sorted(set(EXPERIMENTS.rglob("*.jsonnet")) - set(EXPERIMENTS.glob("results/*")))
LIBRARIES = sorted(set(EXPERIMENTS.glob("lib/*")) - {EXPERIMENTS / "lib/github.libsonnet"})


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.name)
def test_every_shipped_experiment_is_valid(file):
    assert fw.Experiment.load(file).name == file.stem


@pytest.mark.slow
@pytest.mark.parametrize("file", SMOKE.values(), ids=SMOKE)
def test_every_smoke_experiment_passes_every_check_in_one_process(file):
    fw.testing.check(file, only=[name for name in fw.testing.CHECKS if name != "ranks"])


@pytest.mark.slow
@smoke_experiments
def test_a_smoke_experiment_gives_the_same_on_two_ranks(file):
    fw.testing.check(file, only=["ranks"])


def test_each_algorithm_has_an_experiment_that_always_runs_on_two_ranks_and_on_the_device():
    algorithms = [registry.component("algorithm", name) for name in registry.names("algorithm")]
    for algorithm in algorithms:
        if is_built_in(algorithm.factory):
            plan = fw.Experiment.load(SMOKE[ONE_FOR_EACH_ALGORITHM[algorithm.name]]).plan
            trainers = [each.stage for each in plan.stages if isinstance(each.stage, Trainer)]
            assert algorithm in [each.algorithm.component for each in trainers]


@pytest.mark.slow
@pytest.mark.parametrize("file", sorted(EXPERIMENTS.glob("compositions/*")), ids=lambda f: f.stem)
def test_every_composition_trains_resumes_and_reloads(file):
    fw.testing.check(file, only=["resume", "reload"])


@pytest.mark.slow
def test_the_continual_smoke_experiment_reaches_replay():
    run = fw.Experiment.load(EXPERIMENTS / "continual/smoke.jsonnet").train("runs")
    assert run.results["doubled_score"]["replay_kept"] > 0


def leaves(node):
    if isinstance(node, str) or "sha256" in node:
        return [node]
    return [leaf for child in node.values() for leaf in leaves(child)]


@pytest.mark.parametrize("library", LIBRARIES, ids=lambda file: file.stem)
def test_the_data_libraries_name_the_real_files(library, real_data):
    for leaf in leaves(evaluate_file(library)):
        assert (real_data / (leaf if isinstance(leaf, str) else leaf["file"])).exists()
        if isinstance(leaf, dict):
            PublicFile(**leaf).fetch()  # checks the sha256


@pytest.mark.slow
@pytest.mark.exhaustive
def test_pretrained_distilgpt2_has_its_known_loss_on_e2e(real_data):
    overrides = {"train.max_steps": 1, "train.batch_size": 8, "train.trainable": ["ln_f"]}
    overrides["data.test.limit"] = 20
    run = fw.Experiment.load(EXPERIMENTS / "finetune/cpu.jsonnet", overrides=overrides).train(
        "runs"
    )
    assert run.info["data"]["train"]["examples"] == 16686
    assert run.metrics[0]["val/loss"] == pytest.approx(3.73, abs=0.01)


@pytest.mark.slow
def test_quickstart_learns():
    run = fw.Experiment.load(EXPERIMENTS / "quickstart.jsonnet").train("runs")
    assert run.results["train"]["val/loss"] < 0.5 < 3 < run.metrics[0]["val/loss"]
