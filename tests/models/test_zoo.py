import pytest

from tests.models.architectures import ARCHITECTURES
from tests.models.zoo import PAGE, Family
from tests.support.matrix import cases

ONE_OF_EACH_DESIGN = [
    "bart",
    "bloom",
    "gemma2",
    "gemma3",
    "gpt2",
    "jamba",
    "llama",
    "mamba",
    "mixtral",
    "t5",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", cases({name: name for name in ARCHITECTURES}, ONE_OF_EACH_DESIGN))
def test_a_family_gives_the_results_of_transformers_as_the_manual_says(name, tmp_path):
    assert Family(name, tmp_path).row() in PAGE.read_text().splitlines()
