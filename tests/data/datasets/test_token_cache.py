from pathlib import Path

import pytest

import fw
from fw.core import TextFormat
from fw.data.datasets import token_cache
from tests import toys  # noqa: F401 (registers its components)
from tests.helpers import assert_same_run, experiment, interrupt, tiny_model, train, write_rows

TABLE = {"name": "table", "path": "train.csv", "prompt": "{question} é", "target": " {answer}"}
DATA = [
    TABLE | {"max_length": 12, "domain": "{answer}"},
    {"name": "text", "path": "train.csv", "max_length": 8},
    {"name": "concat", "parts": [TABLE, TABLE | {"limit": 3}]},
]


@pytest.fixture
def large(monkeypatch):
    """Makes the small table count as a large one."""
    monkeypatch.setattr(token_cache, "IN_MEMORY", 10)
    monkeypatch.setattr(token_cache, "_AT_ONCE", 4)


def examples(config=TABLE, model=None):
    return fw.build("dataset", config).examples(model or tiny_model())


def entries():
    return sorted(Path(".cache").glob("tokens/*/records"))


@pytest.mark.parametrize("config", DATA, ids=lambda config: config["name"])
def test_the_cache_gives_the_same_examples_without_tokenising_again(config, request, monkeypatch):
    expected = list(examples(config))
    request.getfixturevalue("large")
    assert list(examples(config)) == expected and len(entries()) == 1
    texts, tokenize = [], TextFormat.tokenize
    monkeypatch.setattr(TextFormat, "tokenize", lambda s, t: texts.extend(t) or tokenize(s, t))
    again = examples(config)
    assert (again[-1], again[2:5]) == (expected[-1], expected[2:5]) and len(texts) < 10


def test_the_key_follows_content_templates_and_tokens(large):
    examples()
    Path("train.csv").rename("moved.csv")
    examples(TABLE | {"path": "moved.csv"})
    assert len(entries()) == 1
    write_rows(Path("train.csv"), range(1, 23))
    grown = tiny_model()
    grown.add_tokens(["say"], special=False)
    examples(), examples(TABLE | {"prompt": "{question}"}), examples(model=grown)
    examples(model=tiny_model(prompt_prefix="x"))
    assert len(entries()) == 5


def test_a_damaged_or_unwritable_cache_changes_nothing(large, monkeypatch, messages):
    expected = list(examples())
    entries()[0].write_bytes(entries()[0].read_bytes()[::-1])
    assert list(examples()) == expected
    monkeypatch.setenv("FW_CACHE", "val.csv")
    assert examples() == expected and "Cannot cache tokens" in messages.text


def test_a_late_mistake_is_reported_and_leaves_no_entry(large):
    Path("train.csv").write_text(Path("train.csv").read_text() + "last,\n")
    with pytest.raises(fw.UserError, match=r"train\.csv:24 has an empty target"):
        examples()
    assert not entries()


def test_a_run_resumes_from_the_cache(request):
    unbroken = train(experiment(), "unbroken")
    request.getfixturevalue("large")
    interrupt(experiment(), 4)
    assert_same_run(train(experiment()), unbroken)
    assert entries()
