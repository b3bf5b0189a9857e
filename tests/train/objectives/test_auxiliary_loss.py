import pytest
import torch

import fw
from tests.support import toys  # noqa: F401
from tests.support.helpers import LLAMA, experiment, final_weights, train

MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "output_router_logits": True}
MODEL = {"name": "causal_lm", "config": MIXTRAL | {"router_aux_loss_coef": 1.0}}


@fw.register("objective", "test_routed")
class Routed:
    """The cross-entropy, in several ways."""

    def __init__(self, how: str = "plain"):
        self.how = how

    def setup(self, training):
        self.reference = training.frozen()

    def weight(self, example):
        return example.scored

    def __call__(self, model, batch):
        self.reference(batch)
        if self.how == "collected":
            with model.auxiliary_losses() as auxiliary:
                return {"loss": batch.token_losses(model(batch)).mean() + sum(auxiliary)}
        logits = model.predict(model.states(batch)) if self.how == "states" else model(batch)
        return {"loss": batch.token_losses(logits).mean()}


def routed(**settings):
    settings |= {"max_steps": 1, "optimizer": {"name": "sgd", "lr": 0.1}, "evaluators": []}
    return experiment(top={"model": MODEL}, **settings)


@pytest.mark.parametrize(
    ("how", "more"),
    [
        ("plain", {"micro_batch_size": 2}),
        ("states", {}),
        ("collected", {"micro_batch_size": 2}),
        ("plain", {"name": "meta_trainer", "meta_learner": "reptile"}),
    ],
)
def test_every_objective_gets_the_routers_loss_once(how, more):
    run = train(routed(objective={"name": "test_routed", "how": how}, **more))
    expected = train(routed(**more), "likelihood")
    assert run.metrics[0]["train/loss"] == pytest.approx(expected.metrics[0]["train/loss"])
    torch.testing.assert_close(final_weights(run), final_weights(expected))


def test_an_algorithm_that_leaves_it_out_is_refused():
    train(routed(algorithm="toy_by_hand"), "likelihood")
    with pytest.raises(fw.UserError, match="this algorithm leaves it out"):
        train(routed(algorithm="toy_by_hand", objective="test_routed"))
