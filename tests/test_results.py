from pathlib import Path

import pytest

import fw
from fw.config.jsonnet import evaluate_file, evaluate_value
from tests.support.helpers import ROOT
from tools.results import pages
from tools.results.studies import STUDIES


@pytest.mark.parametrize("name", STUDIES)
def test_every_method_of_a_study_is_valid_and_its_page_has_room_for_the_tables(name):
    study = STUDIES[name]
    file = ROOT / "experiments/results" / f"{study.experiment}.jsonnet"
    page = (ROOT / "docs" / f"{study.page}.md").read_text("utf-8")
    assert pages.END in page.partition(pages.start_mark(name))[2]
    for method in study.methods:
        fw.Experiment.load(file, args=evaluate_value(study.arguments, "") | {"method": method})


def test_only_the_marked_tables_of_a_page_are_replaced():
    def page(first):
        own, other = (f"{pages.start_mark(name)}\n\n" for name in ("a", "b"))
        return f"Before.\n\n{own}{first}\n\n{pages.END}\n\n{other}kept\n\n{pages.END}\n"

    Path("page.md").write_text(page("old"))
    reports = [f"<!-- mark -->\n\nscores\n\nFrom {each}:\n\n{each}\n" for each in "xy"]
    pages.replace_tables(Path("page.md"), "a", reports)
    assert Path("page.md").read_text() == page("scores\n\nFrom x:\n\nx\n\nFrom y:\n\ny")


@pytest.mark.parametrize(
    ("method", "rates"), [("bert", [5e-4, 5e-4]), ("cnn", [2.5e-4, 1.5625e-5])]
)
def test_the_gan_has_the_rates_that_its_authors_had_in_effect(method, rates):
    config = evaluate_file(ROOT / "experiments/gan/paper.jsonnet", f"{{method: '{method}'}}")
    stages = {each["id"]: each for each in config["stages"]}
    rules = [stages["likelihood"], stages["adversarial"]]
    rules.append(stages["adversarial"]["algorithm"]["generator_updates"])
    assert [each["optimizer"]["lr"] for each in rules] == pytest.approx([1e-3, *rates])
    assert [stages[id_]["model"]["checkpoint"] for id_ in ("last", "after")] == ["last", "best"]
