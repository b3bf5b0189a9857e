"""Lists, folders and globs of files, and choosing among their rows."""

import zipfile
from pathlib import Path

import fsspec
import pytest

import fw
from fw.data.datasets import shuffling
from tests.support.helpers import experiment, train


def targets(path, **more):
    config = {"name": "table", "path": path, "target": "{a}", **more}
    return [row.target for row in fw.build("dataset", config).source.first]


def documents(path, **more):
    return fw.build("dataset", {"name": "text", "path": path, **more}).source.first


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_a_list_a_folder_and_a_glob(messages, monkeypatch):
    files = {"p1.jsonl": '{"a": "second"}', "p0.csv": "a\nfirst", "deep/p2.tsv": "a\nthird"}
    write({f"data [1]/shards/{name}": text for name, text in files.items()})
    write({"data [1]/shards/README.md": "notes", "data [1]/shards/.p9.csv": "a\nhidden"})
    monkeypatch.setenv("FW_DATA", "data [1]")
    assert targets("shards/p*") == ["first", "second"] and "leaving out" not in messages.text
    assert targets("shards") == targets("shards/**/*p?.*") == ["third", "first", "second"]
    assert "leaving out 1 of its 4 files: README.md" in messages.text
    assert targets(["shards/p1.jsonl", "shards/deep"]) == ["second", "third"]
    with pytest.raises(fw.UserError, match=r'"shards/\*\.xlsx" matches no file'):
        targets("shards/*.xlsx")


@pytest.mark.parametrize("ending", ["gz", "bz2", "xz", "zst", "zip"])
def test_any_common_compression(ending):
    for name in (f"rows/x.jsonl.{ending}", f"texts/x.txt.{ending}"):
        with fsspec.open(name, "wt", compression="infer", auto_mkdir=True) as file:
            file.write('{"a": "text"}' if "jsonl" in name else "text")
    assert targets("rows") == documents("texts") == ["text"]
    file = Path(f"rows/x.jsonl.{ending}")
    file.write_bytes(file.read_bytes()[:14])
    with pytest.raises(fw.UserError, match="Is it damaged"):
        targets("rows")


def test_an_archive_of_several_files_is_refused():
    with zipfile.ZipFile("x.zip", "w") as archive:
        archive.write("train.csv")
        archive.write("val.csv")
    with pytest.raises(fw.UserError, match="holds 2 files"):
        targets("x.zip")


def test_one_seed_splits_a_table_into_parts_that_do_not_overlap(monkeypatch):
    numbers = list(map(str, range(50)))
    Path("x.csv").write_text("\n".join(["a", *numbers]))
    assert targets("x.csv", skip=3, limit=2) == ["3", "4"]
    val = targets("x.csv", shuffle_seed=0, limit=10)
    monkeypatch.setattr(shuffling, "_IN_MEMORY_BYTES", 100)
    both = val + targets("x.csv", shuffle_seed=0, skip=10)
    assert sorted(both, key=int) == numbers != both
    assert both == targets("x.csv", shuffle_seed=0) != targets("x.csv", shuffle_seed=1)
    with pytest.raises(fw.UserError, match="after the 50 that are skipped"):
        targets("x.csv", skip=50)


def test_text_names_the_files_that_it_leaves_out(messages):
    write({"mix/README.txt": "about", "mix/ch0.md": "chapter", "mix/wiki_00": "wiki"})
    assert documents("mix") == ["about"]
    assert "leaving out 2 of its 3 files: ch0.md, wiki_00" in messages.text
    assert documents(["mix/*.md", "mix/wiki*"]) == ["chapter", "wiki"]


def test_text_reads_a_column_and_not_its_syntax():
    write({"x.jsonl": '{"text": "hello\\nworld \\u00e9"}\n{"text": "two"}'})
    with pytest.raises(fw.UserError, match="column: 'text'"):
        documents("x.jsonl")
    assert documents("x.jsonl", column="text") == ["hello\nworld é", "two"]
    assert documents("x.jsonl", format="text")[1] == '{"text": "two"}'


@pytest.mark.parametrize("path", ["shards", "shards/*.csv"])
@pytest.mark.parametrize("changed", ["shards/a.csv", "shards/b.csv"])
def test_a_finished_run_refuses_a_changed_or_added_file(path, changed):
    write({"shards/a.csv": "question,answer\na,b"})
    config = experiment(max_steps=1)
    config["data"]["train"]["path"] = path
    train(config), train(config)
    write({changed: "question,answer\na,c"})
    with pytest.raises(fw.UserError, match=r"have changed since .*\s+data.train"):
        train(config)


def test_a_glob_of_everything_is_looked_for_below_each_root(monkeypatch):
    write({"shared/shards/deep/p.csv": "a\nfound"})
    monkeypatch.setenv("FW_DATA", "shared")
    assert targets("shards/**") == ["found"]


def test_the_lock_of_an_open_workbook_is_no_table():
    write({"sheets/p.csv": "a\nfound", "sheets/~$book.xlsx": "\0"})
    assert targets("sheets") == ["found"]


@pytest.mark.parametrize("column", ["key", "token", "password"])
def test_a_default_is_stored_as_it_was_written(column):
    write({"rows.jsonl": f'{{"{column}": "x"}}\n{{"other": 1}}'})
    table = {"path": "rows.jsonl", "target": f"{{{column}}}", "defaults": {column: "not_specified"}}
    run = train(experiment(top={"data": {"train": {"name": "table", **table}}}, max_steps=1))
    assert run.config["data"]["train"]["defaults"] == {column: "not_specified"}
