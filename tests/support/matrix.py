"""Which part of a large matrix of cases runs always, and which only in `make test-all`."""

import pytest

import fw
from tests.support.helpers import ROOT

SMOKE = {file.parent.name: file for file in sorted(ROOT.glob("experiments/*/smoke.jsonnet"))}
for plugin in ROOT.glob("experiments/*/*.py"):
    fw.load_plugin(str(plugin))

ONE_FOR_EACH_ALGORITHM = {
    "adversarial": "gan",
    "decide_path": "continual",
    "grpo": "grpo",
    "meta": "meta",
    "supervised": "finetune",
}


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def cases(values, always):
    """`values` by their ids. Those whose ids are not among `always` are marked exhaustive."""
    assert set(always) <= set(values)
    return [
        pytest.param(value, id=name, marks=() if name in always else pytest.mark.exhaustive)
        for name, value in values.items()
    ]


smoke_experiments = pytest.mark.parametrize("file", cases(SMOKE, ONE_FOR_EACH_ALGORITHM.values()))
