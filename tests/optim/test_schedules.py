import pytest
import torch
import transformers

import fw


def rates(config, steps, max_steps=10):
    schedule = fw.build("lr_scheduler", config, max_steps)
    return [schedule(step, 1.0) for step in steps]


@pytest.mark.parametrize("name", ["linear", "cosine", "inverse_sqrt", "constant"])
def test_schedules_equal_those_of_transformers(name):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = transformers.get_scheduler(
        name.replace("constant", "constant_with_warmup"), optimizer, 3, 10
    )
    expected = list(map(theirs.lr_lambdas[0], range(11)))
    assert rates({"name": name, "warmup_steps": 3}, range(11)) == pytest.approx(expected)


def test_polynomial_stays_at_its_floor():
    config = {"name": "polynomial", "warmup_steps": 2, "decay_steps": 8, "power": 0.5}
    assert rates(config, [1, 4, 10, 15], 99) == pytest.approx([0.5, 0.75**0.5, 0, 0])
    assert rates(config | {"min_lr": 0.2}, [2, 15], 99) == pytest.approx([1, 0.2])


def test_plateau_equals_that_of_torch():
    ours = fw.build("lr_scheduler", {"name": "plateau", "patience": 1, "min_lr": 0.2}, 99)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=1, min_lr=0.2
    )
    for loss in [5, 4, 4, 4, 3, 6, 6, 6, 6, 6, 6]:
        ours.observe({"val/loss": loss})
        theirs.step(loss)
        assert ours(1, 1.0) == optimizer.param_groups[0]["lr"]
    assert ours(1, 1.0) == 0.2
