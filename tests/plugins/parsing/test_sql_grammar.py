import json
import random
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import fw
from fw_parsing.spider.database import columns_with_words, read_schema
from fw_parsing.spider.execution import execute
from fw_parsing.spider.matching import exact_set_match
from fw_parsing.spider.prompts import parser_prompts
from fw_parsing.spider.query import parse
from fw_parsing.spider.schema import read_schemas
from fw_parsing.sql import grammar
from fw_parsing.sql.actions import to_actions
from fw_parsing.sql.graph import Graph
from fw_parsing.sql.linking import links
from fw_parsing.sql.printing import to_sql
from fw_parsing.sql.question import Question, Splitter
from fw_parsing.sql.relations import TYPES, relation_types
from tests.plugins.parsing.databases import music, sql_parser
from tests.support.matrix import exhaustive

ASKED = "Which songs' names aren't 100% \"Ode\" `x` ; -- or 007, -5 and 2.5?"


@pytest.mark.parametrize(
    ("file", "key", "expressible", "matching", "longest"),
    [
        ("dev.json", "question", 1034, 1022, 47),
        exhaustive("spider_syn/train_spider.json", "SpiderQuestion", 6995, 6983, 65),
    ],
)
def test_gold_queries_come_back_from_their_actions(
    real_data, file, key, expressible, matching, longest
):
    folder, model = real_data / "spider", sql_parser()
    config = {
        "name": "spider",
        "path": folder / file,
        "tables": folder / "tables.json",
        "question": key,
    }
    examples = [each for each in fw.build("dataset", config).examples(model) if each.weight]

    def comes_back(example):
        schema = example.extra["schema"]
        texts = model.text.decode(example.target, example.prompt_text), example.target_text
        return exact_set_match(*(parse(text, schema, scoped=True) for text in texts), schema)

    assert (len(examples), sum(map(comes_back, examples))) == (expressible, matching)
    assert max(len(each.target) for each in examples) <= longest + 1  # END


def random_actions(question, generator):
    state, actions = grammar.START, []
    for _ in range(generator.randrange(60)):
        rules = [grammar.RULE_IDS[r] for r in grammar.legal_rules(state.symbol, state.may_nest)]
        pointers = [grammar.FIRST_NODE + node for node in state.pointers(question.nodes)]
        actions.append(generator.choice(generator.choice(list(filter(None, [rules, pointers])))))
        state = state.after(actions[-1])
    return actions


def test_random_actions_cut_anywhere_parse_on_every_schema(real_data):
    generator = random.Random(0)
    for schema in read_schemas(real_data / "spider/tables.json").values():
        for _ in range(3):
            question = Question(ASKED, schema)
            assert parse(to_sql(random_actions(question, generator), question), schema).select


def test_awkward_names_parse_and_are_the_databases_own():
    with closing(sqlite3.connect("odd.db")) as connection:
        connection.executescript(
            """
            CREATE TABLE "select" ("it's", "a ""b"" `c`", "Émile", "x ! = 1_a", "a.b" PRIMARY KEY);
            CREATE TABLE t1 (id PRIMARY KEY REFERENCES t1, "from" REFERENCES "select")"""
        )
        question, generator = Question(ASKED, read_schema(Path("odd.db"))), random.Random(0)
        for _ in range(200):
            parse(sql := to_sql(random_actions(question, generator), question), question.schema)
            try:
                connection.execute(f"EXPLAIN {sql}")
            except sqlite3.Error as error:  # an aggregate may be out of place, for one
                assert not any(word in str(error) for word in ("no such", "ambiguous", "syntax")), (
                    sql
                )


def test_a_long_chain_of_joins_without_conditions_parses():
    query = parse(f"select count(*) from song{' join song' * 60}", read_schema(music()))
    assert (len(query.tables), query.joins.items) == (61, ())


def test_subqueries_stop_nesting():
    question = Question("a", read_schema(music()))
    level = [grammar.RULE_IDS[rule] for rule in ("plain", "count(*)", "stop", "in", "count(*)")]
    sql = to_sql(level * 40, question)
    assert sql.count("(SELECT") == grammar.MAX_DEPTH and parse(sql, question.schema)


@pytest.mark.parametrize(
    ("asked", "gold", "printed"),
    [
        (
            "Songs by O'Neil with a title like love, from 1990 on",
            'select song_name from song join singer where singer_name = "o\'neil" and '
            "song_name like '%Love%' and released >= 1990.0 or released < 5",
            "SELECT Song.Song_Name FROM Song JOIN Singer ON Song.SingerId = Singer.Id WHERE "
            "Singer.Singer_Name = 'O''Neil' AND Song.Song_Name LIKE '%love%' AND "
            "Song.Released >= 1990 OR Song.Released < 1",
        ),
        (
            "Called 1.10, from \N{MINUS SIGN}80 to -$2.50, or $3-$4",
            "select id from singer where singer_name='1.10' and id between -80 and -2.5 or id=4",
            "SELECT Singer.Id FROM Singer WHERE Singer.Singer_Name = '1.10' AND "
            "Singer.Id BETWEEN -80 AND -2.50 OR Singer.Id = 4",
        ),
        (
            "?",
            "select a.id from singer as a join singer as b group by a.id having count(*) > "
            "a.id order by a.id desc limit 99",
            "SELECT Singer.Id FROM Singer JOIN Singer AS t1 ON Singer.Mentor = t1.Id GROUP BY"
            " Singer.Id HAVING count(*) > Singer.Id ORDER BY Singer.Id DESC LIMIT 10",
        ),
    ],
)
def test_values_joins_and_clauses_are_printed_so_that_they_run(asked, gold, printed):
    question = Question(asked, read_schema(music()))
    sql = to_sql(to_actions(parse(gold, question.schema), question), question)
    assert sql.replace("`", "") == printed
    with closing(sqlite3.connect(music())) as connection:
        connection.execute(sql)


def relations_of(asked, cells=None, **settings):
    """A function from the names of two nodes to that of their relation, and the whole table."""
    question = Question(asked, read_schema(music()), cells or {})
    [prompt] = sql_parser(**settings).text.encode_prompts([question.as_prompt()])
    table = relation_types(Graph.from_tokens(prompt), settings.get("schema_relations", True))
    names = [
        *question.words,
        *question.schema.columns,
        *question.schema.tables,
    ]
    return lambda a, b: TYPES[table[names.index(a), names.index(b)]].partition(": ")[2], table


def test_links_by_name_and_by_value():
    between, _ = relations_of("Song names of Ann in 1990", {"ann": ["singer.singer_name"]})
    assert [between(word, "song.song_name") for word in ("Song", "names", "of")] == [
        "exact",
        "exact",
        "none",
    ]
    assert [between(word, "singer.singer_name") for word in ("Song", "names", "Ann")] == [
        "none",
        "partial",
        "cell",
    ]
    assert between("Song", "song") == between("song", "Song") == "exact"
    assert [
        between("1990", column) for column in ("singer.id", "song.released", "song.song_name")
    ] == ["number", "time", "none"]
    assert [between("names", word) for word in ("Song", "names", "of", "in")] == [
        "-1",
        "0",
        "1",
        "2",
    ]
    assert relations_of("Song names", linking=False)[0]("Song", "song") == "none"


def test_keys_and_the_converse_of_each_relation():
    between, table = relations_of("Song names in 1990")
    assert between("song.singerid", "singer.id") == between("song", "singer") == "refers to"
    assert between("song.singerid", "singer") == "foreign key into"
    assert [between(c, "singer") for c in ("singer.id", "singer.singer_name", "song.released")] == [
        "primary key",
        "other column",
        "default",
    ]
    assert between("song.released", "song.song_name") == "same table"
    swapped = {"refers to": "is referred to by", "1": "-1", "2": "-2"}
    swapped |= {value: key for key, value in swapped.items()}
    for (first, second), number in np.ndenumerate(table):
        pair, name = TYPES[number].split(": ")
        converse = f"{', '.join(reversed(pair.split(', ')))}: {swapped.get(name, name)}"
        assert TYPES[table[second, first]] == converse
    assert relations_of("a", schema_relations=False)[0]("song", "singer") == "default"


def database(script):
    with closing(sqlite3.connect("own.db")) as connection:
        connection.executescript(script)
    return Path("own.db")


def test_a_composite_key_is_joined_on_all_its_columns():
    schema = read_schema(
        database(
            "CREATE TABLE course (dept, num, PRIMARY KEY (dept, num));"
            "CREATE TABLE class (d, n, FOREIGN KEY (d, n) REFERENCES course)"
        )
    )
    question = Question.from_prompt(Question("a", schema).as_prompt(), Splitter())
    sql = to_sql(to_actions(parse("select * from course join class", schema), question), question)
    assert sql.replace("`", "").endswith("ON course.dept = class.d AND course.num = class.n")


def test_a_number_or_a_name_is_one_word():
    question = Question(
        "O'Neil's -5, .5 or 10,000.25 in 1990,1991 (2017-10-15)", read_schema(music())
    )
    words = " ".join(question.words)
    assert words == "O'Neil ' s -5 , .5 or 10,000.25 in 1990 , 1991 ( 2017-10-15 )"
    gold = parse("select id from singer where id between -5 and 10000.25", question.schema)
    assert to_sql(to_actions(gold, question), question).endswith("BETWEEN -5 AND 10000.25")


def printed_again(asked, condition):
    question = Question(asked, read_schema(music()))
    gold = parse(f"select id from singer where id {condition}", question.schema)
    return to_sql(to_actions(gold, question), question)


@pytest.mark.parametrize(
    ("asked", "value"),
    [
        ("有多少宠物的体重比25大", "25"),
        ("2014或2015年有多少演唱会", "2015"),
        ("哪些低于-2.5度", "-2.5"),
        ("哪些超过\uff12\uff15", "25"),
        ("哪些低于\uff0d\uff12\uff0e\uff15度", "-2.5"),
        ("谁住在北京市", "'北京'"),
        ("谁住在New York市", "'New York'"),
        ("タワーは何個ありますか", "'タワー'"),
        ("무게가 25보다 큰 것은?", "25"),
        ("น้ำหนักมากกว่า25กิโล", "25"),
    ],
)
def test_a_value_is_found_in_a_script_without_spaces(asked, value):
    assert printed_again(asked, f"= {value}").endswith(f" = {value}")


@pytest.mark.parametrize(
    ("asked", "condition"),
    [
        ("Who is aged 20-30?", "BETWEEN 20 AND 30"),
        ("Which cost 1,000-2,500.5, or so?", "BETWEEN 1000 AND 2500.5"),
        ("哪些在20-30岁", "BETWEEN 20 AND 30"),
        ("Who won 3-1?", "= '3-1'"),
        ("Whose name starts with A?", "LIKE 'A%'"),
        ("Whose name does not end in 's?", "NOT LIKE '%s'"),
        ("Whose name has 12 in it?", "LIKE '%12%'"),
        ("Who is called Ann?", "LIKE 'Ann'"),
    ],
)
def test_ranges_and_patterns_come_back_as_they_were_written(asked, condition):
    assert printed_again(asked, condition).endswith(f" {condition}")


def test_every_number_in_a_question_of_cspider_is_a_word(real_data):
    rows = json.loads((real_data / "cspider/dev.json").read_text(encoding="utf-8"))
    between_characters = re.compile(r"(?<=[\u4e00-\u9fff])[0-9]+(?=[\u4e00-\u9fff])")
    numbers = [(n, r["question"]) for r in rows for n in between_characters.findall(r["question"])]
    assert len(numbers) > 100
    assert all(number in Splitter().words(question) for number, question in numbers)


def test_chinese_names_and_cells_are_linked():
    file = database(
        "CREATE TABLE 宠物 (体重 INT, 城市 TEXT); INSERT INTO 宠物 VALUES (1, '北京市')"
    )
    schema = read_schema(file)
    [prompt] = parser_prompts(sql_parser(), ["北京的体重比25大"], schema, file)
    question = Question.from_prompt(prompt, Splitter())
    names = [*question.words, *schema.columns, *schema.tables]
    assert {(names[a], names[b], link.name) for (a, b), link in links(question).items()} == {
        ("北", "宠物.城市", "CELL"),
        ("京", "宠物.城市", "CELL"),
        ("体", "宠物.体重", "EXACT"),
        ("重", "宠物.体重", "EXACT"),
        ("25", "宠物.体重", "NUMBER"),
    }


def test_views_and_virtual_tables_do_not_stand_in_the_way(messages):
    file = database(
        """
        CREATE VIRTUAL TABLE notes USING fts5(body); INSERT INTO notes VALUES ('a cat');
        CREATE TABLE old (a); CREATE VIEW broken AS SELECT a FROM old; DROP TABLE old;
        CREATE VIEW endless AS WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n FROM r)
            SELECT n FROM r;
        """
    )
    schema = read_schema(file)
    assert list(schema.tables) == ["notes", "endless"] and "the view broken" in messages.text
    assert columns_with_words(file, schema, {"cat"}, Splitter()) == {"cat": ["notes.body"]}
    for source in ("notes", "(select n from endless limit 1)"):
        assert execute(file, f"select count(*) from {source}", 60) == [(1,)]


def test_columns_that_cannot_be_told_apart_are_named():
    with pytest.raises(fw.UserError, match=r'two columns that are "t.é"'):
        read_schema(database('CREATE TABLE t ("É", "é")'))
