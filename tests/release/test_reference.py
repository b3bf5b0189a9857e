"""The reference pages are up to date, and everything in them is described."""

import re

import pytest

from fw.cli.list import documented_arguments
from fw.config.docstrings import description
from tools import references


@pytest.mark.parametrize("page", references.PAGES, ids=lambda page: page.name)
def test_a_reference_page_is_up_to_date(page):
    assert references.PAGES[page]() == page.read_text("utf-8"), "run python -m tools.references"


def test_every_component_and_each_of_its_arguments_has_a_sentence():
    for component in references.components():
        assert description(component.factory), component.provider
        for each in documented_arguments(component):
            assert re.fullmatch(r"\S+( \S+)+\.", each.meaning), f"{component.provider}: {each.name}"


def test_every_exported_class_and_function_has_a_docstring():
    defined = [each for each in references.exports() if references.is_defined(each[2])]
    assert [name for _, name, value in defined if not references.own_docstring(value)] == []
