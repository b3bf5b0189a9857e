"""Optional members are declared, and renamed ones answer to both of their names."""

import attrs
import pytest
import torch

import fw
from fw.evaluation import DecodingEvaluator
from tests.support.helpers import experiment, tiny_model, trainer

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

    def rehearse(self, context):
        CALLS.append(self.dry_run)
        return True


@fw.register("stage", "new_name")
class NewName(fw.Stage):
    def dry_run(self, context):
        CALLS.append("new")
        return True


@fw.register("stage", "old_name")
class OldName(NewName):
    def rehearse(self, context):
        CALLS.append("old")
        return super().rehearse(context)


@fw.register("evaluator", "old_subclass")
class OldSubclass(DecodingEvaluator):
    scores = ("old",)

    def __call__(self, context): ...

    def rehearse(self, context):
        super().rehearse(context)
        CALLS.append("subclass")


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


def test_a_dry_run_reaches_either_name():
    CALLS.clear()
    stages = [
        {"id": "a", "name": "with_a_dry_run_argument", "dry_run": False},
        {"id": "b", "name": "new_name"},
        {"id": "c", "name": "old_name"},
        trainer(evaluators=["old_subclass", "duck"]),
    ]
    fw.Experiment(experiment(stages)).check()
    assert CALLS == [False, "new", "old", "new", "subclass", "duck"]


def test_a_model_may_override_as_now():
    class Old(fw.Model):
        def as_now(self):
            return "mine"

    assert Old().recompute_context() == "mine"
    model = tiny_model(adapter="lora")
    restore = model.as_now()
    model.adapters.use(None)
    with restore:
        assert model.adapters.route[0] == {"default": 1.0}


def test_an_optimizer_is_refused_shards_by_what_it_is_and_not_by_its_name():
    config = experiment(optimizer="renamed", top={"parallel": "fsdp"})
    with pytest.raises(fw.UserError, match=r"train\.optimizer: Adafactor cannot work on shards"):
        fw.Experiment(config).check()
