"""A kind lists its optional members, and supplies their defaults."""

import attrs
import pytest
import torch

import fw
from fw.config import with_defaults
from fw.core import Evaluator
from fw.evaluation import DecodingEvaluator
from tests.support.helpers import experiment, trainer

CALLS = []


@fw.register("lr_scheduler", "misspelt")
class Misspelt:
    def __init__(self, max_steps): ...

    def __call__(self, step, peak):
        return peak

    def obsreve(self, scores): ...


@fw.register("stage", "with_a_dry_run_argument")
@attrs.frozen
class WithArgument(fw.Stage):
    dry_run: bool
    keeps_shape = True


@fw.register("stage", "new_name")
class NewName(fw.Stage):
    def dry_run(self, context):
        CALLS.append("new")
        return True


@fw.register("evaluator", "rehearsing")
class Rehearsing(DecodingEvaluator):
    scores = ("old",)

    def __call__(self, context): ...

    def rehearse(self, context): ...


@fw.register("optimizer", "renamed")
def renamed(params):
    return torch.optim.Adafactor(params)


@fw.register("evaluator", "duck")
class Duck:
    scores = ("duck",)

    def __call__(self, context): ...

    def dry_run(self, context):
        CALLS.append("duck")


def test_a_misspelt_optional_member_is_named_once(messages):
    for name in ("misspelt", "misspelt", "plateau"):
        fw.build("lr_scheduler", name, 10)
    assert messages.messages == [
        'Misspelt has "obsreve", which fw does not use. Did you mean "observe"?'
    ]


def test_an_optional_member_needs_no_base_class():
    CALLS.clear()
    stages = [{"id": "b", "name": "new_name"}, trainer(evaluators=["duck", "loss"])]
    fw.Experiment(experiment(stages)).check()
    assert CALLS == ["new", "duck"]


def test_an_argument_may_have_the_name_of_an_optional_method():
    stage = {"id": "a", "name": "with_a_dry_run_argument", "dry_run": True}
    assert "data.train" in fw.Experiment(experiment([stage])).check()


def test_a_kind_supplies_what_a_component_lacks():
    duck = with_defaults(Evaluator, Duck())
    assert duck.outputs_per_prompt == 1 and duck.scores_of(None) == ("duck",)


def test_a_model_that_defines_as_now_is_refused():
    class Switches:
        def as_now(self): ...

    with pytest.raises(fw.UserError, match=r"Old defines as_now.*Rename it to recompute_context"):

        class Old(Switches, fw.Model): ...


def test_a_stage_or_an_evaluator_that_defines_rehearse_is_refused():
    with pytest.raises(fw.UserError, match=r"Old defines rehearse.*Rename it to dry_run"):

        class Old(fw.Stage):
            def rehearse(self, context): ...

    with pytest.raises(fw.UserError, match=r"Rehearsing defines rehearse"):
        fw.Experiment(experiment(evaluators=["rehearsing"])).check()


def test_an_optimizer_is_refused_shards_by_what_it_is_and_not_by_its_name():
    config = experiment(optimizer="renamed", top={"parallel": "fsdp"})
    with pytest.raises(fw.UserError, match=r"train\.optimizer: Adafactor cannot work on shards"):
        fw.Experiment(config).check()


def test_a_misspelt_state_member_is_refused_unless_it_stands_alone():
    @fw.register("lr_scheduler", "with_stats")
    class WithStats(Misspelt):
        def stats_dict(self): ...

    @fw.register("lr_scheduler", "forgetful")
    class Forgetful(WithStats):
        def load_state_dict(self, state): ...

    fw.build("lr_scheduler", "with_stats", 10)
    with pytest.raises(fw.UserError, match=r'"stats_dict".* Rename it to "state_dict"'):
        fw.build("lr_scheduler", "forgetful", 10)


def test_half_a_state_is_refused():
    @fw.register("lr_scheduler", "only_saves")
    class OnlySaves(Misspelt):
        def state_dict(self): ...

    with pytest.raises(fw.UserError, match="OnlySaves lacks load_state_dict"):
        fw.build("lr_scheduler", "only_saves", 10)


def test_a_method_in_the_place_of_a_value_is_refused():
    @fw.register("callback", "always_true")
    class AlwaysTrue:
        def __init__(self, training): ...

        def wants_to_stop(self): ...

    with pytest.raises(fw.UserError, match=r"wants_to_stop is a method.*@property"):
        fw.build("callback", "always_true", None)


def test_with_defaults_is_the_component_with_the_defaults():
    class Kind:
        factor, broken = 2, False

        def scaled(self, number):
            return self.factor * self(number) + self.offset

    class Component:
        offset = 1

        def __call__(self, number):
            return 10 * number

        @property
        def broken(self):
            return self.tpyo

    whole = fw.config.with_defaults(Kind, Component())
    assert whole.scaled(3) == 61
    with pytest.raises(AttributeError, match="tpyo"):
        assert whole.broken
