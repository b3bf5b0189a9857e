"""A classifier's output as a reward."""

import logging
from collections.abc import Sequence

import torch

from fw.config import Count, Lazy, UserError, register, suggest
from fw.core import Batch, Example, Model
from fw.core.labels import LabelModel
from fw.core.runs.stored_models import build_model
from fw.core.text.answers import Answered, encode_answered
from fw.data import micro_batches
from fw.models.random_weights import require_trained

log = logging.getLogger(__name__)


@register("reward", "model")
class RewardModel:
    """The number that a classifier gives a prompt with its answer, or the probability of `label`.

    Without `with_prompt` it reads the answer alone, as a sentiment classifier should.

    Args:
        model: A classifier, or one that predicts a number.
        label: The class whose probability is the reward, if the model has classes.
        with_prompt: Whether the model reads the prompt too, and not only the answer.
        batch_size: The number of texts in a forward pass.
    """

    def __init__(
        self,
        model: Lazy[Model],
        label: str | None = None,
        with_prompt: bool = True,
        batch_size: Count = 16,
    ) -> None:
        built = build_model(model)
        if not isinstance(built, LabelModel):
            raise UserError("a reward model is a classifier. Use name: 'classifier'.", ".model")
        if built.regression and label is not None:
            raise UserError("this model gives a number, and has no classes. Remove it.", ".label")
        if not built.regression and label not in built.labels:
            hint = suggest(label or "", built.labels)
            raise UserError(f"name the class whose probability is the reward. {hint}", ".label")
        self.model, self.with_prompt, self.batch_size = built.eval(), with_prompt, batch_size
        self._column = None if label is None else list(built.labels).index(label)
        self._is_checked = self._has_warned = False

    def to(self, device: torch.device) -> None:
        self.model.to(device)

    def __call__(self, examples: Sequence[Example], texts: Sequence[str]) -> list[float]:
        if not self._is_checked:  # only now: in a dry run, an earlier stage has yet to train it
            require_trained(self.model)
            self._is_checked = True
        encoded = [self._encode(*each) for each in zip(examples, texts, strict=True)]
        device = next(self.model.parameters()).device
        batches = micro_batches(encoded, self.batch_size)
        outputs = torch.cat([self.model(Batch(each, device)) for each in batches]).float()
        values = outputs[:, 0] if self._column is None else outputs.softmax(-1)[:, self._column]
        return values.tolist()

    def _encode(self, example: Example, text: str) -> Example:
        if not self.with_prompt:
            row = Answered("", text.strip(), example.where)
        elif messages := example.extra.get("prompt_messages"):
            row = Answered(messages, {"role": "assistant", "content": text}, example.where)
        else:
            row = Answered(example.prompt_text, text, example.where)
        encoded = encode_answered(self.model, row, None)
        if encoded.cut and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Some samples are longer than the reward model's %s positions, so it does not see "
                "all of them. The first is one for %s.",
                self.model.text.max_length,
                example.where,
            )
        return encoded
