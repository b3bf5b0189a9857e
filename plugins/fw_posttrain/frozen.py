"""Checking that a teacher or a reference can read a batch."""

from fw import Batch, Model, UserError
from fw.core import ReadsText


def check_lengths(frozen: Model, batch: Batch, role: str) -> None:
    """The data was cut to fit the model that trains, which may have more positions."""
    if not isinstance(frozen, ReadsText):
        return
    for example in batch.examples:
        if frozen.text.fit(example, frozen.text.max_length) is not example:
            raise UserError(
                f"{example.where} has {len(example)} tokens, and the {role} only "
                f"{frozen.text.max_length} positions. Lower the data's max_length."
            )
