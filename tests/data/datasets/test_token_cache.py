import hashlib
import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import fw
from fw.base import checksums
from fw.base.text_files import TextFile
from fw.cli import main
from fw.core import TextFormat
from fw.data import cached_arrays, cached_examples
from fw.data.datasets import token_cache
from fw.data.datasets.summary import summarize
from tests.support import toys  # noqa: F401 (registers its components)
from tests.support.helpers import (
    assert_same_run,
    experiment,
    interrupt,
    tiny_model,
    train,
    write_rows,
)

TABLE = {"name": "table", "path": "train.csv", "prompt": "{question} é", "target": " {answer}"}
DATA = [
    TABLE | {"max_length": 12, "domain": "{answer}"},
    {"name": "text", "path": "train.csv", "format": "text", "max_length": 8},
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
    assert (again[-1], again[2:5]) == (expected[-1], expected[2:5])
    assert len([text for text in texts if len(text) > 4]) < 10  # the shorter are probes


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


def test_a_few_long_documents_are_cached_and_not_read_again(monkeypatch, messages):
    Path("x.csv").write_text("Poems\ntext\n" + ("café " * 100 + "\n") * 3, encoding="utf-8")
    config, model = {"name": "text", "path": "x.csv", "column": "text"}, tiny_model()
    expected = examples(config, model)
    monkeypatch.setattr(token_cache, "IN_MEMORY_CHARACTERS", 600)
    messages.clear()
    assert list(examples(config, model)) == expected and len(entries()) == 1
    assert messages.text.count("is no row") == 1
    messages.clear()
    monkeypatch.delattr(TextFile, "binary")
    assert list(examples(config, model)) == expected
    assert "is no row" in messages.text and "3 of 3 documents" in messages.text


def test_a_remembered_checksum_does_not_outlive_a_change(monkeypatch):
    monkeypatch.setattr(checksums, "_MIN_BYTES", 1)
    monkeypatch.setattr(checksums, "_CLOCK_TICK", 0.05)
    file = Path("train.csv")
    first, before = checksums.files_sha256([file]), file.stat()
    with monkeypatch.context() as patch:
        patch.delattr(checksums, "file_sha256")
        assert checksums.files_sha256([file]) == first
    file.write_bytes(file.read_bytes()[::-1])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert checksums.files_sha256([file]) == [hashlib.sha256(file.read_bytes()).hexdigest()]


def test_a_plugin_s_examples_are_cached_whole():
    extra = {"label": 1, "spans": [(0, 2)], 3: {"a"}, "raw": b"\0", "odd": float("inf")}
    arrays = {"a": np.eye(2).T, "t": torch.ones(2).bfloat16(), "n": np.int8(3)}
    made = [
        fw.Example([1], [2, 3], "a", "é", extra=extra, task="t", between=[(1, (4,))], domain="d"),
        fw.Example([1], [2], extra=arrays),
    ]
    calls, model = [], tiny_model()

    def make():
        calls.append(1)
        return made

    for _ in range(2):
        first, second = stored = cached_examples(model, make, [Path("train.csv")], {"a": 1})
    assert first == made[0] and len(calls) == 1
    torch.testing.assert_close(second.extra, arrays)
    assert summarize(stored, model) == summarize(list(stored), model) == summarize(made, model)
    cached_examples(model, make, [Path("train.csv")], {"a": 2})
    made.append(fw.Example([1], [2], extra={"path": Path()}))
    with pytest.raises(fw.UserError, match="which the cache cannot"):
        cached_examples(model, make, [Path("val.csv")])
    assert len(calls) == 3 and len(entries()) == 2


def test_a_plugin_s_cache_follows_its_code():
    for token in (2, 30):
        Path("maker.py").write_text(f"import fw\ndef make(): yield fw.Example([1], [{token}])")
        spec = importlib.util.spec_from_file_location("maker", Path("maker.py").resolve())
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        with mock.patch.dict(sys.modules, maker=module):
            assert cached_examples(tiny_model(), module.make, [])[0].target == (token,)


def test_the_command_shows_and_prunes_only_what_fw_wrote(large, capsys):
    in_use = examples()
    cached_arrays("test", 1, lambda: {"a": np.zeros(2)})
    others = [Path(".cache/tokens/notes.txt"), Path(f".cache/downloads/{'0' * 64}/dev.csv")]
    for file in others:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    assert main(["cache"]) == 0
    assert "22 examples of" in capsys.readouterr().out and len(entries()) == 1
    os.utime(entries()[0].parent, (0, 0))
    assert main(["cache", "--prune", "--unused-days", "30"]) == 0
    assert not entries() and list(Path(".cache/test").iterdir()) and len(list(in_use)) == 22
    assert main(["cache", "--prune"]) == 0
    assert not list(Path(".cache/test").iterdir()) and all(map(Path.exists, others))
    assert main(["cache", "--prune", "--downloads"]) == 0
    assert list(map(Path.exists, others)) == [True, False]
