import json
import random
from pathlib import Path

import pytest
import seqeval.metrics
import sklearn.metrics
import torch
import transformers

import fw
from fw.evaluation.metrics.entities import entity_counts, entity_scheme
from tests.models.encoders import built, labelled, pretrained
from tests.support.helpers import ROOT, gradients, train

AUTO = transformers.AutoModelForTokenClassification
SCHEMES = {
    "IO": ("I", "{part}-{kind}"),
    "IOB": ("BI", "{part}-{kind}"),
    "IOE": ("IE", "{part}-{kind}"),
    "BIOES": ("BIES", "{part}-{kind}"),
    "BILOU": ("BILU", "{part}-{kind}"),
    "BMES": ("BMES", "{part}-{kind}"),
    "BMEWO": ("BMEW", "{part}_{kind}"),
    "suffixes": ("BI", "{kind}-{part}"),
    "lower case": ("bi", "{part}-{kind}"),
    "no types": ("BMES", "{part}"),
}
AS_SEQEVAL = str.maketrans("LUMWbi", "ESISBI")


def experiment(path, **data):
    conll = {"name": "conll", "path": str(path), **data}
    return {
        "device": "cpu",
        "model": {"name": "tagger", "pretrained": pretrained(), "adapter": "lora"},
        "data": {"train": conll, "val": conll},
        "train": {"max_steps": 12, "batch_size": 4, "optimizer": {"lr": 1e-2}},
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SCHEMES)
def test_entity_f1_is_that_of_seqeval(name):
    parts, form = SCHEMES[name]
    kinds = ("A", "X-C") if "kind" in form else ("A",)
    usual = {"O": "O"} | {
        form.format(part=part, kind=kind): f"{part.translate(AS_SEQEVAL)}-{kind}"
        for part in parts
        for kind in kinds
    }
    scheme, draw = entity_scheme([*usual, "X"]), random.Random(0)
    for _ in range(200):
        truth, ours = ([draw.choices([*usual], k=size) for size in (1, 4, 9)] for _ in range(2))
        right, both = map(sum, zip(*entity_counts(ours, truth, scheme), strict=True))
        renamed = ([[usual[tag] for tag in row] for row in each] for each in (truth, ours))
        assert 2 * right / both == pytest.approx(seqeval.metrics.f1_score(*renamed))


@pytest.mark.parametrize(
    "tags",
    [
        "NN VB -LRB- IN",
        "0 1 2",
        "N O S L M E U V A R D P",
        "L U O",
        "O COMMA PERIOD",
        "NOUN-S NOUN-P VERB-S VERB-P",
        "n-s-- v3s-- l-s-- i---- a-p-- d----",
    ],
)
def test_other_tags_mark_no_entities(tags):
    assert not entity_scheme(tags.split())


def tagged(name, *sentences):
    Path(name).write_text("\n".join("".join(f"a {t}\n" for t in s.split()) for s in sentences))
    return name


@pytest.mark.parametrize("key", ["train", "val"])
@pytest.mark.parametrize("stray", ["PER", "b-PER", "0"])
def test_a_stray_tag_is_refused_before_training(key, stray):
    config = experiment(tagged("good.iob2", "O B-PER I-PER"))
    config["model"]["labels"] = ["O", "B-PER", "I-PER", stray]
    config["data"][key] = {"name": "conll", "path": tagged("bad.iob2", "O B-PER", f"O {stray}")}
    with pytest.raises(fw.UserError, match=f'bad.iob2:4 has the tag "{stray}".*entities: false'):
        train(config)
    assert not list(Path().glob("runs/*/stages/*/checkpoints/*"))


@pytest.mark.parametrize(
    ("tags", "entities", "name"),
    [
        ("NOUN VERB VERB", None, "word_f1"),
        ("O B-PER PER", False, "word_f1"),
        ("PER O LOC LOC", True, "f1"),
    ],
)
def test_the_score_over_words_has_a_name_of_its_own(tags, entities, name):
    config = experiment(tagged("a.iob2", tags))
    config["train"]["evaluators"] = [{"name": "classification", "entities": entities}]
    run = train(config)
    [saved] = run.path.glob("stages/train/predictions/*")
    truth, ours = (json.loads(saved.read_text())[key] for key in ("reference", "output"))
    if entities:
        as_io = ([[tag if tag == "O" else f"I-{tag}" for tag in row]] for row in (truth, ours))
        expected = seqeval.metrics.f1_score(*as_io)
    else:
        expected = sklearn.metrics.f1_score(truth, ours, average="macro")
    scores = {key: value for key, value in run.results["train"].items() if "f1" in key}
    assert scores == {f"val/{name}": pytest.approx(100 * expected)}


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
