import json
import subprocess
from pathlib import Path

import peft
import pytest
import scipy.stats
import sklearn.metrics
import torch
import transformers

import fw
from fw.cli import main
from tests.models.encoders import (
    FAMILIES,
    TEXTS,
    built,
    experiment,
    labelled,
    pretrained,
    write_labelled,
)
from tests.support import toys  # noqa: F401
from tests.support.helpers import FW, assert_same_run, gradients, interrupt, train

AUTO = transformers.AutoModelForSequenceClassification
PACKED = {"bert", "roberta", "electra", "distilbert", "gpt2", "llama", "modernbert"}


def predictions(run, name="val"):
    file = sorted(run.path.glob(f"stages/*/predictions/{name}-*"))[-1]
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("long", [False, True])
def test_loss_and_gradients_are_those_of_transformers_on_single_pairs(family, long):
    folder = pretrained(family, AUTO, num_labels=3)
    model, plain = built("classifier", folder), AUTO.from_pretrained(folder).eval()
    assert model.packed == (family in PACKED)
    pairs = ["x y", "z" * (45 if long else 2), "the cat", "b"]
    batch = fw.Batch(labelled(model, ["LABEL_0", "LABEL_2", "LABEL_1", "LABEL_2"], pairs=pairs))
    loss = fw.build("objective", "likelihood")(model, batch)["loss"]
    loss.backward()
    rows = zip(TEXTS, pairs, batch.targets, strict=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = (
        sum(plain(**tokenizer(a, b, return_tensors="pt"), labels=y[None]).loss for a, b, y in rows)
        / 4
    )
    expected.backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model.network), gradients(plain), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("length", [3, 60])
def test_attention_with_dropout_sees_no_padding(length):
    tiny = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 1e-9}
    model = built("classifier", pretrained(**tiny), labels=["a", "b"])
    batch = fw.Batch(labelled(model, "abab", [*TEXTS[:3], "x" * length]))
    torch.testing.assert_close(model.train()(batch), model.eval()(batch))


def test_it_reads_its_labels_learns_and_is_scored_as_by_scikit_learn():
    run = train(experiment({"pretrained": pretrained()}, max_steps=20))
    assert run.load_model().labels == ["city", "food", "pet"]
    assert run.results["train"]["val/accuracy"] == 100
    run = train(experiment({"pretrained": pretrained()}, max_steps=1), "short")
    truth, ours = zip(*((row["reference"], row["output"]) for row in predictions(run)), strict=True)
    scores = run.results["train"]
    assert scores["val/accuracy"] == pytest.approx(
        100 * sklearn.metrics.accuracy_score(truth, ours)
    )
    assert 0 < scores["val/f1"] < 100
    assert scores["val/f1"] == pytest.approx(
        100 * sklearn.metrics.f1_score(truth, ours, average="macro")
    )
    assert fw.evaluate(run) == pytest.approx(scores)


def test_a_regression_has_squared_error_and_correlations():
    run = train(experiment({"pretrained": pretrained(), "regression": True}, {"label": "{size}"}))
    truth, ours = zip(*((row["reference"], row["output"]) for row in predictions(run)), strict=True)
    scores = run.results["train"]
    assert scores["val/loss"] == pytest.approx(
        sklearn.metrics.mean_squared_error(truth, ours), rel=1e-5
    )
    assert scores["val/pearson"] == pytest.approx(scipy.stats.pearsonr(truth, ours).statistic)
    assert scores["val/spearman"] == pytest.approx(scipy.stats.spearmanr(truth, ours).statistic)
    [result] = transformers.pipeline("text-classification", str(fw.export(run, "out")))("the cat 0")
    assert result["score"] == pytest.approx(ours[0], abs=1e-5)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "gpt2"])
def test_lora_trains_the_head_resumes_and_exports(family):
    config = experiment({"pretrained": pretrained(family), "adapter": "lora"})
    run = train(config)
    interrupt(config, 6, name="resumed")
    assert_same_run(train(config, "resumed"), run)
    ours = fw.predict(run, TEXTS)
    piped = transformers.pipeline("text-classification", str(fw.export(run, "merged")))(
        TEXTS, batch_size=2
    )
    assert [row["label"] for row in piped] == [row["label"] for row in ours]
    assert [row["score"] for row in piped] == pytest.approx(
        [row["score"] for row in ours], abs=1e-5
    )
    folder = fw.export(run, "adapter", format="peft")
    loaded = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS[1], return_tensors="pt")
    assert loaded(**tokens).logits.softmax(-1).max().item() == pytest.approx(
        ours[1]["score"], abs=1e-5
    )
    assert fw.predict(fw.export(run, "own", format="fw"), TEXTS) == ours


def test_new_tokens_and_half_weights_reach_an_export():
    config = experiment({"pretrained": pretrained(), "adapter": "lora", "dtype": "bf16"})
    tokens = {"id": "tokens", "name": "add_tokens", "tokens": ["oslo"]}
    run = train(config | {"train": None, "stages": [tokens, config["train"]]})
    assert run.load_model().network.get_input_embeddings().weight.dtype == torch.bfloat16
    [ours] = fw.predict(run, ["oslo 1"])
    [piped] = transformers.pipeline("text-classification", str(fw.export(run, "out")))("oslo 1")
    assert piped["score"] == pytest.approx(ours["score"], abs=1e-4)


def test_a_trained_head_is_kept_for_its_own_classes_only(messages):
    names = {0: "pet", 1: "food", 2: "city", 3: "other"}
    folder = pretrained(auto=AUTO, id2label=names)
    head = AUTO.from_pretrained(folder).classifier.weight
    kept = train(experiment({"pretrained": folder}, trainable=["embeddings"])).load_model()
    assert kept.labels == list(names.values()) and kept.network.classifier.weight.equal(head)
    assert built("classifier", folder, labels=["city", "pet"]).network.classifier.weight.equal(
        head[[2, 0]]
    )
    assert built("classifier", folder, labels=[0, 1, 2, 3]).network.classifier.weight.equal(head)
    assert "a new one" not in messages.text
    with pytest.raises(fw.UserError, match=r"never been trained in network.classifier.weight"):
        built("classifier", folder, labels=["a", "b", "c", "d"]).export(Path("out"))
    assert "a new one takes its place" in messages.text


def test_numbers_count_among_named_classes_only_in_a_given_order():
    folder = pretrained(auto=AUTO, id2label={0: "yes", 1: "no"})
    config = experiment({"pretrained": folder}, max_steps=1)
    write_labelled("train.csv", ["0", "1"])
    write_labelled("val.csv", ["1.0", "no"], count=2)
    scoring = config | {"train": {"name": "evaluate", "evaluators": ["classification"]}}
    for each, origin in ((config, "train.csv:2"), (scoring, "val.csv:2")):
        with pytest.raises(fw.UserError, match=f"{origin} has the label .* the model's labels"):
            train(each)
    run = train(config | {"model": config["model"] | {"labels": ["no", "yes"]}})
    assert [row["reference"] for row in predictions(run)] == ["yes", "no"]
    scores = fw.evaluate(fw.export(run, "out"), config["data"]["val"])
    assert scores["val/loss"] == pytest.approx(run.results["train"]["val/loss"])
    write_labelled("train.csv", ["yes"])
    with pytest.raises(fw.UserError, match='every label is "yes"'):
        train(config, "single")


def test_numbers_are_refused_among_sorted_classes_and_taken_by_an_unnamed_head():
    config = experiment({"pretrained": pretrained()}, max_steps=1)
    write_labelled("val.csv", ["0", "1"])
    with pytest.raises(fw.UserError, match=r"val.csv:2 has the label 0.* city, food, pet"):
        train(config)
    write_labelled("train.csv", ["0", "1"])
    pretrained(auto=AUTO)
    assert train(config, "unnamed").load_model().labels == ["LABEL_0", "LABEL_1"]


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_trained_head_without_a_padding_token_reads_the_last_token(fast_path):
    folder = pretrained("llama", AUTO, num_labels=1, pad_token_id=None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, eos_token="[SEP]", pad_token=None
    )
    tokenizer.save_pretrained(folder)
    model = built("classifier", folder, regression=True, fast_path=fast_path)
    plain = AUTO.from_pretrained(folder)
    expected = [plain(torch.tensor([tokenizer(text).input_ids])).logits for text in TEXTS]
    torch.testing.assert_close(model(fw.Batch(labelled(model, "1234"))), torch.cat(expected))


def test_predict_cuts_a_text_only_on_request():
    folder, texts = pretrained(auto=AUTO), ["a", "x " * 80]
    with pytest.raises(fw.UserError, match=r"--max-length: 1 texts .* first row 2"):
        fw.predict(folder, texts)
    assert [row.get("cut") for row in fw.predict(folder, texts, max_length=72)] == [None, True]


def test_predict_reads_the_columns_of_training_and_keeps_every_cell():
    run = train(experiment({"pretrained": pretrained()}, {"pair": "{other}", "max_length": 9}))
    Path("new.jsonl").write_text(
        '{"other": "a", "text": "the cat 0", "label": 7}\n{"other": "a", "text": "xxxxxxxxx"}\n'
    )
    assert main(["predict", str(run.path), "--input", "new.jsonl", "--output", "out/p.jsonl"]) == 0
    first, second = map(json.loads, Path("out/p.jsonl").read_text().splitlines())
    saved = predictions(run)[0]
    assert first == {
        "other": "a",
        "text": "the cat 0",
        "original_label": 7,
        "label": saved["output"],
        "score": pytest.approx(saved["score"], abs=1e-6),
    }
    assert second["cut"] is True
    with pytest.raises(fw.UserError, match="other"):
        fw.predict(run, ["the cat"])


def test_generating_points_to_predict_and_the_report_has_the_confusions(capsys):
    run = train(experiment({"pretrained": pretrained()}, max_steps=1))
    assert main(["generate", str(run.path), "--prompt", "a"]) == 2
    assert "fw predict" in capsys.readouterr().err
    assert main(["report", "runs", "--out", "report.html"]) == 0
    row = next(row for row in predictions(run) if row["reference"] != row["output"])
    assert f'title="{row["reference"]} → {row["output"]}"' in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("file", "labels", "model", "message"),
    [
        ("val.csv", ["pet", "pets"], {}, r'val.csv:3 has the label "pets", which training never'),
        ("train.csv", ["pet"], {}, r'every label is "pet", from .*train.csv:2'),
        ("train.csv", ["1", "2.5"], {}, r"train.csv:3 has the label 2.5.* regression: true"),
        (
            "train.csv",
            ["pet", "hat"],
            {"labels": ["pet", "city", "food"]},
            r"train.csv:3 has the label",
        ),
        ("train.csv", ["1", "x"], {"regression": True}, r"train.csv:3 .* needs a number"),
    ],
)
def test_a_bad_label_is_named_with_its_line(file, labels, model, message):
    config = experiment({"pretrained": pretrained(), **model})
    write_labelled(file, labels)
    with pytest.raises(fw.UserError, match=message):
        train(config)


def test_check_shows_labels_and_estimate_runs():
    config = experiment({"pretrained": pretrained()}, {"weight": "{size}", "keep": ["other"]})
    shown = fw.Experiment(config).check(step=True)
    assert (
        "[CLS] the cat 0 [SEP] «pet»\n    weight: 0.0, other: 'a'" in shown and "3 classes" in shown
    )
    Path("exp.jsonnet").write_text(json.dumps(config))
    assert main(["estimate", "--config", "exp.jsonnet", "--gpus", "1"]) == 0


@pytest.mark.slow
def test_a_users_own_classifier_keeps_its_name():
    Path("own.py").write_text(
        "import fw\n"
        "@fw.register('model', 'classifier')\n"
        "def own(size: int):\n"
        "    raise fw.UserError(f'mine, of {size}')\n"
    )
    Path("exp.jsonnet").write_text(json.dumps(experiment({"size": 3})))
    command = [*FW, "check", "--config", "exp.jsonnet", "--plugin", "own.py"]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert "mine, of 3" in errors and errors.count('the model "classifier"') == 1
