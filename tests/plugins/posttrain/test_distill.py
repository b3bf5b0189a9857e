from pathlib import Path

import pytest
import torch
import transformers

import fw
from fw.models.heads import logit_pieces
from tests.plugins.posttrain.oracles import RATE, saved_model, with_fw
from tests.support.helpers import (
    LLAMA,
    final_weights,
    load_plain,
    model_config,
    plain_logits,
    plain_loss,
    train,
)

ROWS = {
    "name": "table",
    "path": "train.csv",
    "prompt": "{question} =",
    "target": " {answer}",
    "limit": 4,
}


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize(("kl", "beta"), [("forward", 0), ("reverse", 1)])
def test_loss_and_gradient_are_those_of_trl(kl, beta, in_pieces, monkeypatch):
    from trl.experimental.gkd import GKDTrainer

    if in_pieces:
        monkeypatch.setattr(logit_pieces, "PIECE_ELEMENTS", 257 * 5)
    objective = {"name": "distill", "teacher": saved_model("teacher", seed=1), "kl": kl}
    objective |= {"temperature": 2, "likelihood_weight": 0.3}
    run = with_fw(saved_model(), ROWS, objective=objective, batch_size=4, micro_batch_size=3)
    batch = fw.Batch(fw.build("dataset", ROWS).examples(run.load_model()))
    student = load_plain("base")
    logits = [plain_logits(each, batch)[None] for each in (student, load_plain("teacher"))]
    expected = GKDTrainer.generalized_jsd_loss(*logits, batch.targets[None], beta, temperature=2)
    assert run.metrics[0]["train/kl"] == pytest.approx(expected.item(), rel=1e-4)
    (expected + 0.3 * plain_loss(student, batch.examples)).backward()
    stepped = {f"network.{n}": p.detach() - RATE * p.grad for n, p in student.named_parameters()}
    torch.testing.assert_close(final_weights(run), stepped, rtol=0, atol=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_with_a_decoder_the_loss_is_on_the_students_own_outputs(precision):
    decoder = {"name": "greedy", "max_new_tokens": 3}
    objective = {"name": "distill", "teacher": saved_model("teacher", seed=1), "decoder": decoder}
    config = {
        "precision": precision,
        "model": saved_model(),
        "data": {"train": ROWS | {"target": ""}},
    }
    config["train"] = {"objective": objective, "max_steps": 1, "batch_size": 4}
    run = fw.Experiment(config | {"device": "cpu"}).train("runs")
    student, teacher, losses = load_plain("base"), load_plain("teacher"), []
    for each in fw.build("dataset", ROWS).examples(run.load_model()):
        written = student.generate(torch.tensor([each.prompt]), max_new_tokens=3)
        batch = fw.Batch([fw.Example(each.prompt, written[0, len(each.prompt) :].tolist())])
        ours, theirs = (
            torch.distributions.Categorical(logits=plain_logits(n, batch))
            for n in (student, teacher)
        )
        losses.append(torch.distributions.kl_divergence(theirs, ours).mean().item())
    tolerance = 1e-4 if precision == "fp32" else 0.1
    assert run.metrics[0]["train/loss"] == pytest.approx(sum(losses) / 4, rel=tolerance)
    after = final_weights(run)
    assert not any(after[f"network.{n}"].equal(p) for n, p in student.named_parameters())


def test_a_teachers_spare_rows_are_left_out():
    saved_model()
    network = load_plain("base")
    network.resize_token_embeddings(264)
    saved_model("teacher")
    network.save_pretrained("teacher")
    objective = {"name": "distill", "teacher": {"name": "causal_lm", "pretrained": "./teacher"}}
    run = with_fw({"name": "causal_lm", "pretrained": "./base"}, ROWS, objective=objective)
    assert run.metrics[0]["train/loss"] == pytest.approx(0, abs=1e-6)


def test_a_teacher_with_other_tokens_is_refused_before_any_stage_trains():
    objective = {"name": "distill", "teacher": saved_model("teacher")}
    stages = [
        {"id": "first", "max_steps": 1},
        {"id": "tokens", "name": "add_tokens", "tokens": ["<new>"]},
        {"id": "distill", "max_steps": 1, "objective": objective},
    ]
    config = {"model": model_config(), "data": {"train": ROWS}, "stages": stages}
    with pytest.raises(
        fw.UserError, match=r"distill.objective.teacher: it has other tokens.*<new>"
    ):
        fw.Experiment(config, "run").train("runs")
    assert not list(Path("runs").glob("run/stages/first/checkpoints/*"))


def test_a_teacher_with_too_few_positions_is_refused():
    teacher = {"name": "causal_lm", "config": LLAMA | {"max_position_embeddings": 9}}
    with pytest.raises(fw.UserError, match=r"train.csv:2 has 10 tokens, and the teacher only 9"):
        with_fw(model_config(), ROWS, objective={"name": "distill", "teacher": teacher})


CLASSIFIER = model_config("llama") | {"name": "classifier", "labels": ["a", "b"]}


@pytest.mark.parametrize(
    ("teacher", "data", "message"),
    [
        (model_config(prompt_prefix="Hint: "), ROWS, "teacher.prompt_prefix: it reads the very"),
        (model_config(), ROWS | {"target": ""}, "prompts alone"),
    ],
)
def test_what_could_only_mislead_is_refused(teacher, data, message):
    with pytest.raises(fw.UserError, match=message):
        with_fw(model_config(), data, objective={"name": "distill", "teacher": teacher})


def test_a_classifier_learns_a_teachers_classes():
    data = ROWS | {"target": "", "label": "a"}
    teacher = CLASSIFIER | {"config": LLAMA | {"initializer_range": 0.3}}
    train({"model": teacher, "data": {"train": data}, "train": {"max_steps": 1}}, "teacher")
    objective = {"name": "distill", "teacher": {"name": "saved", "run": "runs/teacher"}}
    with pytest.raises(fw.UserError, match="it predicts the classes"):
        with_fw(model_config(), ROWS, objective=objective)
    first, *_, last = with_fw(
        CLASSIFIER, data, objective=objective, max_steps=4, optimizer={"lr": 3e-4}
    ).metrics
    assert last["train/kl"] < first["train/kl"]


@pytest.mark.parametrize("kl", ["forward", "reverse"])
def test_where_the_teacher_stops_the_student_learns_its_own_end(kl):
    teacher, own_end = saved_model("teacher", seed=1), 7
    settings = transformers.GenerationConfig.from_pretrained("teacher")
    settings.eos_token_id = own_end
    settings.save_pretrained("teacher")
    objective = {"name": "distill", "teacher": teacher, "kl": kl}
    run = with_fw(saved_model(), ROWS, objective=objective, batch_size=4)
    model = run.load_model()
    batch = fw.Batch(fw.build("dataset", ROWS).examples(model))
    student, taught = (plain_logits(load_plain(n), batch).softmax(-1) for n in ("base", "teacher"))
    taught, least = taught.detach(), taught.detach().amin(-1)
    taught[:, model.text.end] += taught[:, own_end]
    taught[:, own_end] = least
    taught /= taught.sum(-1, keepdim=True)
    first, second = (taught, student) if kl == "forward" else (student, taught)
    expected = (first * (first / second).log()).sum(-1).mean()
    assert run.metrics[0]["train/kl"] == pytest.approx(expected.item(), rel=1e-4)


def test_a_student_may_sample_a_spare_row_that_the_teacher_lacks():
    student = model_config("llama") | {"config": LLAMA | {"vocab_size": 2000}}
    decoder = {"name": "sample", "max_new_tokens": 8}
    objective = {"name": "distill", "teacher": saved_model("teacher"), "decoder": decoder}
    assert with_fw(student, ROWS, objective=objective, batch_size=4).metrics[0]["train/kl"] > 0
