import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import fw
from fw_parsing.spider import execution, spelling
from fw_parsing.spider.evaluator import Gold
from fw_parsing.spider.schema import read_schemas
from tests.meta.learners import parser_config
from tests.support.helpers import model_config, train

COLUMNS = [[-1, "*"], [0, "Id"], [0, "Name"], [0, "Age"], [1, "Owner_Id"], [1, "Kind"]]
SCHEMA = {
    "table_names_original": ["Person", "Pet"],
    "table_names": ["person", "pet"],
    "column_names_original": COLUMNS,
    "column_names": [[table, name.lower().replace("_", " ")] for table, name in COLUMNS],
    "foreign_keys": [[4, 1]],
}
JOIN = "FROM person AS T1 JOIN pet AS T2 ON T1.id = T2.owner_id"
QUESTIONS = {
    "How many pets are there?": "SELECT count(*) FROM Pet",
    "Which names have an age over 30?": "SELECT name FROM person WHERE age > 30",
    "Who has a cat?": f'SELECT T1.name {JOIN} WHERE T2.kind = "cat"',
}
DATABASE = Path("databases/town/town.sqlite")


def write_questions(**changes):
    rows = [
        {"db_id": name, "question": question, "query": query}
        for name in ("town", "village")
        for question, query in QUESTIONS.items()
    ]
    rows[1] |= changes
    Path("questions.json").write_text(json.dumps(rows))


@pytest.fixture(autouse=True)
def schema(workspace):
    Path("tables.json").write_text(json.dumps([SCHEMA | {"db_id": n} for n in ("town", "village")]))
    write_questions()
    DATABASE.parent.mkdir(parents=True)
    with closing(sqlite3.connect(DATABASE)) as connection, connection:
        connection.execute("CREATE TABLE person (id, name, age)")
        connection.execute("CREATE TABLE pet (owner_id, kind)")
        people = [(n, f"p{n}", n % 60) for n in range(200)]
        connection.executemany("INSERT INTO person VALUES (?, ?, ?)", people)
        connection.execute("INSERT INTO pet VALUES (1, 'cat'), (2, 'dog')")
    return read_schemas(Path("tables.json"))["town"]


def spider_experiment(model=None, max_steps=1, evaluator=None, **data):
    dataset = {"name": "spider", "path": "questions.json", "tables": "tables.json"}
    evaluator = {"name": "spider", "decoder": {"max_new_tokens": 40}, **(evaluator or {})}
    stage = {
        "name": "meta_trainer",
        "max_steps": max_steps,
        "optimizer": {"name": "adam", "lr": 0.02},
        "lr_scheduler": "linear",
        "data_scheduler": "domain",
        "evaluators": [evaluator],
    }
    first = [] if model else [{"id": "vocabulary", "name": "parser_vocabulary"}]
    return {
        "device": "cpu",
        "model": model or parser_config("bert", width=32, decoder_layers=1),
        "data": {"train": dataset, "val": dataset | {"only": ["town"]} | data},
        "stages": [*first, {"id": "train", **stage}],
    }


def test_the_parser_learns_questions_and_is_scored_both_ways():
    run = train(spider_experiment(max_steps=80, evaluator={"databases": "databases"}))
    scores = run.results["train"]
    for name in ("exact_match", "exact_match/easy", "exact_match/medium", "execution", "parsed"):
        assert scores[f"val/{name}"] == 100
    (file,) = Path("runs").rglob("*.sql")
    assert file.read_text().splitlines()[2] == (
        "select person.name from person join pet on person.id = pet.owner_id where pet.kind = 'cat'"
    )


def test_t5_trains_on_it_and_its_nonsense_is_just_wrong():
    scores = train(spider_experiment(model_config("t5"))).results["train"]
    assert scores["val/exact_match"] == scores["val/parsed"] == 0


def test_the_prompt_holds_the_schema_and_marks_what_is_mentioned(schema):
    assert spelling.prompt("Name the pets' owners.", schema, links=True) == (
        "Name the pets ' owners . | person : id # name age | # pet : ~ owner_id kind"
    )
    assert "#" not in spelling.prompt("Name the pets.", schema, links=False)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("SELECT name, age FROM person", "select DISTINCT AGE, person.name from PERSON", True),
        ("SELECT id FROM person WHERE age > 1", "SELECT id FROM person WHERE age > 'x'", True),
        ("SELECT id FROM person WHERE age > 1", "SELECT id FROM person WHERE age >= 1", False),
        (f"SELECT T1.id {JOIN}", "SELECT owner_id FROM pet JOIN person", True),
        ("SELECT count(*) FROM person", "SELECT count(*) FROM pet", False),
        ("SELECT id FROM person ORDER BY age", "SELECT id FROM person ORDER BY age ASC", True),
        ("SELECT id FROM person ORDER BY age", "SELECT id FROM person ORDER BY age DESC", False),
        ("SELECT id FROM person LIMIT 1", "SELECT id FROM person LIMIT 3", True),
        ("SELECT id FROM person LIMIT 1", "SELECT id FROM person", False),
        (f"SELECT kind {JOIN}", f"SELECT kind {JOIN.replace('JOIN', 'LEFT JOIN')}", False),
    ],
)
def test_what_exact_set_match_overlooks(schema, first, second, same):
    gold = Gold(first, schema, "")
    assert gold.matches(gold.read(second)) == same


@pytest.mark.parametrize(
    "prediction",
    [
        "",
        "select",
        "select name from",
        "select 'name from person",
        "select height from person",
        "select count() from person",
        "select count(, *) from person",
        "select , count(*) from person",
        "select count(*) from person group",
        "select count(*) from person limit 1 where age > 1",
        "select name from person; drop table person",
        "delete from person",
        "select " + "( " * 3000,
        "select count(*) from " + " join ".join(f"person as p{n}" for n in range(8)),
    ],
    ids=lambda text: text[:30],
)
def test_an_unparsable_or_endless_prediction_is_just_wrong(schema, prediction):
    gold, before = Gold("SELECT count(*) FROM person", schema, ""), DATABASE.read_bytes()
    assert not gold.matches(gold.read(prediction))
    assert not gold.gives_same_rows(prediction, Path("databases"), 0.2)
    assert DATABASE.read_bytes() == before


@pytest.mark.parametrize("statement", ["DROP TABLE pet", "ATTACH 'new.db' AS new"])
def test_a_database_is_only_read(statement):
    with pytest.raises(sqlite3.DatabaseError, match="not authorized"):
        execution.execute(DATABASE, statement, 1)
    assert not Path("new.db").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"db_id": "twon"}, r'questions.json.* 2 is on the database "twon".*town'),
        ({"query": "SELECT name FROM ("}, r"questions.json.* 2 has a gold query.*not valid SQL"),
        ({"query": "SELECT size FROM pet"}, r'questions.json.* 2 has a gold .*no column "size"'),
        ({"question": " "}, r'questions.json.* 2 has no text for "question"'),
    ],
)
def test_a_bad_row_is_named_before_any_training(changes, message, messages):
    write_questions(**changes)
    with pytest.raises(fw.UserError, match=message):
        train(spider_experiment())
    assert "train/loss" not in messages.text


def test_an_unknown_or_missing_database():
    with pytest.raises(fw.UserError, match=r'data.val.only: .*no database "tow".*town'):
        train(spider_experiment(only=["tow"]))
    with pytest.raises(fw.UserError, match=r'databases: the database "village" is not at'):
        train(spider_experiment(evaluator={"databases": "databases"}, only=None), "missing")


def test_large_databases_are_left_out_aloud(messages):
    dataset = {"name": "spider", "path": "questions.json", "tables": "tables.json"}
    assert len(fw.build("dataset", dataset | {"max_columns": 5, "without": ["town"]}).pairs) == 3
    with pytest.raises(fw.UserError, match="no rows"):
        fw.build("dataset", dataset | {"max_columns": 4})
    assert "leaving out the 6 questions on town, village" in messages.text
