from pathlib import Path

import attrs
import pytest
import torch
import transformers

import fw
import fw.testing
from fw.testing import without_dropout
from fw.testing.conditions import damped
from fw.testing.two_ranks import train_on_two_ranks
from tests.models import encoders
from tests.support import (
    objectives,
    toys,  # noqa: F401
)
from tests.support.helpers import (
    assert_same_run,
    batch_for,
    experiment,
    final_weights,
    interrupt,
    model_config,
    pretrained_config,
    tiny_model,
    train,
    trainer,
)

SAMPLING = {
    "name": "test_self_training",
    "decoder": {"name": "sample", "max_new_tokens": 3, "num_samples": 2},
}


def saved_objective(run):
    return run.checkpoint().load_state()["training"]["fw/objective"]["modules"]


def test_an_objectives_parameter_takes_the_step_of_its_own_gradient():
    sgd = {"optimizer": {"name": "sgd", "lr": 0.1}, "max_steps": 1}
    groups = [{"match": ["objective"], "lr": 0.5}]
    run = train(experiment(objective="test_scaled", param_groups=groups, **sgd))
    # At 0, the derivative of L / exp(s) + s is 1 - L.
    assert saved_objective(run)["log_scale"] == pytest.approx(
        0.5 * (run.metrics[0]["train/loss"] - 1)
    )
    taken = train(experiment(objective="test_scaled", algorithm="test_takes_over", **sgd), "taken")
    assert saved_objective(taken)["log_scale"] == pytest.approx(
        saved_objective(run)["log_scale"] / 5
    )


def test_meta_learning_trains_an_objectives_parameter():
    for learner in ("maml", "reptile"):
        config = experiment(
            name="meta_trainer", meta_learner=learner, objective="test_scaled", max_steps=2
        )
        assert saved_objective(train(config, learner))["log_scale"] > 0


def test_validation_scores_the_objective_and_best_follows_it():
    config = experiment(objective="test_probe", best={}, optimizer={"lr": 1e-2})
    fw.testing.check(fw.Experiment(config), only=["resume", "micro_batches", "evaluation"])
    run = train(config)
    results, probe, model = run.results["train"], objectives.Probe(), run.load_model()
    probe.head = torch.nn.Linear(32, 1)
    probe.load_state_dict(saved_objective(run))
    examples = fw.build("dataset", config["data"]["val"]).examples(model)
    expected = probe(model, fw.Batch(examples))
    assert results["val/objective"] == pytest.approx(expected["loss"].item(), rel=1e-5)
    assert results["val/distance"] == pytest.approx(expected["distance"].item(), rel=1e-5)
    scored = [record for record in run.metrics if "val/loss" in record]
    assert results["best/val/objective"] == min(record["val/objective"] for record in scored)
    assert run.checkpoint().load_state()["training"]["best"]["metric"] == "val/objective"
    assert fw.evaluate(run) == pytest.approx(
        {k: v for k, v in results.items() if "best" not in k}, rel=1e-5
    )


def test_validation_leaves_no_trace_in_the_objective():
    run = train(experiment(objective="test_scaled", report_every_n=1))
    assert [record["train/calls"] for record in run.metrics] == list(range(1, 9))


def test_an_objective_that_cannot_score_val_warns_unless_it_is_needed(messages):
    Path("train.csv").write_text("question,answer,n\na,b,1\nc,d,2\n")
    config = experiment(objective={"name": "test_scaled", "needs": "n"}, best={})
    config["data"]["train"]["keep"] = ["n"]
    assert "best/val/loss" in train(config).results["train"]
    assert "There is no val/objective" in messages.text and 'no column "n"' in messages.text
    config["train"]["best"] = {"metric": "val/objective"}
    with pytest.raises(fw.UserError, match="val/objective"):
        train(config, "needed")


@pytest.mark.parametrize("has_teacher", [False, True])
def test_a_frozen_model_is_in_no_checkpoint_and_is_rebuilt_on_resume(has_teacher):
    teacher = pretrained_config("teacher", seed=1) if has_teacher else None
    top = {"model": pretrained_config("base", adapter="lora")}
    first, second = trainer(id="first", max_steps=3), trainer(optimizer={"lr": 1e-2})
    taught = second | {
        "objective": {"name": "test_taught", "teacher": teacher},
        "eval_at_start": True,
    }
    config = experiment([first, taught], top)
    run, plain = train(config), train(experiment([first, second], top), "plain")
    sizes = [
        sum(f.stat().st_size for f in r.checkpoint().path.glob("*.safetensors"))
        for r in (run, plain)
    ]
    assert sizes[0] == sizes[1]
    distances = [record["val/distance"] for record in run.metrics if "val/distance" in record]
    assert (distances[0] > 0) == has_teacher and distances[-1] > 0
    assert fw.evaluate(run)["val/distance"] == pytest.approx(distances[-1])
    interrupt(config, 6, name="resumed")
    assert_same_run(train(config, "resumed"), run)


def test_a_changed_teacher_is_noticed_on_resume():
    config = experiment(objective={"name": "test_taught", "teacher": pretrained_config("teacher")})
    interrupt(config, 6)
    pretrained_config("teacher", seed=2)
    with pytest.raises(fw.UserError, match=r"have changed since stage.*\n.*teacher"):
        train(config)
    with pytest.raises(fw.UserError, match="has other weights than when this stage began"):
        fw.Experiment(config, "run").train("runs", accept_changes=True)


def test_a_step_shows_a_teacher_with_another_vocabulary():
    teacher = model_config()
    teacher["config"] = teacher["config"] | {"vocab_size": 300}
    config = experiment(objective={"name": "test_taught", "teacher": teacher})
    fw.Experiment(config).check()
    with pytest.raises(Exception, match=r"257.*300"):
        fw.Experiment(config).check(step=True)


@fw.register("objective", "test_judged")
class Judged(objectives.Taught):
    def __call__(self, model, batch):
        texts = [each.prompt_text for each in batch.examples]
        own = [fw.Example(ids) for ids in self.teacher.text.tokenizer(texts).input_ids]
        reward = self.teacher(
            fw.Batch([attrs.evolve(each, labels=[0], positions=[0]) for each in own])
        ).mean()
        return {"loss": batch.token_losses(model(batch)).mean() * reward}


def test_a_frozen_model_with_other_tokens_takes_only_its_own():
    folder = encoders.pretrained(auto=transformers.AutoModelForMaskedLM)
    teacher = {"name": "masked_lm", "pretrained": folder}
    train(experiment(objective={"name": "test_judged", "teacher": teacher}, max_steps=1))
    with pytest.raises(fw.UserError, match="frozen MaskedLM is given the ids of the model"):
        fw.Experiment(experiment(objective={"name": "test_taught", "teacher": teacher})).check()


def test_a_rebuilt_reference_may_differ_in_its_last_bits_alone(monkeypatch):
    config = experiment(top={"model": pretrained_config("base", adapter="lora")})
    config["train"]["objective"] = "test_taught"
    interrupt(config, 6)
    draw = torch.nn.init.kaiming_uniform_

    def draw_times(factor):
        monkeypatch.setattr(
            torch.nn.init, "kaiming_uniform_", lambda *a, **k: draw(*a, **k).data.mul_(factor)
        )

    draw_times(1.01)
    with pytest.raises(fw.UserError, match="has other weights than when this stage began"):
        train(config)
    draw_times(1 + 2e-7)
    assert train(config).results["train"]["step"] == 8


def test_each_draw_of_a_step_has_its_own_noise_in_any_split():
    drawn = {}

    @fw.register("algorithm", "test_draws")
    class Draws:
        def __init__(self, training, times: int):
            self.training, self.times = training, times

        def step(self, step, data):
            decoder = fw.build("decoder", {"name": "sample", "max_new_tokens": 4})
            own = drawn.setdefault((self.times, self.training.micro_batch_size), {})
            for whole in range(self.times):
                for batch in next(data["train"]):
                    for number in range(self.times):
                        outputs = self.training.sample(decoder, batch)
                        for row, [tokens] in zip(batch.rows, outputs, strict=True):
                            own[whole, number, row] = tokens
            return {}

    for times, size in (1, 6), (2, 6), (2, 4):
        settings = {"max_steps": 1, "micro_batch_size": size, "evaluators": []}
        algorithm = {"name": "test_draws", "times": times}
        train(experiment(algorithm=algorithm, **settings), f"run{times}{size}")
    assert drawn[2, 6] == drawn[2, 4] and drawn[1, 6].items() <= drawn[2, 6].items()
    assert len(set(drawn[2, 6].values())) == 2 * 2 * 6


def test_prompts_alone_serve_samples_that_do_not_depend_on_the_split():
    config = experiment(algorithm=SAMPLING, max_steps=4, evaluators=[])
    del config["data"]["train"]["target"]
    fw.testing.check(fw.Experiment(config), only=["resume", "micro_batches", "device"])
    with pytest.raises(fw.UserError, match="all its targets are empty"):
        train(config | {"train": trainer()})


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_agree_on_parameters_teachers_and_samples(parallel):
    common = {"max_steps": 4, "batch_size": 7, "clip_grad": 0.5}
    stages = [
        trainer(id="probe", objective="test_probe", **common),
        trainer(id="reference", objective="test_taught", **common),
        trainer(
            id="teacher",
            objective={"name": "test_taught", "teacher": model_config("llama")},
            **common,
        ),
        trainer(id="samples", algorithm=SAMPLING, **common),
    ]
    given = damped(fw.Experiment(experiment(stages, {"parallel": parallel})))
    with without_dropout():
        alone = given.train("alone")
    run = train_on_two_ranks(given, Path("ranks"))
    torch.testing.assert_close(final_weights(run), final_weights(alone), atol=1e-5, rtol=0)
    for stage, results in alone.results.items():
        assert run.results[stage] == pytest.approx(results, rel=1e-3)


@pytest.mark.parametrize("per", ["token", "example", "sequence"])
def test_a_weight_counts_as_that_many_copies(per):
    model, objective = tiny_model(), fw.build("objective", {"name": "likelihood", "per": per})
    a, b, c = batch_for(model).examples
    weighted = [attrs.evolve(a, weight=3), b, attrs.evolve(c, weight=0)]
    torch.testing.assert_close(
        *(objective(model, fw.Batch(each)) for each in (weighted, [a, a, a, b]))
    )


def test_a_generate_stage_passes_weights_on():
    Path("train.csv").write_text("question,answer,w\na,b,1\nc,d,0\ne,f,2\ne,g,4\n")
    stage = {"id": "made", "name": "generate", "data": "train", "decoder": {"max_new_tokens": 2}}
    config = experiment([stage])
    config["data"]["train"]["weight"] = "{w}"
    run = train(config)
    made = fw.build("dataset", {"name": "generated", "run": str(run.path), "stage": "made"})
    assert [each.weight for each in made.examples(run.load_model())] == [1, 0, 3]


def test_variants_travel_with_their_example_and_are_shown():
    @fw.register("dataset", "test_pairs")
    class Pairs:
        def examples(self, model):
            good, bad = model.text.encode(["a ="] * 2, [" yes", " no"])
            return [
                attrs.evolve(good, variants={"chosen": good, "rejected": bad}, extra={"n": "2"})
            ]

    config = experiment(top={"data": {"train": "test_pairs"}})
    assert "    rejected: a =« no<|endoftext|>»" in fw.Experiment(config).check()
    batch = fw.Batch(Pairs().examples(tiny_model()) * 2)
    rejected = batch.variant("rejected")
    assert rejected.per_example(torch.ones(8)).tolist() == [4, 4] and rejected.rows == [0, 1]
    assert batch.column("n", torch.long).tolist() == [2, 2]
