"""A user's callbacks: what they see, what is saved of them, and how they stop a stage."""

from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fw
from fw.testing.two_ranks import train_on_two_ranks
from fw.train.callbacks.group import OnEachRank
from tests.support import toys  # noqa: F401 (registers its components)
from tests.support.helpers import (
    assert_same_run,
    experiment,
    interrupt,
    saved_steps,
    train,
    write_rows,
)

SEEN = []


@fw.register("callback", "test_watching")
class Watching:
    def __init__(self, training):
        self.training = training

    def after_step(self, step, values):
        assert all(each.grad is None for each in self.training.model.parameters())
        assert not values["loss"].requires_grad
        SEEN.append(("step", step, float(values["loss"])))

    def after_report(self, record):
        SEEN.append(("report", record["step"], record))

    @contextmanager
    def around_evaluation(self):
        SEEN.append(("evaluate", self.training.context.step, None))
        yield

    @contextmanager
    def around_save(self):
        SEEN.append(("save", self.training.context.step, None))
        yield


@fw.register("callback", "test_counting")
class Counting:
    """Stops once it has seen `steps` steps or `reports` reports, on one rank."""

    def __init__(self, training, steps: int = 99, reports: int = 99, rank: int = 0):
        self.limits, self.counts = [steps, reports], [0, 0]
        self.decides = training.runtime.ranks.rank == rank

    @property
    def wants_to_stop(self):
        return self.decides and any(map(int.__ge__, self.counts, self.limits))

    def after_step(self, step, values):
        self.counts[0] += 1

    def after_report(self, record):
        self.counts[1] += 1

    def before_report(self):
        return {"steps_seen": self.counts[0]}

    def state_dict(self):
        return self.counts

    def load_state_dict(self, state):
        self.counts = list(state)


@fw.register("callback", "test_empty")
class Empty:
    def __init__(self, training): ...

    def after_steps(self, step, values): ...


def counting(**limits):
    return experiment(callbacks=[{"name": "test_counting", **limits}])


def test_a_callback_sees_step_evaluate_report_and_save_in_that_order():
    SEEN.clear()
    settings = {"max_steps": 4, "save_every_n": 4}
    run = train(experiment(callbacks=["test_watching"], **settings))
    assert [each[:2] for each in SEEN] == [
        *[("step", 1), ("step", 2), ("report", 2), ("step", 3)],
        *[("step", 4), ("evaluate", 4), ("report", 4), ("save", 4)],
    ]
    assert run.metrics[0]["train/loss"] == pytest.approx((SEEN[0][2] + SEEN[1][2]) / 2)
    assert SEEN[-2][2].items() <= run.metrics[-1].items() and "val/loss" in SEEN[-2][2]
    assert_same_run(run, train(experiment(**settings), "plain"))


def test_every_member_is_optional_and_a_misspelt_one_is_named(messages):
    assert_same_run(train(experiment(callbacks=["test_empty"])), train(experiment(), "plain"))
    assert 'Did you mean "after_step"?' in messages.text


@pytest.mark.parametrize(("limit", "step"), [({"steps": 5}, 5), ({"reports": 1}, 2)])
def test_a_stopped_stage_is_scored_and_saved_at_that_step(limit, step):
    run = train(counting(**limit))
    assert run.results["train"]["step"] == saved_steps(run)[-1] == step
    assert run.results["train"]["val/loss"] == fw.evaluate(run)["val/loss"]
    assert run.metrics[-1]["steps_seen"] == step


def test_a_callback_with_state_stops_a_resumed_run_at_the_same_step():
    interrupt(counting(steps=7), 4)
    assert_same_run(train(counting(steps=7)), train(counting(steps=7), "unbroken"))


def test_a_stage_stays_stopped_if_it_is_killed_before_it_is_marked_finished():
    @fw.register("callback", "test_forgetful")
    class Forgetful:
        def __init__(self, training):
            self.wants_to_stop = False

        def after_step(self, step, values):
            self.wants_to_stop = step == 5

    config = experiment(callbacks=["test_forgetful"])
    train(config).stage().update(results=None)
    assert_same_run(train(config), train(config, "unbroken"))


def test_a_callback_sees_the_averaged_weights_when_they_are_saved():
    @fw.register("callback", "test_copying")
    class Copying:
        def __init__(self, training):
            self.weight = next(training.model.parameters())

        @contextmanager
        def around_save(self):
            SEEN.append(self.weight.detach().clone())
            yield

    run = train(experiment(callbacks=["test_copying"], ema_decay=0.9))
    assert torch.equal(SEEN[-1], next(run.load_model().parameters()))


@pytest.mark.slow
def test_one_rank_stops_them_all():
    run = train_on_two_ranks(fw.Experiment(counting(steps=3, rank=1)), Path("runs"))
    assert run.results["train"]["step"] == 3


@fw.register("callback", "test_adding")
class Adding:
    def __init__(self, training, key: str | None = None):
        self.key = key

    def before_report(self):
        return self.key and {self.key: 1}


def test_a_callback_may_add_nothing_to_a_record_and_overwrites_nothing():
    train(experiment(callbacks=["test_adding"], max_steps=1))
    for number, key in enumerate(["step", "train/loss"]):
        with pytest.raises(fw.UserError, match=f'before_report gives "{key}"'):
            train(experiment(callbacks=[{"name": "test_adding", "key": key}]), f"run{number}")


def test_each_rank_gets_its_own_state_back():
    part = SimpleNamespace(state_dict=lambda: "own", load_state_dict=SEEN.append)
    for rank, expected in enumerate(["first", "own", "first"]):
        kept = OnEachRank(part, SimpleNamespace(rank=rank, gather=lambda own: ["first", own]))
        kept.load_state_dict(kept.state_dict())
        assert SEEN[-1] == expected


def test_a_resumed_stage_that_is_finished_at_once_is_evaluated():
    config = experiment(max_steps=None, epochs=2, batch_size=2, eval_every_n=None)
    interrupt(config, 4)
    write_rows(Path("train.csv"), range(2))
    run = fw.Experiment(config, "run").train("runs", accept_changes=True)
    assert run.results["train"] == {"step": 3, **fw.evaluate(run)}


def test_a_stage_that_stops_early_still_reports_its_profile(messages):
    fw.Experiment(counting(steps=4), "run").train("runs", profile=True)
    assert "in the mean of steps 3 to 4" in messages.text
