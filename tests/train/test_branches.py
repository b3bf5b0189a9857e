import shutil

import fw
from tests.support import toys  # noqa: F401
from tests.support.helpers import assert_same_run, experiment, interrupt, train, trainer

SEEN = []


@fw.register("objective", "test_noting")
class Noting:
    def weight(self, example):
        return example.scored

    def __call__(self, model, batch):
        SEEN.append(tuple(each.prompt_text for each in batch.examples))
        return {"loss": -model.target_log_probs(batch).mean()}


SETTINGS = {"objective": "test_noting", "evaluators": [], "max_steps": 4, "save_every_n": 2}


def order(config, name):
    SEEN.clear()
    train(config, name)
    return tuple(SEEN[-4:])


def branch(run, step):
    model = {"name": "saved", "run": f"runs/{run}", "checkpoint": step}
    return experiment(top={"model": model}, **SETTINGS)


def test_each_checkpoint_that_a_run_starts_from_gives_another_order():
    orders = [order(experiment(**SETTINGS), "trunk")]
    orders += [order(branch("trunk", step), f"from{step}") for step in (2, 4)]
    orders.append(order(branch("from2", 2), "twig"))
    assert len(set(orders)) == 4
    assert order(branch("trunk", 2), "again") == orders[1]


def test_a_branch_resumes_in_its_order_although_its_checkpoint_is_gone():
    train(experiment(**SETTINGS), "trunk")
    unbroken = train(branch("trunk", 2), "unbroken")
    interrupt(branch("trunk", 2), 4)
    shutil.rmtree(fw.Run("runs/trunk").checkpoint(checkpoint=2).path)
    assert_same_run(train(branch("trunk", 2)), unbroken)


def test_a_later_stage_of_the_same_run_keeps_its_order():
    first, second = trainer(id="first", **SETTINGS), trainer(id="second", **SETTINGS)
    earlier = {"model": {"name": "saved", "stage": "first", "checkpoint": 2}}
    assert order(experiment([first, second | earlier]), "a") == order(experiment([second]), "b")
