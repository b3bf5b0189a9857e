"""What users wrote or stored must keep working. Add to these records; take nothing out."""

import importlib
import re
import shutil
from pathlib import Path

import pytest

import fw
from fw.cli.list import documented_arguments
from fw.config.docstrings import description
from tools import references, surface


def test_the_public_surface_is_the_recorded_one():
    assert surface.surface() == surface.SURFACE.read_text("utf-8"), "run python -m tools.surface"


def test_the_record_may_grow_but_not_shrink():
    assert surface.broken("f 0:a\nf 1:b\nf c?", "f 0:a?\nf 1:new?\nf 2:b\nf c") == ["f 1:b", "f c?"]


@pytest.mark.parametrize("page", surface.REFERENCES, ids=lambda page: page.name)
def test_a_reference_page_is_up_to_date(page):
    assert surface.REFERENCES[page]() == page.read_text("utf-8"), "run python -m tools.surface"


def test_every_component_and_each_of_its_arguments_has_a_sentence():
    for component in references.components():
        assert description(component.factory), component.provider
        for each in documented_arguments(component):
            assert re.fullmatch(r"\S+( \S+)+\.", each.meaning), f"{component.provider}: {each.name}"


def test_every_exported_class_and_function_has_a_docstring():
    defined = [each for each in references.exports() if references.is_defined(each[2])]
    assert [name for _, name, value in defined if not references.own_docstring(value)] == []


def test_a_run_of_format_1_opens_whole_and_goes_on():
    stored = Path(__file__).with_name("format-1")
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    run = fw.Run("run")
    results = run.results
    assert run.info["format_version"] == 1 and list(results) == ["tokens", "train", "outputs"]
    assert [record["step"] for record in run.metrics] == [1, 2]
    assert fw.evaluate(run)["val/loss"] == pytest.approx(results["train"]["val/loss"], rel=1e-5)
    assert fw.load_model("export").state_dict().keys() == run.load_model().state_dict().keys()
    assert (
        len(fw.build("dataset", {"name": "generated", "run": "run", "stage": "outputs"}).rows) == 2
    )

    longer = fw.Experiment.load("run.jsonnet", overrides={"stages.train.max_steps": 4})
    # The loss of an unbroken run of four steps, which needs the optimizer's state to be right.
    expected = float(Path("loss-at-step-4.txt").read_text())
    assert longer.train(".", redo="outputs").results["train"]["val/loss"] == pytest.approx(
        expected, rel=1e-4
    )


def test_the_record_has_inherited_members_cached_properties_and_handed_out_objects():
    assert set(surface.SURFACE.read_text("utf-8").splitlines()) >= {
        "export fw.models.CausalLM.states",
        "export fw.models.CausalLM.predict 0:states",
        "export fw.models.Seq2SeqLM.add_tokens 0:tokens",
        "export fw.models.CausalLM.adapters",
        "export fw.Batch.targets",
        "export fw.Stage.output_dataset",
        "export fw.Training.runtime",
        "object Ranks.on_main 0:action",
    }


def test_a_released_name_imports_from_the_module_that_defined_it():
    for line in Path(__file__).with_name("imports.txt").read_text("utf-8").splitlines():
        module, name = line.split()
        assert callable(getattr(importlib.import_module(module), name))


def test_a_half_finished_run_with_format_1s_optional_parts_resumes():
    """It has a weight average, two optimizers, a table from memory, and a logged table."""
    shutil.copytree(Path(__file__).with_name("format-1-optional"), ".", dirs_exist_ok=True)
    stored = fw.Run("run")
    assert stored.info["status"] == "interrupted" and stored.stage().logged.media()[0].value
    assert stored.to_pandas()["usage/tokens_per_second"].notna().all()
    run = fw.Experiment(stored.config, "run").train(".")
    expected = float(Path("loss-at-step-4.txt").read_text())
    assert run.results["train"]["val/loss"] == pytest.approx(expected, rel=1e-4)
    assert [each.step for each in run.stage().logged.media()] == [2]
