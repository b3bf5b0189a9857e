"""What is scored when an experiment names no evaluators."""

from collections.abc import Iterable

from fw.config import DataKey, with_defaults
from fw.core import Context, Evaluator, ReadsText
from fw.core.labels import LabelModel
from fw.core.text.format import has_no_targets
from fw.evaluation.classification import Classification
from fw.evaluation.loss_evaluator import Loss


def default_evaluators(context: Context, data: str, has_likelihood: bool = True) -> list[Evaluator]:
    """Under another objective, the model and the data need not have a likelihood at all."""
    examples, key = context.examples(data), DataKey(data)
    first = examples[0]
    if isinstance(context.model, LabelModel):
        return [Classification(data=key)] if has_likelihood or first.labels is not None else []
    model = context.model
    has_prompts_alone = isinstance(model, ReadsText) and has_no_targets(model.text, examples)
    return [Loss(key)] if has_likelihood or (first.target and not has_prompts_alone) else []


def reported_scores(evaluators: Iterable[Evaluator], context: Context) -> list[str]:
    """Of their `scores`, those that they have for this model."""
    own = (with_defaults(Evaluator, each).scores_of(context.model) for each in evaluators)
    return [name for names in own for name in names]
