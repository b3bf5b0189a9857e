import csv
import gzip
import json
from pathlib import Path

import pytest

import fw
from tests.support.helpers import experiment, tiny_model, train

ROWS = [{"q": 'a, "b"\nc', "a b": "é £"}, {"q": "{q}", "a b": "007"}]


def table(path, **more):
    return fw.build(
        "dataset", {"name": "table", "path": path, "prompt": "{q}", "target": "{a b}", **more}
    )


def texts(dataset):
    return [list(each) for each in zip(*dataset.source.first, strict=True)][:2]


def write(name):
    if name.endswith("sv"):
        with Path(name).open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, ROWS[0], delimiter="," if "csv" in name else "\t")
            writer.writeheader()
            writer.writerows(ROWS)
    elif name.endswith("parquet"):
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), name)
    else:
        text = json.dumps(ROWS) if name.endswith("json") else "\n".join(map(json.dumps, ROWS))
        Path(name).write_text(text)


@pytest.mark.parametrize("name", ["x.csv", "x.tsv", "x.json", "x.jsonl", "x.parquet"])
def test_every_format_gives_the_same_rows(name):
    write(name)
    assert texts(table(name)) == [['a, "b"\nc', "{q}"], ["é £", "007"]]
    assert texts(table(name, limit=1))[1] == ["é £"]


def test_a_template_substitutes_columns_and_nothing_more():
    Path("x.jsonl").write_text('{"q": 1.50, "a b": [1.50, true]}')
    read = table("x.jsonl", prompt='{"v": {q}} {} {z!r} %s')
    assert texts(read) == [['{"v": 1.50} {} {z!r} %s'], ["[1.50, true]"]]


def test_quotes_can_be_ordinary_text():
    Path("x.tsv").write_text('q\ta b\n"Yes"\t"Hi" she said\n')
    assert texts(table("x.tsv", quotes=False))[1] == ['"Hi" she said']


def test_a_file_without_a_header():
    Path("x.txt").write_text("1\t2\n")
    assert texts(table("x.txt", columns=["q", "a b"]))[1] == ["2"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "x.csv",
            b"q,ab\n1,2\n",
            'dataset.target: .*x.csv:2 has no column "a b". Did you mean "ab"',
        ),
        ("x.csv", b'q,a b\n"1\n1",2\n3\n', "x.csv:4 has 1 cells, but there are 2 columns"),
        ("x.csv", b"q,a b\n1, \n", "x.csv:2 has an empty target"),
        ("x.csv", b'q,a b\n1,"2\n3,4\n', "x.csv:2 has unbalanced quotes"),
        ("x.csv", b"q,a b\n1,\xe9\n2,\xc3\xa9\n", "x.csv:2 is not utf-8"),
        ("x.csv", "q,a b\n1,Привет\n".encode("cp1251"), "x.csv:2 is not utf-8.* encoding"),
        (
            "x.csv",
            "q,a b\n1,café\n".encode("mac_roman"),
            "x.csv:2 is not utf-8.* encoding",
        ),
        ("x.csv", b"q,a b\n1,2,3\n", "x.csv:2 has 3 cells.* commas in double quotes"),
        ("x.csv", b"\x89PNG\r\n\x1a\n\0\0\0\r", "not a text file"),
        ("x.csv.gz", gzip.compress(b"q,a b\n1,2\n", mtime=0)[:-9], "Is it damaged"),
        ("x.xls", b"\xd0\xcf\x11\xe0", "Save it as .xlsx"),
        ("x.xlsx", b"PK\x03\x04", "as an Excel workbook"),
        ("x.json", b'[{"q": 1, "a b": 2},\n{"q": 1, "a b": ""}]', "x.json:2, row 2 has an empty"),
        ("x.json", b'[{"q": 1, "a b": 2},', "Is it cut off"),
        ("x.jsonl", b'{"q": 1, "q": 2}', 'x.jsonl:1 .* "q" twice'),
        ("x.jsonl", b'{"q": "\\ud83d", "a b": 2}', "x.jsonl:1 has half of"),
        ("x.csv", b"q,q\n1,2\n", 'two columns named "q"'),
        ("x.csv", b"q,a b\n", "no rows"),
        ("x.jsonl", b'{"q": 1, "a b": 2}\n{"q"\n', "x.jsonl:2 is not valid JSON"),
        ("x.jsonl", b'{"q": null, "a b": 2}', 'x.jsonl:1 has no value for "q"'),
        ("x.json", b"[[1]]", "row 1 is not an object"),
        ("x.parquet", b"nonsense", "as Parquet"),
        ("x.tsv", b'q\ta b\n1\t"Hi, you"\n', "x.tsv:2 .* Set quotes: false"),
        ("x.dat", b"", "no rows"),
    ],
)
def test_a_fault_is_reported_with_its_line(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(fw.UserError, match=message):
        table(name)


@pytest.mark.parametrize("key", ["prompt", "target"])
def test_a_column_name_without_braces_is_caught(key):
    write("x.csv")
    with pytest.raises(fw.UserError, match=f"dataset.{key}: 'q'"):
        table("x.csv", **{key: "q"})


def test_cut_examples_are_counted_and_reported(messages):
    config = experiment(max_steps=1)
    config["data"]["val"]["max_length"] = 20
    run = train(config)
    # "say 10x =" has 9 bytes and each repeat 4, so those with three or four repeats are too long.
    assert "data.val: 3 of 7 examples were over the length limit" in messages.text
    assert run.info["data"]["val"]["cut"] == 3


def test_text_scores_every_token_once(messages):
    Path("x.txt").write_bytes(b"a rather long first line\r\nb\r\n\r\nc\n")
    model = tiny_model()

    def examples(**more):
        return fw.build("dataset", {"name": "text", "path": "x.txt", **more}).examples(model)

    pieces = examples(max_length=8)
    scored = model.text.decode([token for piece in pieces for token in piece.target])
    assert scored.split("<|endoftext|>") == ["a rather long first line", "b", "c", ""]
    assert max(map(len, pieces)) == 8 and pieces[1].prompt == pieces[0].target[-1:]
    assert "1 of 3 documents are over 8 tokens" in messages.text
    assert [len(examples(document=unit)) for unit in ("line", "paragraph", "file")] == [3, 2, 1]


def test_concat_gives_each_part_in_turn():
    write("x.csv")
    first = {"name": "table", "path": "x.csv", "prompt": "{q}", "target": "{a b}"}
    second, model = first | {"target": "{a b}!", "limit": 1}, tiny_model()
    examples = fw.build("dataset", {"name": "concat", "parts": [first, second]}).examples(model)
    assert [model.text.decode(each.target[:-1]) for each in examples] == ["é £", "007", "é £!"]


def test_hub_reads_local_folders(monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path(".cache").resolve())
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    Path("files").mkdir()
    write("files/test.jsonl")
    datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS)).save_to_disk("saved")
    for folder in ("files", "saved"):
        config = {"name": "hub", "path": folder, "prompt": "{q}", "target": "{a b}"}
        assert texts(fw.build("dataset", config | {"split": "test"}))[1] == ["é £", "007"]
        with pytest.raises(fw.UserError, match='cannot load the split "train"'):
            fw.build("dataset", config)
    with pytest.raises(fw.UserError, match="holds a single split"):
        fw.build("dataset", config | {"path": "saved/test", "split": "validation"})


def test_hub_never_passes_over_a_split_or_a_file(monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path(".cache").resolve())
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    Path("files").mkdir()
    write("files/train.jsonl")
    write("files/test.jsonl")
    config = {"name": "hub", "path": "files", "prompt": "{q}", "target": "{a b}"}
    Path("files/LICENSE.txt").write_text("Free to use.")
    fw.build("dataset", config)
    with pytest.raises(fw.UserError, match=r"takes in both .*train.jsonl and .*test.jsonl"):
        fw.build("dataset", config | {"path": "files/*.jsonl"})
    write("files/extra[1].jsonl")
    with pytest.raises(fw.UserError, match=r"no split holds extra\[1\].jsonl, .* glob"):
        fw.build("dataset", config)
    assert texts(fw.build("dataset", config | {"path": "files/extra[1].jsonl"}))[1][1] == "007"
    with pytest.raises(fw.UserError, match='files have no split "test"'):
        fw.build("dataset", config | {"path": "files/*.jsonl", "split": "test"})
