import subprocess
import sys
from pathlib import Path
from typing import Literal, Protocol

import attrs
import pytest

import fw
from fw.config import Count
from fw.config.construct import canonical
from fw.config.docstrings import argument_meanings, description


class Part(Protocol): ...


class Tool(Protocol): ...


fw.declare_kind("test_part", Part)
fw.declare_kind("test_tool", Tool, ["owner"])


@attrs.frozen
class Size:
    width: Count
    unit: Literal["cm", "inch"] = "cm"


@fw.register("test_tool", "hammer")
@attrs.frozen
class Hammer:
    owner: str
    weight: float = 1.0


@fw.register("test_part", "box")
@attrs.frozen
class Box:
    rate: "float" = 0.5
    count: int = 1
    open: bool = False
    size: Size | None = None
    pair: tuple[float, float] = (0.0, 0.0)
    labels: dict[str, list[str]] | None = None
    file: Path | None = None
    inner: Part | None = None
    tool: fw.Lazy[Tool] = fw.Lazy("test_tool", "hammer")


def box(**arguments):
    return fw.build("test_part", {"name": "box", **arguments})


def test_every_supported_annotation_is_built():
    built = box(
        rate=1,
        count=2.0,
        size={"width": 3},
        pair=[1, 2],
        labels={"a": ["b"]},
        file="train.csv",
        inner="box",
        tool={"weight": 2},
    )
    assert (type(built.rate), type(built.count)) == (float, int)
    assert (built.size, built.pair, built.labels) == (Size(3), (1.0, 2.0), {"a": ["b"]})
    assert built.file == Path.cwd() / "train.csv"
    assert isinstance(built.inner, Box)
    assert built.tool.build("me") == Hammer("me", 2.0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rte": 1}, 'test_part: unknown key "rte" for test_part "box". Did you mean "rate"?'),
        ({"rate": "0.1"}, 'test_part.rate: expected a number; got "0.1". Write the value without'),
        ({"count": 1.5}, "test_part.count: expected a whole number; got 1.5"),
        ({"count": True}, "test_part.count: expected a whole number; got true"),
        ({"open": 1}, "test_part.open: expected true or false"),
        ({"size": {}}, 'test_part.size: "width" is missing'),
        ({"size": {"width": 0}}, "test_part.size.width: expected a whole number, at least 1"),
        ({"size": {"width": 1, "unit": "inc"}}, 'Did you mean "inch"?'),
        ({"pair": [1]}, "test_part.pair: expected a list of 2"),
        ({"labels": {"a": "b"}}, "test_part.labels.a: expected a list (each a string)"),
        ({"inner": "bx"}, 'test_part.inner: unknown test_part "bx". Did you mean "box"?'),
        ({"inner": {"rate": 1}}, 'test_part.inner: "name" must pick the test_part'),
        ({"tool": {"owner": "x"}}, 'test_part.tool: unknown key "owner"'),
        ({"file": "trian.csv"}, 'file: "trian.csv" does not exist. Did you mean "train.csv"?'),
    ],
)
def test_a_mistake_names_its_place_and_fix(arguments, message):
    with pytest.raises(fw.UserError) as error:
        box(**arguments)
    assert message in str(error.value)


def test_nothing_is_built_until_all_is_checked():
    built = []

    @fw.register("test_part", "recorder")
    def recorder():
        built.append(1)

    with pytest.raises(fw.UserError):
        box(inner="recorder", tool={"weight": "heavy"})
    assert not built


def test_an_unsupported_signature_is_explained():
    @fw.register("test_part", "bare")
    def bare(size=1): ...

    @fw.register("test_part", "odd")
    def odd(size: set[int]): ...

    with pytest.raises(fw.UserError, match=r'"size" of .*bare has no type annotation'):
        fw.build("test_part", "bare")
    with pytest.raises(fw.UserError, match=r"cannot give an argument annotated set\[int\]"):
        fw.build("test_part", {"name": "odd", "size": [1]})


def test_a_component_that_lacks_a_method_is_named():
    @fw.register("objective", "test_weightless")
    def weightless():
        return lambda model, batch: {}

    with pytest.raises(fw.UserError, match="weightless lacks weight"):
        fw.build("objective", "test_weightless")


def test_writing_a_default_out_changes_nothing():
    spelled = {"name": "box", "rate": 0.5, "pair": [0, 0], "tool": {"name": "hammer", "weight": 1}}
    assert canonical(fw.Lazy("test_part", spelled)) == canonical(fw.Lazy("test_part", "box"))
    assert canonical(fw.Lazy("test_part", spelled | {"rate": 1})) == {"name": "box", "rate": 1.0}


def test_a_syntax_error_does_not_import_torch():
    Path("bad.jsonnet").write_text("{")
    command = "fw.cli.main('train --config bad.jsonnet --logdir x'.split())"
    code = f"import sys, fw.cli; assert {command} == 2 and 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@attrs.frozen
class Described:
    """A base.
    Args:
        size (int): How many
            there are.
    """

    size: int = 1
    rate: float = 0.5
    """How fast."""


def test_a_class_without_source_inherits_the_meanings_of_its_arguments():
    typed_in = type("TypedIn", (Described,), {"__module__": "console"})
    assert argument_meanings(typed_in) == {"size": "How many there are.", "rate": "How fast."}
    assert description(Described) == "A base."
