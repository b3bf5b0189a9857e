import pytest

from tests.models.architectures import ARCHITECTURES
from tests.models.zoo import PAGE, Family


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_family_gives_the_results_of_transformers_as_the_manual_says(name, tmp_path):
    assert Family(name, tmp_path).row() in PAGE.read_text().splitlines()
