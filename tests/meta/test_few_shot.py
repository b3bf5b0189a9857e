import copy
import json
from pathlib import Path

import pytest
import scipy.stats
import torch

import fw
from fw.config.jsonnet import evaluate_file
from fw.data import Feed
from tests.meta.learners import learner_for
from tests.models.encoders import built, labelled, pretrained
from tests.support import helpers
from tests.support.helpers import ROOT, gradients, train

FOLDER = ROOT / "experiments/few_shot"


def smoke(**changes):
    config = evaluate_file(FOLDER / "smoke.jsonnet")
    for each in config["data"].values():
        each["path"] = str(FOLDER / each["path"])
    return config | {"device": "cpu", "train": config["train"] | changes}


def episodes(model, count=1):
    texts = [f"{name} {'x' * size}" for name in "abcde" for size in range(1, 6)]
    feed = Feed(
        examples=labelled(model, [text[0] for text in texts], texts), batch_size=1, model=model
    )
    scheduler = fw.build(
        "data_scheduler", {"name": "few_shot", "ways": 3, "shots": 2, "queries": 3}, feed
    )
    return [episode for _ in range(count) for episode in next(scheduler)]


def test_an_episode_has_its_own_classes_and_no_example_twice():
    drawn = episodes(built("classifier", pretrained(), labels=list("abcde")), 20)
    for episode in drawn:
        support, [queries] = episode.inner, episode.outer
        assert support.targets.tolist() == [0, 0, 1, 1, 2, 2] and len(queries) == 9
        both = [*support.examples, *queries.examples]
        assert len({each.prompt_text for each in both}) == 15
        assert len({(each.labels, each.prompt_text[0]) for each in both}) == 3
    assert {episode.inner.examples[0].prompt_text[0] for episode in drawn} == set("abcde")


def test_the_meta_gradient_matches_finite_differences_of_plain_sgd():
    model = built("classifier", pretrained(), labels=list("abcde")).double()
    [episode] = episodes(model)

    def outer_loss(shift):
        own = copy.deepcopy(model)
        own.network.classifier = torch.nn.Linear(32, 3, dtype=torch.float64)
        with torch.no_grad():
            own.network.bert.pooler.dense.bias[0] += shift
            rows = ({"input_ids": torch.tensor([each.prompt])} for each in episode.inner.examples)
            features = torch.cat([own.network.bert(**row).pooler_output for row in rows])
            means = features.unflatten(0, (3, 2)).mean(1)
            own.network.classifier.weight.copy_(2 * means)
            own.network.classifier.bias.copy_(-means.square().sum(1))
        optimizer = torch.optim.SGD(own.parameters(), 0.01)
        for _ in range(2):
            optimizer.zero_grad()
            episode.inner.token_losses(own(episode.inner)).mean().backward()
            optimizer.step()
        return episode.outer[0].token_losses(own(episode.outer[0])).mean().item()

    expected = (outer_loss(1e-5) - outer_loss(-1e-5)) / 2e-5
    learner_for(model, {"name": "maml", "inner_lr": 0.01, "inner_steps": 2, "inner_weight": 0})(
        episode
    )
    assert gradients(model)["network.bert.pooler.dense.bias"][0] == pytest.approx(
        expected, rel=1e-4
    )
    assert model.network.classifier.weight.grad is None


def test_the_evaluator_uses_the_trained_learner_wherever_it_runs():
    config = smoke()
    evaluators = config["train"]["evaluators"]
    untrained = [
        evaluators[0] | {"meta_learner": config["train"]["meta_learner"], "label": "untrained"}
    ]
    later = {"id": "test", "name": "evaluate", "evaluators": evaluators + untrained}
    run = train(config | {"train": None, "stages": [config["train"], later]})
    scores, again = run.results["train"], run.results["test"]
    assert {name: again[name] for name in scores if name != "step"} == {
        n: v for n, v in scores.items() if n != "step"
    }
    assert again["untrained/few_shot_loss"] != again["val/few_shot_loss"]
    assert fw.evaluate(run, stage="train") == pytest.approx(scores)
    [file] = run.path.glob("stages/test/predictions/val-*")
    losses = [json.loads(line)["loss"] for line in file.read_text().splitlines()]
    low, high = scipy.stats.ttest_1samp(losses, 0).confidence_interval()
    assert scores["val/few_shot_loss"] == pytest.approx((low + high) / 2)
    assert scores["val/few_shot_loss_interval"] == pytest.approx((high - low) / 2)


def test_reptile_and_ordinary_training_adapt_alike():
    learner = {"name": "reptile", "inner_lr": 0.01, "inner_steps": 2}
    run = train(smoke(meta_learner=learner, evaluators=None, max_steps=1))
    assert run.results["train"]["val/few_shot_accuracy"] > 100 / 3
    with pytest.raises(fw.UserError, match="never been trained"):
        fw.predict(run, ["open it"])
    sizes = {"name": "few_shot", "ways": 3, "shots": 2, "queries": 2, "episodes": 3}
    evaluators = [
        sizes | {"label": name, "meta_learner": learner | {"name": name}}
        for name in ("maml", "reptile")
    ]
    scores = train(
        smoke() | {"train": {"max_steps": 2, "evaluators": evaluators}}, "ordinary"
    ).results["train"]
    assert scores["maml/few_shot_loss"] == pytest.approx(scores["reptile/few_shot_loss"], rel=1e-5)


def test_a_causal_classifier_with_lora_has_episodes_too():
    model = {"name": "classifier", "pretrained": pretrained("gpt2"), "adapter": "lora"}
    learner = {"name": "maml", "inner_lr": 1e-3, "first_order": True}
    run = train(smoke(meta_learner=learner, max_steps=2) | {"model": model})
    assert all(record["train/grad_norm"] > 0 for record in run.metrics)


def test_generation_adapts_to_a_domain(messages):
    rows = [f"q{n},{letter * 3},{letter}\n" for letter in "abc" for n in range(4)]
    for name in ("train.csv", "val.csv"):
        Path(name).write_text("question,answer,topic\n" + "".join(rows))
    few_shot = {
        "name": "few_shot",
        "shots": 2,
        "queries": 2,
        "episodes": 2,
        "metrics": ["exact_match"],
        "decoder": {"max_new_tokens": 6},
    }
    learner = {"name": "maml", "inner_optimizer": {"name": "adam", "lr": 1e-2}, "inner_steps": 30}
    evaluators = [
        few_shot | {"meta_learner": learner},
        few_shot | {"label": "still", "meta_learner": {"name": "maml", "inner_lr": 0}},
    ]
    config = helpers.experiment(max_steps=1, evaluators=evaluators)
    for each in config["data"].values():
        each["domain"] = "{topic}"
    scores = train(config).results["train"]
    assert (scores["val/few_shot_exact_match"], scores["still/few_shot_exact_match"]) == (100, 0)
    assert "3 of its 3 classes or domains, such as a, are in data.train too" in messages.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"evaluators": [{"name": "few_shot", "shots": 4}]},
            r'"check" has 5 examples, the first at .*val.tsv:12',
        ),
        ({"evaluators": [{"name": "few_shot", "ways": 4}]}, "data.val has only 3"),
    ],
)
def test_mistakes(changes, message):
    with pytest.raises(fw.UserError, match=message):
        train(smoke(**changes))
