import json
from pathlib import Path

import pytest
import torch
import transformers

import fw
from fw_dinado.judging import Sample, ask, judge
from fw_dinado.words import covered
from tests.support.helpers import tiny_model

CPU = torch.device("cpu")
SHORT = {"name": "length", "max": 2}
DOG = {"name": "words", "required": ["dog"]}


@pytest.mark.parametrize(
    ("oracle", "accepted", "rejected"),
    [
        ("concepts", "The CATS stood up.", "A category stood."),
        (DOG, "Dog, sit!", "dogs sit"),
        (DOG | {"inflect": True}, "dogs sit", "a dogma"),
        ({"name": "words", "banned": ["ice cream", "café"]}, "cream on ice", "Ice-cream"),
        ({"name": "words", "banned": ["café"]}, "caf", "CAFÉ"),
        ({"name": "regex", "pattern": r"\d"}, "room 7 is free", "no room"),
        ({"name": "regex", "pattern": "a+", "whole": True, "ignore_case": True}, "aA", "ab"),
        ({"name": "length", "min": 2, "max": 2}, "two words", "one"),
        ({"name": "length", "max": 3, "unit": "characters"}, "abc", "abcd"),
        ({"name": "all_of", "oracles": [SHORT, DOG]}, "a dog", "a big dog"),
        ({"name": "any_of", "oracles": [SHORT, DOG]}, "a big dog", "a big cat"),
        ({"name": "not", "oracle": {"name": "any_of", "oracles": [DOG]}}, "a cat", "a dog"),
    ],
)
def test_each_oracle_alone_and_in_a_batch(oracle, accepted, rejected):
    built, prompt = fw.build("oracle", oracle), "cat stand ="
    assert (built(prompt, accepted), built(prompt, rejected)) == (True, False)
    assert ask(built, [prompt] * 3, [rejected, accepted, rejected], CPU) == [False, True, False]


@pytest.mark.parametrize(
    ("oracle", "message"),
    [
        ("words", "required words"),
        ({"name": "words", "banned": ["c++"]}, "use 'regex'"),
        ({"name": "regex", "pattern": "("}, "oracle.pattern: this is no regular"),
        ({"name": "length", "min": 3, "max": 2}, "max at least min"),
        ({"name": "all_of", "oracles": []}, "at least one"),
    ],
)
def test_a_bad_oracle_is_refused(oracle, message):
    with pytest.raises(fw.UserError, match=message):
        fw.build("oracle", oracle)


def test_an_answer_that_is_no_boolean_names_its_sample():
    samples = [Sample("p", "yes", "row 1"), Sample("p", " odd ", "row 2")]
    with pytest.raises(fw.UserError, match=r"row 2 \(prompt 'p', text 'odd'\).*not None"):
        judge(lambda prompt, text: True if text == "yes" else None, samples, CPU)


@pytest.mark.slow
def test_the_classifier_agrees_with_the_transformers_pipeline():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["What a wonderful day it has been for all of us.", "Dull.", "It is a chair."]
    results = transformers.pipeline("text-classification", name, device="cpu")(texts, top_k=None)
    scores = [next(r["score"] for r in each if r["label"] == "POSITIVE") for each in results]
    config = {"name": "classifier", "pretrained": name, "label": "POSITIVE"}
    assert ask(fw.build("oracle", config), [""] * 2, texts[:2], CPU) == [True, False]
    for margin in (-1e-4, 1e-4):
        oracle = fw.build("oracle", config | {"threshold": scores[2] + margin})
        assert ask(oracle, [""] * 3, texts, CPU)[2] == (margin < 0)
    with pytest.raises(fw.UserError, match='Did you mean "POSITIVE"'):
        fw.build("oracle", config | {"label": "positive"})
    with pytest.raises(fw.UserError, match="the classifier takes 512"):
        oracle("", "word " * 600)


def test_a_model_without_a_classification_head_is_refused():
    tiny_model().export(Path("plain"))
    with pytest.raises(fw.UserError, match="no trained classification head"):
        fw.build("oracle", {"name": "classifier", "pretrained": "plain", "label": "LABEL_0"})


def commongen(**config):
    return fw.build("dataset", {"name": "commongen", **config})


def test_the_real_files_have_their_known_counts(real_data):
    folder = real_data / "commongen"
    dev = commongen(
        concepts=folder / "common_gen-keys-dev.txt", references=folder / "common_gen-ref-dev.txt"
    ).pairs
    found = [covered(*pair) for pair in dev]
    assert (sum(map(all, found)), len(found), len(dict(dev))) == (3979, 4018, 993)
    assert (sum(map(sum, found)), sum(map(len, found))) == (15272, 15315)
    train = commongen(concepts=folder / "train_src.txt", sentences=folder / "train_trg.txt").pairs
    assert (sum(all(covered(*pair)) for pair in train), len(train)) == (66232, 67389)
    assert len(commongen(concepts=folder / "common_gen-keys-test.txt").pairs) == 1497


def test_every_layout_gives_the_same_sequences():
    import datasets

    rows = [(["dog", "run"], " A dog runs. "), (["dog", "run"], "Dogs ran."), (["cat"], "A cat.")]
    table = [{"concepts": concepts, "target": target} for concepts, target in rows]
    Path("rows.json").write_text(json.dumps(table))
    datasets.Dataset.from_list(table).save_to_disk("saved")
    datasets.Dataset.from_list(table).to_csv("rows.csv")
    Path("src").write_bytes(b"dog run\r\ndog  run\r\ncat")
    Path("trg").write_text("\n".join(target for _, target in rows))
    Path("keys").write_text("dog run\ncat\n")
    Path("refs").write_text("A dog runs.\nDogs ran.\n\nA cat.\n\n")
    model = tiny_model(prompt_prefix="<|endoftext|> ")

    def shown(**config):
        examples = commongen(**config).examples(model)
        return [(model.text.decode(e.prompt), model.text.decode(e.target)) for e in examples]

    expected = shown(concepts="src", sentences="trg")
    assert expected[0] == ("<|endoftext|> dog run =", " A dog runs.<|endoftext|>")
    assert shown(concepts="keys", references="refs") == expected
    assert shown(table="rows.json") == shown(table="rows.csv") == shown(hub="saved") == expected
    assert shown(table="rows.json", limit=1) == expected[:2]
    assert shown(table="rows.json", conditional=False)[2] == ("<|endoftext|>", expected[2][1])
    with pytest.raises(fw.UserError, match=r"keys has 2 lines, but .*trg has 3 lines"):
        shown(concepts="keys", sentences="trg")
    with pytest.raises(fw.UserError, match="refs:3 is blank"):
        shown(concepts="keys", sentences="refs")
    with pytest.raises(fw.UserError, match=r'train\.csv:2 has no column "concepts"'):
        shown(table="train.csv")


def test_an_empty_target_among_full_ones_is_named():
    Path("rows.csv").write_text("concepts,target\ndog run,A dog runs.\ncat sit,\n")
    with pytest.raises(fw.UserError, match=r"rows.csv:3 has an empty target"):
        commongen(table="rows.csv")
