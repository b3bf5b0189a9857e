"""Texts with labels, as a data set gives them to a model that predicts labels."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from fw.config import UserError, suggest
from fw.core.examples import Batch, Example, Tokens
from fw.core.model import Continuation, Model

_CANNOT_GENERATE = (
    "this model predicts labels, and cannot generate text. Use fw predict, or in an experiment "
    "the evaluator 'classification'."
)


class Labelled(NamedTuple):
    text: str | list[str]
    """A list holds its words."""
    pair: str | None
    label: str | list[str] | None
    origin: str


class LabelModel(Model):
    """A model that predicts labels, and no text. `forward` gives [scored, labels]."""

    labels: Sequence[str] = ()
    """The names of its classes."""
    regression: bool = False
    needs_labels: bool = False
    """Whether its classes have yet to be read from the training data."""

    @property
    def reads_pairs(self) -> bool:
        """Whether its tokens mark where the first of two texts ends, as an encoder's do."""
        return False

    def encode_labelled(self, rows: Sequence[Labelled], max_length: int | None) -> list[Example]:
        raise NotImplementedError

    def set_labels(self, labels: Sequence[str]) -> None:
        raise NotImplementedError

    def read_labels(self, read: Callable[[], Iterable[Example]]) -> None:
        """`read` encodes the training data for it."""
        raise NotImplementedError

    def output_layer(self) -> str:
        """The name of its last linear layer, which a few-shot episode replaces."""
        raise NotImplementedError

    def warn_if_untrained(self) -> None:
        """Called before its predictions leave fw."""

    def begin(self, prompts: Sequence[Tokens]) -> Continuation:
        raise UserError(_CANNOT_GENERATE)

    def target_log_probs(self, batch: Batch) -> torch.Tensor:
        """For a regression, minus the squared error."""
        return -self.losses(self(batch), batch)

    def losses(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        if self.regression:
            return (outputs[:, 0].float() - batch.targets).square()
        return batch.token_losses(outputs)

    def label_name(self, label: int | float | str) -> str:
        if isinstance(label, int) and 0 <= label < len(self.labels):
            return self.labels[label]
        return str(label)

    def check_labels(self, examples: Iterable[Example]) -> None:
        """Refuses an example without a label, or with one that the model does not have."""
        known = self.labels
        allowed = {*known, *range(len(known))}
        for example in examples:
            if example.labels is None and example.variants:
                raise UserError(
                    f"{example.where} has variants, and no label. A reward model needs regression: "
                    "true and objective: 'pairwise'. To score it on such data, give its trainer "
                    "val_data in place of evaluators."
                )
            if example.labels is None:
                raise UserError(
                    f"{example.where} has no label. Name its column, as in label: '{{category}}'."
                )
            for label in () if self.regression else example.label_list:
                if label not in allowed:
                    raise UserError(
                        f'{example.where} has the label "{label}", which training never saw and '
                        f"the model does not have. {suggest(str(label), known)} Correct the row, "
                        "or list every class in the model's labels."
                    )


def check_generates(model: Model) -> None:
    if isinstance(model, LabelModel):
        raise UserError(_CANNOT_GENERATE)


def can_generate(model: Model) -> bool:
    return type(model).begin not in (Model.begin, LabelModel.begin)
