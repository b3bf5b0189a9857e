import functools
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import fw
import fw_parsing
from fw.cli import main
from fw.core import Episode
from fw.core.runs.stored_models import read_model, write_model
from fw_parsing.layers import IMPOSSIBLE
from fw_parsing.spider.database import columns_with_words, read_schema
from fw_parsing.spider.prompts import parser_prompts
from fw_parsing.sql import nodes
from fw_parsing.sql.attention import RelationAttention, in_groups
from fw_parsing.sql.graph import Graph
from fw_parsing.sql.linking import Link, links
from fw_parsing.sql.question import Question, Splitter
from fw_parsing.sql.relations import TYPES
from tests.meta.learners import learner_for
from tests.models import encoders
from tests.plugins.parsing.databases import QUESTIONS, music, parser_config, sql_parser
from tests.support.helpers import model_config, train

CPU = torch.device("cpu")


def bert(family="bert", **settings):
    """Its 72 positions take one of the generated schemas in one or two passes."""
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return encoders.pretrained(family, folder=family, **dropouts, **settings)


def examples_for(model, **more):
    return fw.build("dataset", QUESTIONS | more).examples(model)


def experiment(model=None, data=None, **stage):
    data = QUESTIONS | (data or {})
    stage = {"max_steps": 1, "batch_size": 12, "evaluators": []} | stage
    return {"model": model or parser_config(), "data": {"train": data, "val": data}, "train": stage}


def test_gathered_attention_is_the_formula():
    torch.manual_seed(0)
    attention, sizes = RelationAttention(8, 2), [7, 6, 3]
    relations = [np.random.default_rng(n).integers(len(TYPES), size=(n, n)) for n in sizes]
    states = torch.randn(sum(sizes), 8)

    def by_formula(own, types):
        q, k, v = attention.inputs(own).view(-1, 3, 2, 4).unbind(1)
        a, b = (
            table[torch.tensor(types)][:, :, None]
            for table in (attention.relation_keys, attention.relation_values)
        )
        weights = ((q[:, None] * (k[None] + a)).sum(-1) / 2).softmax(1)
        return attention.output((weights[..., None] * (v[None] + b)).sum(1).flatten(1))

    expected = torch.cat(list(map(by_formula, states.split(sizes), relations)))
    torch.testing.assert_close(attention(states, in_groups(relations, CPU)), expected)

    torch.nn.init.zeros_(attention.relation_keys)
    torch.nn.init.zeros_(attention.relation_values)
    q, k, v = attention.inputs(states[:7]).view(-1, 3, 2, 4).permute(1, 2, 0, 3)
    plain = torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1)
    torch.testing.assert_close(
        attention(states, in_groups(relations, CPU))[:7], attention.output(plain)
    )


@torch.no_grad()
@pytest.mark.parametrize("family", [None, "bert", "mpnet"])
def test_steps_give_the_logits_of_one_pass_whatever_else_is_in_the_batch(family):
    model = sql_parser(pretrained=family and bert(family))
    examples = examples_for(model)
    alone = [model(fw.Batch([each])) for each in examples]
    assert all(
        (own[range(len(own)), each.target] > IMPOSSIBLE).all()
        for own, each in zip(alone, examples, strict=True)
    )
    together = model(fw.Batch(examples)).split([each.scored for each in examples])
    for own, shared in zip(alone, together, strict=True):
        torch.testing.assert_close(shared[:, : own.shape[1]], own, rtol=0, atol=1e-4)

    rows, steps = [3, 1, 6], model.begin([examples[n].prompt for n in (3, 1, 6)])
    for position, order in enumerate([[2, 0, 0, 1], [1, 3, 0, 2], *[None] * 7]):
        for row, logits in zip(rows, steps.logits, strict=True):
            expected = alone[row][position]
            legal = (expected > IMPOSSIBLE).nonzero()[:, 0]
            assert logits.isfinite().nonzero()[:, 0].equal(legal)
            torch.testing.assert_close(logits[legal], expected[legal], rtol=0, atol=1e-4)
        rows = [rows[n] for n in order] if order else rows
        tokens = torch.tensor([examples[row].target[position] for row in rows])
        steps.advance(tokens, order and torch.tensor(order))


def test_an_untrained_model_always_parses():
    decoders = {"greedy": "greedy", "beam": {"name": "beam", "max_new_tokens": 30}}
    decoders |= {"cut": {"max_new_tokens": 3}, "sample": {"name": "sample", "min_new_tokens": 40}}
    evaluators = [{"name": "spider", "label": k, "decoder": each} for k, each in decoders.items()]
    config = experiment() | {
        "train": None,
        "stages": [{"id": "test", "name": "evaluate", "evaluators": evaluators}],
    }
    scores = train(config).results["test"]
    assert [scores[f"{label}/parsed"] for label in decoders] == [100] * 4


@torch.no_grad()
def test_a_long_schema_is_read_in_passes_that_each_have_the_question():
    model = sql_parser(pretrained=bert(max_position_embeddings=40))
    [prompt] = model.text.encode_prompts([Question("the cat", read_schema(music())).as_prompt()])
    graph = Graph.from_tokens(prompt)
    passes, by_node = list(nodes.encoder_passes(graph, model.bert)), {}
    assert len(passes) > 1 and all(pieces[:4] == [2, 5, 6, 3] for pieces, _, _ in passes)
    for pieces, owners, _ in passes:
        types = torch.tensor([[0] * 4 + [1] * (len(pieces) - 4)])
        states = model.bert.network(torch.tensor([pieces]), token_type_ids=types)[0][0]
        for node, state in zip(owners, states, strict=True):
            by_node.setdefault(node, []).append(state)
    expected = torch.stack([torch.stack(by_node[n]).mean(0) for n in range(sum(graph.counts))])
    found = nodes.pretrained_states(model.bert, fw.Batch([]), [graph])
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    with pytest.raises(fw.UserError, match="Shorten the question"):
        model.text.encode_prompts([Question("the " * 40, read_schema(music())).as_prompt()])


def test_the_second_order_meta_gradient_matches_finite_differences_with_bert_left_out():
    model = sql_parser(pretrained=bert()).double().train()
    examples, rate = examples_for(model), 0.3
    inner, outer = fw.Batch(examples[:3]), fw.Batch(examples[6:9])
    learner = learner_for(model, {"name": "maml", "inner_lr": rate, "adapt": ["!bert"]})
    learner(Episode(inner, [outer]))
    weights = {n: p for n, p in model.named_parameters() if p.grad is not None}
    assert any(name.startswith("bert") for name in weights)

    def value(direction, size):
        moved = {
            n: (p + size * direction.get(n, 0)).detach().requires_grad_()
            for n, p in weights.items()
        }

        def loss(at, batch):
            return batch.token_losses(torch.func.functional_call(model, at, (batch,))).mean()

        first = loss(moved, inner)
        slopes = dict(zip(moved, torch.autograd.grad(first, list(moved.values())), strict=True))
        adapted = {n: p if n.startswith("bert") else p - rate * slopes[n] for n, p in moved.items()}
        return (first + loss(adapted, outer)).item()

    for of_bert in (True, False):
        direction = {
            n: torch.randn_like(p) for n, p in weights.items() if n.startswith("bert") == of_bert
        }
        slope = sum((weights[n].grad * each).sum().item() for n, each in direction.items())
        assert slope == pytest.approx(
            (value(direction, 1e-6) - value(direction, -1e-6)) / 2e-6, rel=1e-5
        )


def test_a_query_outside_the_grammar_is_not_trained_on_but_is_scored(messages):
    rows = json.loads(Path(QUESTIONS["path"]).read_text())[:2]
    rows[1]["query"] = "SELECT max(age - id) FROM person"
    Path("two.json").write_text(json.dumps(rows))
    both = train(
        experiment(
            data={"path": "two.json"}, max_steps=30, optimizer={"lr": 0.02}, evaluators=["spider"]
        )
    )
    assert "cannot express 1 of 2 queries" in messages.text
    assert both.results["train"]["val/exact_match"] == 50
    first = train(
        experiment(data={"path": "two.json", "limit": 1}, max_steps=30, optimizer={"lr": 0.02}),
        "first",
    )
    assert both.metrics[0]["train/loss"] == pytest.approx(first.metrics[0]["train/loss"], rel=1e-4)


def test_an_alias_is_learned_as_the_table_of_its_own_select():
    text, prompt = sql_parser().text, Question("?", read_schema(music())).as_prompt()
    sql = "select {0}.singer_name from singer as {0} except select a.song_name from song as a"
    reused, apart = text.encode([prompt] * 2, [sql.format("a"), sql.format("b")])
    assert reused.weight == 1 and reused.target == apart.target


@pytest.mark.parametrize(("released", "words", "pattern"), [(False, 6, "A%"), (True, 2, "%A%")])
def test_a_saved_parser_keeps_its_words_and_its_grammar(released, words, pattern, tmp_path):
    model = sql_parser()
    if released:
        model.reshape({})
    write_model(tmp_path, model)
    model, prompt = read_model(tmp_path), Question("体重比25大 A", read_schema(music())).as_prompt()
    [example] = model.text.encode([prompt], ["select id from singer where id like 'A%'"])
    assert len(Graph.from_tokens(example.prompt).nodes.words) == words
    assert model.text.decode(example.target, prompt).endswith(f"LIKE '{pattern}'")
    assert model.target_log_probs(fw.Batch([example], torch.device("cpu"))).min() > -20


def test_values_are_linked_where_a_database_is_given(messages):
    found = columns_with_words(
        music(), read_schema(music()), {"ann", "o'neil", "1990", "'); --"}, Splitter()
    )
    assert found == {
        "ann": ["singer.singer_name", "song.song_name"],
        "o'neil": ["singer.singer_name"],
    }
    Path("databases/town").mkdir(parents=True)
    with closing(sqlite3.connect("databases/town/town.sqlite")) as connection:
        connection.executescript(
            "CREATE TABLE person (id, name, age); CREATE TABLE pet (owner_id, kind);"
            "INSERT INTO pet VALUES (1, 'A Rare cat')"
        )
    model = sql_parser()
    with pytest.raises(fw.UserError, match="2 of 3 databases are missing"):
        examples_for(model, databases="databases")
    town = functools.partial(examples_for, model, only=["town"])
    pairs = zip(town(), town(databases="databases"), strict=True)
    changed = [linked for plain, linked in pairs if plain.prompt != linked.prompt]
    assert [each.target for each in changed] == [examples_for(model)[3].target]
    shutil.copy(music(), "databases/town/town.sqlite")
    with pytest.raises(fw.UserError, match=r"town.sqlite.*no such table: person"):
        town(databases="databases")


@pytest.mark.parametrize(
    ("asked", "linked"),
    [
        ("Who has 555-1234?", ["555", "-", "1234"]),
        ("谁有555-1234", ["555", "-", "1234"]),
        ("Who has 555 or 555-9999?", []),
    ],
)
def test_a_cell_that_looks_like_a_range_is_linked_only_as_a_whole(asked, linked):
    file = Path("book.sqlite")
    with closing(sqlite3.connect(file)) as connection:
        connection.executescript("CREATE TABLE t (phone); INSERT INTO t VALUES ('555-1234')")
    [prompt] = parser_prompts(sql_parser(), [asked], read_schema(file), file)
    question = Question.from_prompt(prompt, Splitter())
    found = [word for (word, _), link in links(question).items() if link == Link.CELL]
    assert [question.words[word] for word in found] == linked


def test_fw_generate_answers_about_a_sqlite_file_and_runs_only_on_request(capsys):
    run = train(experiment(max_steps=120, optimizer={"lr": 0.01}, save_every_n=None))
    before, sql = music().read_bytes(), "SELECT count(*) FROM `Song`"
    command = ["generate", str(run.path), "--prompt", "How many songs are there?"]

    def printed(*flags, status=0):
        capsys.readouterr()
        assert main([*command, *flags]) == status
        return capsys.readouterr()[1 if status else 0]

    assert printed("--database", str(music())) == f"{sql}\n"
    assert printed("--database", str(music()), "--execute") == f"{sql}\n3\n"
    assert music().read_bytes() == before
    assert "Give fw generate --database FILE" in printed(status=2)
    assert "cannot read train.csv as a SQLite database" in printed(
        "--database", "train.csv", status=2
    )
    assert "there is no file" in printed("--database", "absent.db", status=2)
    with pytest.raises(fw.UserError, match='its "rows" would be replaced'):
        fw.generate(
            run.path, [{"prompt": "a", "rows": 1}], wrapper=fw_parsing.Database(music(), True)
        )
    fw.export(run, "exported")
    [row] = fw.generate("exported", [command[-1]], wrapper=fw_parsing.Database(music(), True))
    assert row == {
        "prompt": command[-1],
        "output": sql,
        "finished": True,
        "rows": [[3]],
        "more_rows": False,
    }


def test_a_text_model_gets_keys_and_types_and_cannot_write_to_the_database():
    model = fw.build("model", model_config("t5"))
    style = {"keys": True, "types": True, "links": False}
    assert examples_for(model, **style)[0].prompt_text == (
        "How many pets are there ? | person : id ( number primary ) name ( text ) age ( number ) "
        "| pet : owner_id ( number references person . id ) kind ( text )"
    )
    database = fw_parsing.Database(music(), execute=True)
    [prompt] = database.prompts(model, ["Who?"], QUESTIONS | style)
    assert "mentor ( number references singer . id ) | song : song_name ( text )" in prompt
    assert "not authorized" in database.columns(model, "delete from song")["error"]
    assert database.show(database.columns(model, "select song_name , null from song")).endswith(
        "\n\\xff\tNULL"
    )


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (parser_config(), {"links": False}, "give the model linking: false"),
        (model_config("t5"), {"databases": "."}, "only the model 'sql_parser'"),
    ],
)
def test_a_setting_that_the_model_would_ignore_is_refused(model, data, message):
    with pytest.raises(fw.UserError, match=message):
        train(experiment(model, data))
