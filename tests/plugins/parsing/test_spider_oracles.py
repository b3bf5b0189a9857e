"""Against the official evaluator's own results, which the data's SOURCE.md records."""

import json
from collections import Counter

import pytest

from fw_parsing.spider import spelling
from fw_parsing.spider.evaluator import Gold
from fw_parsing.spider.matching import hardness
from fw_parsing.spider.query import Query, parse
from fw_parsing.spider.schema import read_schemas

FAILING = """
1-2 21-22 25-26 34-35 44-45 52-55 58-59 62-63 66-67 76-81 84-87 90-93 96-99 106-107 109 114-117
120-121 124 130-131 134-135 139 148-149 162-163 166 168-169 172-179 190-193 208-238 240-245 249 254
256-259 266-267 284-285 288-289 292-293 298-299 308-309 312-313 318-319 324-325 339 341-347 354-355
358-361 370 378-379 382-383 390-391 406-409 420-422 429 432-433 450-451 486-487 502 510-511 516
522-523 530-531 534 538-543 546-551 554-555 562-563 568-569 577 594-595 659-661 697 699-700 725-728
739-746 749-750 753-762 765-766 769-772 775-778 785-788 795-796 809-812 819-822 859-862 875-876
885-894 897-898 901-902 905-918 923-924 927-932 935-938 943-944 951-952 959-960 963-964 1009-1010
1023-1024 1031 1033-1034
"""
RUNNABLE = "1-2 11-12 15-30 32-47 50-67 74-83 86-87 823-824 827-862"
RIGHT_BY_EXECUTION = """
11-12 15-16 19-20 23-24 27-30 36-37 50-53 60-61 74-75 86-87 823-824 829-834 837-846 849-856 861-862
"""
LEVELS = ["easy", "medium", "hard", "extra"]


def numbers(ranges):
    ends = [list(map(int, each.split("-"))) for each in ranges.split()]
    return [number for each in ends for number in range(each[0], each[-1] + 1)]


@pytest.fixture
def spider(real_data):
    return real_data / "spider"


@pytest.fixture
def schemas(spider):
    return read_schemas(spider / "tables.json")


def lines(file):
    return [line.strip().split("\t") for line in file.read_text().splitlines()]


def by_level(golds):
    counts = Counter(hardness(gold.query) for gold in golds)
    return [counts[level] for level in LEVELS]


def test_the_example_pair_fails_on_the_same_lines(spider, schemas):
    golds = [Gold(text, schemas[name], "") for text, name in lines(spider / "gold_example.txt")]
    texts = [line[0] for line in lines(spider / "pred_example.txt")]
    right = [gold.matches(gold.read(text)) for gold, text in zip(golds, texts, strict=True)]
    assert [number for number, each in enumerate(right, 1) if not each] == numbers(FAILING)
    assert sum(right) == 721
    assert by_level(golds) == [250, 440, 174, 170]
    assert by_level(g for g, each in zip(golds, right, strict=True) if each) == [213, 317, 125, 66]


def outline(query):
    """Of our parse: what the official one states in the same terms."""
    conditions = [*query.where.items, *query.having.items]
    return [
        query.distinct,
        [(aggregate, [c.name for c in each.columns]) for aggregate, each in query.select],
        [outline(each) if isinstance(each, Query) else each for each in query.tables],
        [(each.negated, each.subject.columns[0].name) for each in conditions],
        [outline(each.operands[0]) for each in conditions if isinstance(each.operands[0], Query)],
        [column.name for column in query.group],
        (query.direction, query.limit),
        query.right and (query.set_operator, outline(query.right)),
    ]


def official_outline(sql, schema):
    tables = list(schema.tables)
    names = ["*", *(f"{table}.{column}" for table in tables for column in schema.tables[table])]
    aggregates = [None, "max", "min", "count", "sum", "avg"]
    conditions = sql["where"][::2] + sql["having"][::2]
    operator = next((key for key in ("intersect", "union", "except") if sql[key]), None)
    return [
        sql["select"][0],
        [(aggregates[a], [names[c[1]] for c in unit[1:] if c]) for a, unit in sql["select"][1]],
        [
            official_outline(each, schema) if kind == "sql" else tables[each]
            for kind, each in sql["from"]["table_units"]
        ],
        [(each[0], names[each[2][1][1]]) for each in conditions],
        [official_outline(each[3], schema) for each in conditions if isinstance(each[3], dict)],
        [names[column[1]] for column in sql["groupBy"]],
        (sql["orderBy"][0] if sql["orderBy"] else None, sql["limit"]),
        operator and (operator, official_outline(sql[operator], schema)),
    ]


def test_the_development_set_parses_as_it_does_officially(spider, schemas):
    rows = json.loads((spider / "dev.json").read_text())
    golds = [Gold(row["query"], schemas[row["db_id"]], "") for row in rows]
    assert by_level(golds) == [248, 446, 174, 166]
    for row, gold in zip(rows, golds, strict=True):
        assert outline(gold.query) == official_outline(row["sql"], gold.schema), gold.text


def test_a_model_that_wrote_its_targets_would_be_right(spider, schemas):
    wrong = []
    for text, name in lines(spider / "dev_gold.sql"):
        gold = Gold(text, schemas[name], "")
        if not gold.matches(parse(spelling.as_sql(spelling.target(text)), gold.schema)):
            wrong.append(text)
    assert wrong == []


def test_execution_on_the_department_store(spider, schemas):
    name, databases = "department_store", spider / "database"
    texts = [text for text, each in lines(spider / "train_gold.sql") if each == name]
    golds = [Gold(text, schemas[name], "") for text in texts]
    respelled = [spelling.as_sql(spelling.target(text)) for text in texts]
    for predictions, expected in ((texts, 88), (respelled, 88), (texts[1:] + texts[:1], 44)):
        pairs = list(zip(golds, predictions, strict=True))
        assert sum(gold.matches(gold.read(text)) for gold, text in pairs) == expected
        assert sum(gold.gives_same_rows(text, databases, 10) for gold, text in pairs) == expected


def test_execution_of_the_example_pair(spider):
    schemas = read_schemas(spider / "spider_dk" / "tables.json")
    golds, predictions = lines(spider / "gold_example.txt"), lines(spider / "pred_example.txt")
    matched, executed = 0, []
    for number in numbers(RUNNABLE):
        (text, name), prediction = golds[number - 1], predictions[number - 1][0]
        gold = Gold(text, schemas[f"new_{name}"], "")
        matched += gold.matches(gold.read(prediction))
        if gold.gives_same_rows(prediction, spider / "spider_dk" / "database", 10):
            executed.append(number)
    assert (matched, executed) == (72, numbers(RIGHT_BY_EXECUTION))
