"""The algorithm and the evaluator as wholes, against plain loops."""

import json
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
import torch
from torch.nn.functional import softplus

import fw
from fw.core import Runtime
from fw.data.datasets.concat import examples_of
from fw.testing.conditions import around
from fw_gan.quality import (
    Classifier,
    balanced,
    classifier_accuracy,
    full_blocks,
    mean_sentence_bleu,
    spread,
)
from fw_gan.sampling import Crops, Sampling
from tests.plugins.gan.test_training import SAMPLING, SMOKE, on_text, smoke
from tests.support.helpers import train

DIRECTION = torch.linspace(-1, 1, 257) ** 3 / 5


@fw.register("discriminator", "toy_linear")
class Linear(torch.nn.Module):
    def __init__(self, vocabulary: int):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def embed(self, one_hots):
        return one_hots

    def score(self, embedded):
        return (embedded @ DIRECTION * self.scale).sum(1, keepdim=True)


def test_a_ppo_step_with_the_penalty_has_the_losses_and_gradients_of_the_formulas():
    still = {"optimizer": {"name": "sgd", "lr": 0}, "clip_grad": None}
    config = on_text(
        2,
        loss="ppo-gp",
        discriminator="toy_linear",
        likelihood_updates=None,
        discriminator_updates=still | {"weight": 3},
        generator_updates=still | {"weight": 7},
        ppo=still | {"classifier": "toy_linear", "clip_ratio": 0.01},
        sampling=SAMPLING | {"inverse_temperature": {"schedule": "lin", "max": 4}},
    )
    config["model"]["config"] |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config["train"]["report_every_n"] = 1
    draws = []

    def note(call, sampling, model, crops, seeds, *_):
        draws.append((sampling, crops, seeds))
        return call()

    with around(Sampling, "__call__", note):
        run = train(config)
    model, record = run.load_model(), run.metrics[-1]
    scale = torch.ones((), requires_grad=True)

    def scores(draw, beta):
        """Real and fake: [spans, rows]."""
        spans = list(draw[0](model.requires_grad_(), *draw[1:], beta, Runtime(), True))
        return [
            torch.stack([(s[side] @ DIRECTION).sum(1) * scale for s in spans]) for side in (1, 2)
        ]

    def check(name, loss, parameters, weight):
        gradients = torch.autograd.grad(weight * loss, parameters)
        norm = torch.cat([each.flatten() for each in gradients]).norm()
        assert record[f"train/{name}_loss"] == pytest.approx(loss.item(), 1e-4)
        assert record[f"{name}/grad_norm"] == pytest.approx(norm.item(), 1e-4)

    real, fake = scores(draws[-3], 4)
    penalty = 10 * (scale * DIRECTION.norm() * 3**0.5 - 1) ** 2
    check("discriminator", (2 * fake.detach().softmax(1) * fake - real).mean() + penalty, scale, 3)
    real, fake = scores(draws[-2], 4)
    check("classifier", (softplus(-real) + softplus(fake)).mean(), scale, 1)
    stored, fake = scores(draws[-4], 1)[1].detach(), scores(draws[-1], 4)[1]
    ratio = (stored - fake).exp()
    assert ratio.min() < 1.01 < ratio.max()
    check("generator", (-fake * ratio.clamp(max=1.01)).mean(), list(model.parameters()), 7)


@torch.no_grad()
def test_the_sample_scores_are_those_of_the_saved_samples():
    run = smoke(method="likelihood").train("runs")
    model, judge, scores = run.load_model(), run.load_model("bert").network, run.results["after"]
    lines = next((run.path / "stages/after/predictions").glob("samples*.jsonl")).read_text()
    drawn = model.text.tokenize([json.loads(line)["output"] for line in lines.splitlines()])
    val = {"name": "midi", "path": str(SMOKE.parent / "scales"), "limit": 2}
    real = [each.target for each in fw.build("dataset", val).examples(model)]

    def pseudo_log_likelihood(tokens):
        ids = torch.tensor(tokens[:16])
        logits = judge(input_ids=ids.repeat(16, 1).fill_diagonal_(310)).logits
        return fmean(logits[at, at].log_softmax(-1)[token] for at, token in enumerate(ids))

    def features(pieces):
        blocks = [each[at : at + 8] for each in pieces for at in range(0, len(each) - 7, 8)]
        return judge(input_ids=torch.tensor(blocks)).logits.amax(1).double().numpy()

    kept = spread(range(8), 6)
    expected = {
        "bleu_3": mean_sentence_bleu(drawn[:2], real, [3])[3],
        "self_bleu_3": mean_sentence_bleu(drawn[:2], drawn[2:], [3])[3],
        "classifier_accuracy": classifier_accuracy(features(real), features(drawn)[kept]),
        "pseudo_log_likelihood": pseudo_log_likelihood(drawn[0]),
        "real_pseudo_log_likelihood": pseudo_log_likelihood(real[0]),
    }
    assert {name: scores[f"val/{name}"] for name in expected} == pytest.approx(expected, 1e-5)


def test_a_separate_judge_scores_the_quarters_of_samples_from_another_runs_first_stages():
    first = smoke(method="likelihood", separate_judge=True, evaluator=None).train("first")
    sizes = {"length": 16, "samples": 1, "other_samples": 1, "likelihood_samples": 1}
    evaluator = sizes | {"classifier_samples": 40, "block_length": 2, "quarters": True}
    evaluator["classifier_data"] = "train"
    run = smoke(separate_judge=True, start=str(first.path), evaluator=evaluator).train("runs")
    assert list(run.results) == ["before", "adversarial", "after"]
    assert run.results["before"]["val/loss"] == first.results["before"]["val/loss"]
    model, judge = run.load_model(), first.load_model("judge").network
    assert first.results["judge"]["val/loss"] != first.results["bert"]["val/loss"]
    lines = next((run.path / "stages/after/predictions").glob("samples*.jsonl")).read_text()
    drawn = model.text.tokenize([json.loads(line)["output"] for line in lines.splitlines()])

    @torch.no_grad()
    def features(key, fake):
        data = run.config["data"][key] | {"path": str(SMOKE.parent / "scales")}
        real = [each.target for each in fw.build("dataset", data).examples(model)]
        classes = [[b for each in own for b in full_blocks(each, 2)] for own in (real, fake)]
        classes = balanced(*classes) if key == "train" else classes
        logits = [judge(input_ids=torch.tensor(each)).logits for each in classes]
        return [each.amax(1).double().numpy() for each in logits]

    classifier = Classifier(*features("train", drawn[:20]))
    quarters = [[each[at : at + 4] for each in drawn[20:]] for at in (0, 12)]
    expected = [classifier.accuracy(*features("val", each)) for each in quarters]
    names = [f"val/classifier_accuracy_{each}_quarter" for each in ("first", "last")]
    assert [run.results["after"][name] for name in names] == expected
    assert expected[0] != expected[1]


def test_fw_eval_finds_a_judge_among_the_runs_own_stages():
    run = smoke(method="likelihood", evaluator=None).train("runs")
    sizes = {"length": 8, "samples": 1, "other_samples": 1, "classifier_samples": 4}
    given = {"name": "samples", "block_length": 2, "likelihood_samples": 1} | sizes
    own, named = (
        fw.evaluate(
            run.path, evaluator=given | {"judge": {"name": "saved", "stage": "bert"} | more}
        )
        for more in ({}, {"run": str(run.path)})
    )
    assert own == named and "val/classifier_accuracy" in own


def test_a_judge_without_a_tokenizer_cannot_read_text():
    model = fw.build("model", {"name": "masked_lm", "vocabulary": 9, "width": 12, "layers": 1})
    Path("a.txt").write_text("Text.")
    with pytest.raises(fw.UserError, match="the model has no tokenizer"):
        examples_of(fw.build("dataset", {"name": "text", "path": "a.txt"}), model)


def test_a_crop_is_drawn_as_often_as_its_examples_weight_says():
    crops = Crops([fw.Example([n] * 4, weight=w) for n, w in enumerate([0, 1, 3, 0])], 4)
    counts = Counter(crops.draw(seed)[0] for seed in range(1000))
    assert counts.keys() == {1, 2} and counts[2] == pytest.approx(750, abs=50)


def test_only_the_crops_of_a_row_that_is_left_out_change():
    crops = Crops([fw.Example([n], [n] * 5) for n in range(3)], 2)
    for seed in range(20):
        usual, own = crops.draw(seed), crops.draw(seed, lambda example: example.prompt == (1,))
        assert 1 not in own and (own == usual or 1 in usual)
    with pytest.raises(fw.UserError, match="leaves no example"):
        crops.draw(0, lambda example: True)
