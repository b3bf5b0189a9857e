"""What the metrics share."""

from collections import Counter
from collections.abc import Sequence

from fw.config import UserError

References = Sequence[Sequence[str]]


def check_aligned(predictions: Sequence[str], references: References) -> None:
    # A bare string would be read as a list of one-letter references, and give a wrong score.
    if isinstance(predictions, str) or any(isinstance(g, str) or not g for g in references):
        raise UserError(
            "give a list of predictions, and for each a list of one or more references."
        )
    if not predictions or len(predictions) != len(references):
        raise UserError(
            f"there are {len(predictions)} predictions and {len(references)} lists of references. "
            "Give one list for each prediction."
        )


def ngrams(words: Sequence[str], order: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[offset:] for offset in range(order)), strict=False))
