import pytest
import torch

import fw
from fw.base.paths import SearchPath
from fw.config.construct import check_call
from fw.optim import Updater


def updater_for(**rule):
    parameters = {name: torch.nn.Parameter(torch.tensor([3.0, 4.0])) for name in ("a.w", "b.w")}
    built = check_call(fw.UpdateRule, rule, "rule", SearchPath()).build()
    return Updater(parameters.items(), built, max_steps=10), *parameters.values()


def test_lamb_first_step_in_closed_form():
    updater, a, _ = updater_for(optimizer={"name": "lamb", "lr": 0.1, "weight_decay": 0.5})
    updater.backward((a * torch.tensor([2.0, -7.0])).sum())
    updater.step()
    update = torch.tensor([1 + 0.5 * 3, -1 + 0.5 * 4])  # Adam's first step is the gradient's sign
    torch.testing.assert_close(a.data, torch.tensor([3.0, 4.0]) - 0.1 * 5 * update / update.norm())


def test_lamb_moves_along_adams_direction():
    lamb, a, _ = updater_for(optimizer={"name": "lamb", "lr": 0.01, "eps": 1e-8})
    adam, b, _ = updater_for(optimizer={"name": "adam", "lr": 0.01})
    for gradient in ([1.0, 2.0], [-3.0, 1.0], [0.5, 0.1]):
        before = a.data.clone(), b.data.clone()
        for updater, weight in ((lamb, a), (adam, b)):
            weight.grad = torch.tensor(gradient)
            updater.step()
        direction = torch.nn.functional.normalize(b.data - before[1], dim=0)
        expected = 0.01 * before[0].norm() * direction
        torch.testing.assert_close(a.data - before[0], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd", "adafactor", "lamb"])
def test_an_idle_parameter_and_its_state_stay_put(name):
    updater, a, b = updater_for(
        optimizer={"name": name, "lr": 0.1, "weight_decay": 0.1}, clip_grad=1
    )
    updater.backward((a * b).sum())
    updater.step()
    state = {
        key: torch.as_tensor(value).clone() for key, value in updater.optimizer.state[b].items()
    }
    before = a.data.clone(), b.data.clone()
    updater.backward(a.sum())
    updater.step()
    assert (a < before[0]).all() and torch.equal(b, before[1])
    assert all(
        torch.equal(torch.as_tensor(updater.optimizer.state[b][k]), v) for k, v in state.items()
    )


def test_groups_have_their_own_rate_schedule_and_clipping():
    group = {"match": ["b"], "name": "b", "lr": 2, "lr_scheduler": "linear", "clip_grad": 0.5}
    updater, a, b = updater_for(
        optimizer={"name": "sgd", "lr": 0.1}, clip_grad=1, param_groups=[group]
    )
    updater.schedule(5)
    updater.backward((a.square() + b.square()).sum())  # each gradient is (6, 8)
    updater.step()
    assert updater.settings() == {"lr": 0.1, "lr/b": 1.0}
    torch.testing.assert_close(a.data, torch.tensor([3 - 0.06, 4 - 0.08]))
    torch.testing.assert_close(b.data, torch.tensor([3 - 0.3, 4 - 0.4]))
    assert float(*updater.pop_norms()) == pytest.approx(200**0.5)


def test_backward_leaves_other_parameters_alone():
    updater, a, _ = updater_for()
    other = torch.nn.Parameter(torch.ones(2))
    updater.backward((a * other).sum())
    assert a.grad is not None and other.grad is None


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{"match": ["a", "c"]}], 'the pattern "c" matches no trainable parameter'),
        ([{"match": ["w"]}, {"match": ["a"]}], "earlier groups take all"),
        ([{"match": ["a"], "options": {"beta": 1}}], 'Did you mean "betas"'),
    ],
)
def test_a_useless_group_is_an_error(groups, message):
    with pytest.raises(fw.UserError, match=message):
        updater_for(param_groups=groups)


def test_a_gradient_that_an_engine_would_not_reduce_is_refused():
    weight = torch.nn.Parameter(torch.ones(1))
    updater = Updater([("w", weight)], fw.UpdateRule(), 1, engine_reduces=True)
    with pytest.raises(fw.UserError, match=r"only training\.accumulate"):
        updater.backward(weight.sum())
