"""A file as people save it gives the examples of a clean one."""

import csv
import gzip
import io
import json
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fw
from fw.config.jsonnet import evaluate_file
from fw.data import Row, read_lines, read_rows
from fw.data.datasets.template import fill
from tests.support.helpers import GPT2, experiment, tiny_model

ROWS = [
    ["café, £5; 007", "1.50"],
    ['she said "hi"\nand left', "NA"],
    ["{x}", "a\tb " + "long " * 40_000],
]
ENCODINGS = {
    "utf-8": lambda text: text.encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.replace("\n", "\r\n").encode(),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def delimited(rows, delimiter=",", header=("q", "a b"), above=(), **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", **options)
    writer.writerows([*above, header, *rows])
    return text.getvalue()


def objects(rows):
    return [json.dumps({"q": q, "a b": a}, ensure_ascii=False) for q, a in rows]


FORMS = {
    "plain.csv": delimited,
    "semicolons.csv": lambda rows: delimited(rows, ";"),
    "tabs.csv": lambda rows: delimited(rows, "\t"),
    "données brutes.TSV": lambda rows: delimited(rows, "\t", quoting=csv.QUOTE_ALL),
    "table.txt": delimited,
    "header.CSV": lambda rows: delimited(rows, header=(" Q", "A  B ")),
    "title.csv": lambda rows: delimited(rows, above=[["Answers", "March"], ["", ""], []]),
    "excel.csv": lambda rows: "sep=;\n" + delimited(rows, ";"),
    "blanks.csv": lambda rows: delimited([[], *rows, ["", ""], [" "]]),
    "trailing.csv": lambda rows: delimited([[*row, ""] for row in rows], header=("q", "a b", "")),
    "joined.csv": lambda rows: delimited(rows[:1]) + delimited(rows[1:]),
    "lines.json": lambda rows: "\n\n".join(objects(rows)),
    "list.jsonl": lambda rows: "[\n" + ",\n".join(objects(rows)) + "\n]\n",
    "lines.txt": lambda rows: "\n".join(objects(rows)),
}


def read(path, **more):
    config = {"name": "table", "path": path, "prompt": "{q}", "target": "{a b}", **more}
    return [[row.prompt, row.target] for row in fw.build("dataset", config).source.first]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_in_every_encoding_gives_the_same_rows(name):
    for encoding, encode in ENCODINGS.items():
        Path(name).write_bytes(encode(FORMS[name](ROWS)))
        assert read(name) == ROWS, encoding


CELLS = st.text("ab ,;\t\n\"'{}0.é|\\", min_size=1).filter(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS).map(list), min_size=1), st.sampled_from(sorted(FORMS)))
def test_any_cells_are_read_as_written(rows, name):
    Path(name).write_text(FORMS[name](rows), encoding="utf-8")
    # Only a writer that quotes everything leaves no doubt about the quotes between tabs.
    assert read(name, **({"quotes": True} if name == "tabs.csv" else {})) == rows


@pytest.mark.parametrize(
    "rows",
    [
        [['"Hi" she said', "x"]],
        [['"Hi', "x"], ["y", 'size 5"']],
        [['"Hi', "x"], ['there"', "y"]],
        [['"Yes"', "x"]],
        [['"Well, yes"', "no, never"]],
    ],
)
def test_stray_quotes_between_tabs_are_text(rows):
    Path("x.tsv").write_text("".join(f"{q}\t{a}\n" for q, a in [("q", "a b"), *rows]))
    assert read("x.tsv") == rows


def test_a_spreadsheet_s_quotes_between_tabs_are_taken_off():
    Path("x.txt").write_text('q\ta b\n"a, b"\t"c, d"\ne\t"f, g"\n')
    assert read("x.txt") == [["a, b", "c, d"], ["e", "f, g"]]
    Path("x.txt").write_text('q\ta b\na\t"two\n\nlines"\nb\tc\n')
    assert read("x.txt") == [["a", "two\n\nlines"], ["b", "c"]]


def test_a_space_after_each_comma_belongs_to_the_comma_only_if_the_header_has_it():
    Path("x.csv").write_text('q, a b\n1, "x, y"\n2, z\n3,z\n')
    assert read("x.csv") == [["1", "x, y"], ["2", "z"], ["3", "z"]]
    Path("x.csv").write_text("q,a b\n2, z\n")
    assert read("x.csv") == [["2", " z"]]


def test_a_workbook_is_read_as_it_is_shown():
    book = openpyxl.Workbook()
    book.active.append(["Notes on the data"])
    sheet = book.create_sheet("rows")
    for row in [["Answers"], [], ["Q", "a b", "more"], *ROWS[:2], [7, 1.5], [0.1 + 0.2, 0.25]]:
        sheet.append(row)
    for cell, form in [("A6", "000"), ("B6", "0.00"), ("B7", "0%")]:
        sheet[cell].number_format = form
    book.save("x.XLSX")
    assert read("x.XLSX") == [*ROWS[:2], ["007", "1.50"], ["0.3", "25%"]]
    book.copy_worksheet(sheet).append(["no target"])
    book.save("x.xlsx")
    with pytest.raises(fw.UserError, match="sheet: name one of the sheets"):
        read("x.xlsx")
    with pytest.raises(fw.UserError, match=r"x\.xlsx:8 has an empty target"):
        read("x.xlsx", sheet="rows Copy")


READERS = {
    "text": ("path", "a café\n\nsecond\n"),
    "dialogues": ("path", "1 your persona: i like café.\n2 hi\thello\n"),
    "actions": ("path", "Actions\nAction;History;Response\nask;hi;a café?\n"),
    "commongen": ("concepts", "café dog\nrun sit\n"),
    "rnnlg": ("path", '# notes\n[["inform(name=café)", "a café", "x"]]\n'),
    "cogs": ("path", "A café .\tcafé ( x _ 1 )\tin_distribution\n"),
}


@pytest.mark.parametrize("name", READERS)
def test_every_reader_takes_every_encoding(name):
    key, text = READERS[name]
    model, found = tiny_model(config=GPT2 | {"n_positions": 256}), []
    model.add_tokens(["<|sep|>", "<|start|>", "<|p1|>", "<|p2|>", "<|act|>"])
    for encode in ENCODINGS.values():
        Path("my file.TXT").write_bytes(encode(text))
        found.append(fw.build("dataset", {"name": name, key: "my file.TXT"}).examples(model))
    assert all(each == found[0] for each in found)
    assert "café" in model.text.decode(found[0][0].tokens)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_an_experiment_file_and_its_imports_take_every_encoding(encoding):
    (folder := Path("mes expériences 🧪")).mkdir()
    files = {"x.JSONNET": "{ a: |||\n  café\n|||, b: import 'b.json' }\n", "b.json": '"£"\n'}
    for name, text in files.items():
        (folder / name).write_bytes(ENCODINGS[encoding](text))
    assert evaluate_file(folder / "x.JSONNET") == {"a": "café\n", "b": "£"}


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\n\0\ufeff"))))
def test_lines_are_broken_only_at_line_endings(lines):
    Path("x.txt").write_bytes("".join(f"{line}\r\n" for line in lines).encode())
    assert read_lines(Path("x.txt")) == lines


@given(st.text(), st.text(), st.text("ab %\\{} ").filter(lambda text: "{" not in text[:-1]))
def test_a_template_never_looks_inside_a_cell(first, second, between):
    row = Row({"x": first, "y": second + "{x}"}, "here")
    assert fill("{x}" + between + "{y}", row) == first + between + second + "{x}"


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@given(VALUES, st.from_regex(r"[a-z][\w ./=:-]*", fullmatch=True))
def test_set_delivers_any_value_and_changes_nothing_else(value, word):
    Path("x.jsonnet").write_text("{ a: { b: 1, c: 2, d: 3 }, copy: self.a.b }")
    settings = [f"a.b={json.dumps(value)}", f"a.c=x{word}"]
    expected = {"a": {"b": value, "c": f"x{word}", "d": 3}, "copy": value}
    assert evaluate_file(Path("x.jsonnet"), overrides=settings) == expected


def test_check_tells_what_it_detected_and_warns_of_overlap(messages):
    text = "My table\n" + Path("train.csv").read_text().replace(",", ";") + "say 101;101 101\né;x\n"
    Path("train.csv").write_bytes(text.encode("utf-16"))
    fw.Experiment(experiment()).check()
    for told in (
        "train.csv: read as a table with semicolons between cells, the columns question | answer",
        "question | answer, in utf-16",
        "the header is on line 2",
        "data.val: 1 of 7 examples are also in data.train, first example 2",
    ):
        assert told in messages.text
    assert len(list(read_rows(Path("train.csv")))) == 24


@pytest.mark.parametrize("name", ["Price (EUR)", "why?", "share %", "प्रश्न", "user's [1]", "a, b"])
def test_any_ordinary_header_can_be_named_in_a_template(name):
    Path("a.csv").write_text(delimited([["1", "2", "3"]], header=("q", "a b", name)))
    assert read("a.csv", prompt='{q} {"k": 1} {' + name + "}") == [['1 {"k": 1} 3', "2"]]


def test_without_a_header_tabs_win_and_other_doubts_are_told():
    Path("a.csv").write_text("Well, yes\tone\nNo, thanks\ttwo\n")
    assert read("a.csv", columns=["q", "a b"]) == [["Well, yes", "one"], ["No, thanks", "two"]]
    Path("a.csv").write_text("Well, yes;one\nNo, thanks;two\n")
    with pytest.raises(fw.UserError, match="by commas or by semicolons"):
        read("a.csv", columns=["q", "a b"])
    assert read("a.csv", columns=["q", "a b"], delimiter=";")[0] == ["Well, yes", "one"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.tsv", 'q\ta b\n1\t"x\ny\tz"\n', "a.tsv:2 opens a quote"),
        ("a.txt", "| q | a b |\n|---|---|\n| 1 | 2 |\n", "Markdown"),
        ("a.csv", "1,2\n3,4\nq,a b\n5,6\n", "a.csv:3 .* rows above it"),
        ("a.json", '{"q": {"0": "a", "1": "b"}, "a b": {"0": "c", "1": "d"}}', "orient='records'"),
        ("a.json", '{"q": ["a", "b"], "a b": ["c", "d"]}', "orient='records'"),
        ("a.json", '{"q": "a", "a b": NaN}', 'no value for "a b"'),
    ],
)
def test_a_file_that_would_be_misread_is_refused(name, text, cause):
    Path(name).write_text(text)
    with pytest.raises(fw.UserError, match=cause):
        read(name)


def test_a_workbook_s_merges_rounding_and_formulas():
    book = openpyxl.Workbook()
    sheet = book.active
    for row in [["q", "a b", "unused"], ["both", 2.5, "=1+1"], [None, -7], ["own", 0.125]]:
        sheet.append(row)
    sheet.merge_cells("A2:A3")
    for cell, form in {"B2": "0", "B3": "000", "B4": "0.00"}.items():
        sheet[cell].number_format = form
    book.save("a.xlsx")
    assert read("a.xlsx") == [["both", "3"], ["both", "-007"], ["own", "0.13"]]
    sheet["A4"] = '="x"&A2'
    book.save("a.xlsx")
    with pytest.raises(fw.UserError, match=r'a.xlsx:4 has a formula for "q"'):
        read("a.xlsx")


def test_a_folder_is_read_through_links_and_without_hidden_copies():
    for name in ["texts/a.txt", "texts/._a.txt", "texts/.checkpoints/a.txt", "far/b.txt"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    Path("texts/linked").symlink_to("../far")
    Path("far/back").symlink_to("../texts")
    dataset = fw.build("dataset", {"name": "text", "path": "texts"})
    assert dataset.source.first == ["texts/a.txt", "far/b.txt"]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "café"), ("cp1254", "Nasılsın, teşekkür"), ("cp1250", "Dobrý večer, děkuji")],  # noqa: RUF001
)
def test_another_code_page_is_read_by_its_name_which_the_error_asks_for(encoding, text, messages):
    Path("x.csv").write_bytes(delimited([[text, "a"]]).encode(encoding))
    assert read("x.csv", encoding=encoding) == [[text, "a"]] and not messages.text
    config = {"name": "text", "path": "x.csv", "format": "text", "encoding": encoding}
    lines = fw.build("dataset", config)
    assert text in lines.source.first[1]
    with pytest.raises(fw.UserError, match=r"x.csv:2 is not utf-8: .* encoding: 'cp1252'"):
        read("x.csv")


@pytest.mark.parametrize("name", ["plain.csv", "tabs.csv", "lines.json"])
def test_the_first_line_that_is_not_unicode_is_shown_wherever_it_is(name):
    rows = [["\ufffd was lost before", "a"], *[["q" * 99, "a"]] * 200, ["x" * 99 + " café", "a"]]
    content = FORMS[name](rows).encode().replace("é".encode(), b"\xe9")
    Path(name).write_bytes(content)
    line = len(content.splitlines())
    with pytest.raises(fw.UserError, match=rf'{name}:{line} is not utf-8: "x{{26}} caf\\xe9'):
        read(name)


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ("latin-99", "dataset.encoding: unknown"),
        ("hex", "unknown"),
        ("utf-8", "x.csv:3 is not utf-8"),
    ],
)
def test_a_wrong_encoding_is_refused(encoding, message):
    Path("x.csv").write_bytes("q,a b\n1,2\ncafé,3\n".encode("cp1252"))
    with pytest.raises(fw.UserError, match=message):
        read("x.csv", encoding=encoding)
