import bz2
import json
import re
from pathlib import Path

import pandas
import pytest

import fw
from fw.config.jsonnet import evaluate_file
from fw.core import Context
from fw_continual.wikisql import WikiSqlAccuracy, is_right, write_query
from tests.plugins.continual.sequences import backbone, sequence
from tests.support.helpers import ROOT, train

HEADER = ["Player", "No.", "Time (s)"]
SQL = {"sel": 2, "agg": 3, "conds": [[1, 1, 3], [0, 0, "Ann and Bo"]]}
QUERY = "SELECT COUNT(Time (s)) WHERE No. > 3 AND Player = Ann and Bo"


def write_rows(name, *rows):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def wikisql(**changes):
    write_rows("q.tables.jsonl", {"id": "1-1", "header": HEADER})
    write_rows("q.jsonl", {"table_id": "1-1", "question": "How many?", "sql": SQL} | changes)
    return {"name": "wikisql", "path": "q.jsonl"}


def test_a_wikisql_question_comes_with_its_columns_and_its_query():
    [pair] = fw.build("dataset", wikisql()).pairs
    assert pair[:2] == ("How many? Columns: Player | No. | Time (s)", QUERY)


@pytest.mark.parametrize("ending", ["csv", "jsonl.gz", "parquet"])
def test_wikisql_and_scitldr_are_read_as_pandas_saves_them(ending):
    def saved(name, row):
        table, path = pandas.DataFrame([row]), f"{name}.{ending}"
        if ending == "jsonl.gz":
            table.to_json(path, orient="records", lines=True)
        else:
            getattr(table, f"to_{ending}")(path, index=False)
        return path

    def read(name, row):
        return [p[:2] for p in fw.build("dataset", {"name": name, "path": saved("q", row)}).pairs]

    expected = [("How many? Columns: Player | No. | Time (s)", QUERY)]
    parts = {"column_index": [1, 0], "operator_index": [1, 0], "condition": ["3", "Ann and Bo"]}
    as_on_the_hub = {"question": "How many?", "sql": SQL | {"conds": parts}}
    assert read("wikisql", as_on_the_hub | {"table": {"header": HEADER}}) == expected
    saved("q.tables", {"id": "1-1", "header": HEADER})
    assert read("wikisql", as_on_the_hub | {"table_id": "1-1"}) == expected
    assert read("wikisql", as_on_the_hub | {"table_id": "1-1", "table": "Players"}) == expected
    assert read("scitldr", {"source": ["A.", "B."], "target": "C."}) == [("A. B.", "C.")]


@pytest.mark.parametrize(
    ("output", "right"),
    [
        (" SELECT COUNT(time (S)) WHERE Player = ann AND bo AND No. > 3", True),
        ("select count( time (s) )  where no.>3 and player=Ann and Bo and no. > 3", True),
        ("SELECT COUNT(Time (s)) WHERE Player = Ann AND No. > 3 and Bo", False),
        ("SELECT COUNT(Time(s)) WHERE No. > 3 AND Player = Ann and Bo", False),
        (f"{QUERY} AND", False),
        (QUERY.replace("3", "30"), False),
        (" SELECT COUNT(time (S)) WHERE Player = ann and bo AND No. > 3", True),
        (QUERY.replace("COUNT", "SUM"), False),
        (QUERY.replace("COUNT(Time (s))", "Time (s)"), False),
        (QUERY.replace(">", "<"), False),
        (QUERY.partition(" AND")[0], False),
        ("", False),
    ],
)
def test_which_queries_are_right(output, right):
    assert is_right(output, QUERY) == right


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"table_id": "2-2"}, r"q.jsonl:1 is about a table that .*q.tables.jsonl lacks"),
        ({"sql": SQL | {"sel": -1}}, "q.jsonl:1 is no WikiSQL question.* from 0 to 2"),
        ({"sql": SQL | {"conds": [[0, 0, None]]}}, "a condition has no value"),
        ({"question": " "}, "q.jsonl:1 needs a text as its question"),
        ({"question": None}, "q.jsonl:1 needs a text as its question"),
        ({"sql": "SELECT a"}, "q.jsonl:1 is no WikiSQL question"),
    ],
)
def test_broken_wikisql_rows_are_refused(changes, message):
    with pytest.raises(fw.UserError, match=message):
        fw.build("dataset", wikisql(**changes))


def test_wikisqls_example_predictions_get_the_official_score(real_data, monkeypatch):
    folder = real_data / "wikisql"
    pairs = fw.build("dataset", {"name": "wikisql", "path": folder / "dev.jsonl"}).pairs
    answers = []
    with bz2.open(folder / "example.pred.dev.jsonl.bz2") as predictions:
        for pair, row in zip(pairs, map(json.loads, predictions), strict=True):
            header = pair.prompt.rpartition(" Columns: ")[2].split(" | ")
            output = "" if row["error"] else write_query(row["query"], header)
            answers.append((fw.Example([0], target_text=pair.target), output))
    monkeypatch.setattr(WikiSqlAccuracy, "predict", lambda *_: answers)
    scores = fw.build("evaluator", "wikisql")(Context(model=None, examples=None, folder=Path()))
    assert scores == {"val/logical_form": pytest.approx(100 * 3807 / 8421, abs=1e-9)}


def test_a_sequence_learns_a_query_and_a_summary():
    write_rows("s.jsonl", {"source": ["We add. \n", "It works."], "target": ["Sums."]})
    write_rows("t.jsonl", {"source": ["We add.", "It works."], "target": ["Other.", "Sums."]})
    summaries = {"name": "scitldr", "path": "s.jsonl"}
    queries = wikisql(sql={"sel": 1, "agg": 0, "conds": []})
    tasks = [
        {"name": "sql", "train": queries, "test": queries, "evaluator": "wikisql"},
        {"name": "tldr", "train": summaries, "test": summaries | {"path": "t.jsonl"}},
    ]
    config = sequence(method="multitask", model=backbone(), tasks=tasks, epochs=60, evaluator={})
    scores = train(config).results["score"]
    assert scores["sql_test/logical_form"] == scores["tldr_test/exact_match"] == 100
    tasks[0]["test"] = summaries
    with pytest.raises(fw.UserError, match="must have queries"):
        train(sequence(method="multitask", tasks=tasks), "other")


def test_scitldr_is_read_as_published(real_data):
    for split, papers in {"train": 1000, "dev": 619, "test": 618}.items():
        file = real_data / f"scitldr/{split}.jsonl"
        pairs = fw.build("dataset", {"name": "scitldr", "path": file}).pairs
        rows = list(map(json.loads, file.read_bytes().splitlines()))
        assert len(rows) == papers and len(pairs) == sum(len(row["target"]) for row in rows)
    write_rows("s.jsonl", {"source": ["One."], "target": []})
    with pytest.raises(fw.UserError, match=r"s.jsonl:1 needs a text, .* as its target"):
        fw.build("dataset", {"name": "scitldr", "path": "s.jsonl"})


def test_rnnlg_is_read_as_published(real_data):
    def pairs(domain, **options):
        path = real_data / "rnnlg" / domain / "train.json"
        return fw.build("dataset", {"name": "rnnlg", "path": path, **options}).pairs

    sizes = {"restaurant": 3114, "hotel": 3223, "tv": 4221, "laptop": 7944}
    assert {domain: len(pairs(domain)) for domain in sizes} == sizes
    human, template = pairs("tv", limit=1, templates=True)
    assert human.prompt == template.prompt and human.target.startswith("sorry ,")
    assert template.target.startswith("There are no")

    config = evaluate_file(ROOT / "experiments/continual/cpu.jsonnet")
    [replay] = [each for each in config["stages"] if each["id"] == "woz_replay"]
    valid = re.compile(replay["prompt_patterns"]["restaurant"]).fullmatch
    odd = {each.prompt for each in pairs("restaurant") if not valid(each.prompt)}
    assert odd <= {"?select(goodformeal=dont_care;goodformeal=dinner')"}
    assert not any(map(valid, ["inform(name='a)", "tell(name=a)", "inform(colour=red)", "inform"]))
