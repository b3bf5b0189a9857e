import json
from pathlib import Path

import pytest
import seqeval.metrics
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import fw
from fw.evaluation.metrics.entities import entity_f1
from tests.models.encoders import built, labelled, pretrained
from tests.support.helpers import ROOT, gradients, train

AUTO = transformers.AutoModelForTokenClassification
TAGS = st.sampled_from(["O", *(f"{part}-{kind}" for part in "BIES" for kind in ("A", "B-C"))])


def experiment(path, **data):
    conll = {"name": "conll", "path": str(path), **data}
    return {
        "device": "cpu",
        "model": {"name": "tagger", "pretrained": pretrained(), "adapter": "lora"},
        "data": {"train": conll, "val": conll},
        "train": {"max_steps": 12, "batch_size": 4, "optimizer": {"lr": 1e-2}},
    }


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.lists(st.tuples(TAGS, TAGS), min_size=1, max_size=8), min_size=1, max_size=5))
def test_entity_f1_is_that_of_seqeval(sentences):
    truth, ours = ([[pair[side] for pair in each] for each in sentences] for side in (0, 1))
    assert entity_f1(ours, truth) == pytest.approx(seqeval.metrics.f1_score(truth, ours))


@pytest.mark.parametrize("family", ["bert", "roberta", "mpnet", "llama"])
def test_loss_and_gradients_are_those_of_transformers_on_first_pieces(family):
    folder = pretrained(family, AUTO, num_labels=2)
    model, plain = built("tagger", folder), AUTO.from_pretrained(folder).eval()
    sentences, tags = [["the", "dog", "sat."], ["Oslo"]], [[0, 1, 1], [1]]
    names = [[f"LABEL_{tag}" for tag in each] for each in tags]
    loss = fw.build("objective", "likelihood")(model, fw.Batch(labelled(model, names, sentences)))[
        "loss"
    ]
    loss.backward()
    inputs = model.text.tokenizer(
        sentences, is_split_into_words=True, padding=True, return_tensors="pt"
    )
    labels = torch.full_like(inputs["input_ids"], -100)
    for row, own in enumerate(tags):
        for word, tag in enumerate(own):
            labels[row, inputs.word_ids(row).index(word)] = tag
    expected = plain(**inputs, labels=labels).loss
    expected.backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model.network), gradients(plain), atol=2e-5, rtol=1e-3)


def test_it_is_scored_by_entities_predicts_and_exports():
    file = ROOT / "experiments/tagging/sentences.iob2"
    run = train(experiment(file))
    [saved] = run.path.glob("stages/train/predictions/*")
    rows = [json.loads(line) for line in saved.read_text().splitlines()]
    truth, ours = ([row[key] for row in rows] for key in ("reference", "output"))
    assert (
        0
        < run.results["train"]["val/f1"]
        == pytest.approx(100 * seqeval.metrics.f1_score(truth, ours))
    )
    Path("eng.testb").write_bytes(file.read_bytes())
    assert [row["label"] for row in fw.predict(run, Path("eng.testb"))] == ours
    Path("lines.txt").write_text("a cat b\n")
    [row] = fw.predict(run, Path("lines.txt"))
    assert row["words"] == ["a", "cat", "b"]
    piped = transformers.pipeline(
        "token-classification", str(fw.export(run, "out")), ignore_labels=[]
    )
    assert [each["entity"] for each in piped("a cat b")] == row["label"]
    assert (fw.export(run, "adapter", format="peft") / "adapter_model.safetensors").exists()


def test_a_word_may_begin_with_a_hash_or_have_no_token(messages):
    Path("a.conllu").write_text(
        "# text = x\n1\t#cat\tB-X\n2\t\u200b\tO\n3\tb\tO\n\n# id = 2\n1\t#\tO\n"
    )
    model = built("tagger", pretrained(), labels=["O", "B-X"])
    examples = fw.build(
        "dataset", {"name": "conll", "path": "a.conllu", "word_column": 1}
    ).examples(model)
    assert [(each.labels, each.positions) for each in examples] == [
        ((1, 0, 0), (1, 3, 4)),
        ((0,), (1,)),
    ]
    assert "a.conllu:2: the tokenizer drops" in messages.text


@pytest.mark.parametrize(
    ("name", "content", "data", "message"),
    [
        ("a.iob2", "a O\nb B-X\n\nc\nd O\n", {}, "a.iob2:4 has 1 columns"),
        ("a.iob2", "a O\n\nbbbbbb B-X\n", {"max_length": 5}, "a.iob2:3 has 8 tokens"),
        (
            "a.jsonl",
            '{"w": ["a"], "t": ["O"]}\n{"w": ["a", "b"], "t": ["X"]}\n',
            {"name": "table", "prompt": "{w}", "label": "{t}"},
            "a.jsonl:2 has 2 words and 1 tags",
        ),
    ],
)
def test_a_bad_sentence_is_named_with_its_line(name, content, data, message):
    Path(name).write_text(content)
    with pytest.raises(fw.UserError, match=message):
        train(experiment(name, **data))
