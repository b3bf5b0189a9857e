from pathlib import Path

import pytest

import fw
from fw.config.jsonnet import evaluate_file


def evaluate(source, *overrides, args=None):
    Path("exp.jsonnet").write_text(source)
    return evaluate_file(Path("exp.jsonnet"), args, overrides)


def test_derived_values_follow_an_override():
    source = (
        "{ lr:: 1, data: { train: { n: 1 }, val: self.train + { m: self.n } }, twice: 2 * $.lr }"
    )
    assert evaluate(source, "data.train.n=5", "lr=4") == {
        "data": {"train": {"n": 5}, "val": {"n": 5, "m": 5}},
        "twice": 8,
    }


def test_imports_look_in_installed_packages_after_the_files_folder(monkeypatch):
    package = Path("site/some_plugin")
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("raise AssertionError('it was imported')")
    (package / "lib.libsonnet").write_text("'shipped'")
    monkeypatch.syspath_prepend(package.parent.resolve())
    source = "{ found: import 'some_plugin/lib.libsonnet' }"
    assert evaluate(source) == {"found": "shipped"}

    Path("some_plugin").mkdir()
    Path("some_plugin/lib.libsonnet").write_text("'nearer'")
    assert evaluate(source) == {"found": "nearer"}
    with pytest.raises(fw.UserError, match="there is no file"):
        evaluate("import 'some_plugin/other.libsonnet'")


def test_set_works_through_both_shorthands():
    result = evaluate("{ train: { optimizer: 'sgd' } }", "stages.train.optimizer.lr=3e-4")
    assert result == {"train": {"optimizer": {"name": "sgd", "lr": 3e-4}}}


def test_set_finds_list_items_by_id_name_and_position():
    source = "{ stages: [{ id: 'a', n: 1, m: self.n }, { n: 2 }], loggers: ['x', 'y'] }"
    overrides = ["stages.a.n=7", "train.n=8", "loggers.y.k=1", "loggers[0]=z"]
    assert evaluate(source, *overrides) == {
        "stages": [{"id": "a", "n": 7, "m": 7}, {"n": 8}],
        "loggers": ["z", {"name": "y", "k": 1}],
    }


def test_replacing_a_component_drops_its_old_arguments():
    result = evaluate("{ a: { name: 'adamw', eps: 1 } }", "a={name: 'sgd'}", "b.c=1")
    assert result == {"a": {"name": "sgd"}, "b": {"c": 1}}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3e-4", 3e-4),
        ("-2", -2),
        (".5", 0.5),
        ("null", None),
        ("[1, 'a']", [1, "a"]),
        ("'12'", "12"),
        ("org/model-1.5", "org/model-1.5"),
        ("2024-01-02", "2024-01-02"),
        ("007", "007"),
        ("dönnées=x.csv", "dönnées=x.csv"),
        ("", ""),
    ],
)
def test_values_of_set(text, value):
    assert evaluate("{}", f"a={text}") == {"a": value}


def test_config_args_are_code_and_merge_over_defaults():
    source = "function(args) ({ lr: 1, opt: { a: 1 } } + args)"
    assert evaluate(source, args="{lr: 3e-4, opt+: {b: 2}}") == {
        "lr": 3e-4,
        "opt": {"a": 1, "b": 2},
    }
    assert evaluate(source)["lr"] == 1
    assert evaluate("function(args={n: 2}) args") == {"n": 2}


def test_an_argument_that_is_only_tested_for_has_an_effect():
    assert evaluate("function(args) { a: 'debug' in args }", args="{debug: true}") == {"a": True}


def test_deep_recursion_works():
    assert evaluate("local f(n) = if n == 0 then 0 else 1 + f(n - 1); { a: f(600) }") == {"a": 600}


@pytest.mark.parametrize(
    ("source", "overrides", "args", "expected"),
    [
        ("{\n a: 1\n b: 2 }", [], None, ["exp.jsonnet:3:", "comma", "3 | b: 2"]),
        ("{\n a: self.b }", [], None, ["field does not exist: b", "exp.jsonnet:2:"]),
        ("import 'gone.libsonnet'", [], None, ["gone.libsonnet", "exp.jsonnet:1:"]),
        ("[]", [], None, ["an experiment is an object"]),
        ("{}", [], "{a: 1}", ["takes none", "function(args={})"]),
        ("function(args) {}", [], "{a: ", ["--config-args"]),
        ("function(args) { a: ({ rate: 1 } + args).rate }", [], "{rte: 2}", ['"rte"', '"rate"?']),
        ("{ stages: [{ id: 'sft' }] }", ["stages.x.a=1"], None, ['has no "x". It has: sft']),
        ("{ train: {} }", ["stages.x.a=1"], None, ['has no "x". It has: train']),
        ("{ stages: [] }", ["train.a=1"], None, ["stages.<id>.a"]),
        ("{ a: 1 }", ["a.b=1"], None, ["a is a number"]),
        (
            "function(args) { a: std.mergePatch({ rate: 1 }, args).rate }",
            [],
            "{rte: 2}",
            ['"rate"?'],
        ),
        ("function(args) { steps: 1 }", [], "{steps: 2}", ['"steps" has no effect']),
        ("function(args) {}", [], "lr=1", ["such as '{lr: 3e-4}'"]),
        ("{}", ["a"], None, ["PATH=VALUE"]),
        ("{}", ["a={mr} ="], None, ["quote it"]),
    ],
)
def test_errors_point_at_the_users_own_code(source, overrides, args, expected):
    with pytest.raises(fw.UserError) as error:
        evaluate(source, *overrides, args=args)
    assert all(part in str(error.value) for part in expected), str(error.value)
    assert "<fw>" not in str(error.value) and "overrides.libsonnet" not in str(error.value)
