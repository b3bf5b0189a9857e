import math

import pytest
import torch

import fw
from fw_dinado.objective import DiNADO, prefix_classes
from fw_dinado.success import MergePiece
from tests.plugins.dinado import test_loss as toy
from tests.plugins.dinado.test_loss import labelled, steered_model
from tests.plugins.dinado.test_pipeline import SMOKE, smoke

PLAIN = {
    "class_on": "prefixes",
    "max_unfinished": 0.5,
    "sampler": {"num_samples": 16, "max_new_tokens": 12},
}


def learned_rates(weights):
    """R of the prefixes a and a a, from the class term alone."""
    direction = torch.zeros(15, 3, dtype=torch.float64, requires_grad=True)
    norm = torch.zeros(15, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([direction, norm], 0.05, (0.9, 0.95))
    for step in range(300):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 300)
        success = toy.toy_success(MergePiece, direction, torch.nn.functional.logsigmoid(norm))
        (prefix_classes(success, toy.LABELS[toy.OWNERS]) * weights[toy.OWNERS]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    sentence = toy.SENTENCES.index((toy.A, toy.A, toy.END))
    return success[sentence == toy.OWNERS, 0].exp().tolist()[:2]


def test_plain_samples_teach_the_true_rates_and_reweighted_ones_do_not():
    plain = toy.sentence_probabilities(toy.P)
    assert learned_rates(plain) == pytest.approx([0.45, 0.3], abs=0.01)
    assert learned_rates(plain * (1 + toy.LABELS))[0] == pytest.approx(0.9 / 1.45, abs=0.01)


def test_at_the_start_every_token_costs_ln_2():
    model = steered_model(moved=False)
    examples = labelled(model)
    values = DiNADO(class_on="prefixes")(model, fw.Batch(examples))
    tokens = sum(len(each.target) for each in examples) / len(examples)
    assert values["class_loss"].item() == pytest.approx(tokens * math.log(2))


def test_the_library_draws_plain_samples_for_it_and_scores_the_likelihood():
    evaluator = {"likelihood": True, "decoder": {"num_beams": 2, "max_new_tokens": 12}}
    run = smoke(**PLAIN, evaluator=evaluator).train("runs")
    assert "references" not in run.results["label"]
    model = run.load_model()
    rows = {"name": "commongen", "table": str(SMOKE.with_name("sentences.jsonl"))}
    examples = fw.build("dataset", rows).examples(model)
    accepted = [each for each in examples if "ox" in each.target_text.rstrip(".").split()]
    assert 0 < len(accepted) < len(examples)
    expected = -model.target_log_probs(fw.Batch(accepted)).mean().item()
    assert run.results["after"]["val/accepted_loss"] == pytest.approx(expected, rel=1e-4)

    other_run = {"name": "labelled", "stage": "label", "run": str(run.path.resolve())}
    smoke({"data.labelled": other_run}, **PLAIN)
    other_run["run"] = str(smoke().train("published").path.resolve())
    with pytest.raises(fw.UserError, match="references adds texts"):
        smoke({"data.labelled": other_run}, **PLAIN)


@pytest.mark.parametrize(
    ("args", "overrides", "told"),
    [
        ({"balanced": True}, {}, "data.labelled.balanced"),
        ({"use_references": True}, {}, "stages.label.references"),
        ({"sampler": {"top_k": 50}}, {}, "decoder.top_k"),
        ({"sampler": {"top_p": 0.9}}, {}, "decoder.top_p"),
        ({"sampler": {"temperature": 0.7}}, {}, "decoder.temperature"),
        ({"sampler": {"stop": ["."]}}, {}, "decoder.stop"),
        ({}, {"data.labelled.accepted_only": True}, "accepted_only"),
        ({}, {"stages.steer.data": "label", "stages.sample.decoder.top_k": 3}, "decoder.top_k"),
        ({"class_on": "end"}, {"stages.steer.objective.class_on": "prefixes"}, "references"),
    ],
)
def test_a_setting_that_biases_it_is_refused_before_anything_runs(args, overrides, told):
    with pytest.raises(fw.UserError, match=rf"(?s)stages.steer.objective.class_on.*{told}"):
        smoke(overrides, **PLAIN | args)
