"""Scoring predicted labels."""

import heapq
import logging
import operator
from collections.abc import Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

import attrs

from fw.base.errors import located
from fw.config import Count, DataKey, UserError, register
from fw.core import Batch, Context, Evaluator, Example, Model, StageContext
from fw.core.labels import LabelModel
from fw.core.runs import storage
from fw.core.scores.example_scores import PooledScore
from fw.evaluation.metrics.entities import entity_counts, entity_scheme
from fw.evaluation.predicting import label_model, predict_labels
from fw.evaluation.scoring import check_label, predictions_file
from fw.models.tagger import Tagger

log = logging.getLogger(__name__)


@register("evaluator", "classification")
@attrs.frozen(kw_only=True)
class Classification(Evaluator):
    """A classifier's or tagger's loss, with accuracy and F1 or, for a regression, correlations.

    A classifier's `f1` is the mean over the classes, and a tagger's is over entities. Tags that
    mark none get `word_f1`, the mean over the words' classes.
    Scores are named `<label>/...`, and the label defaults to the data key.
    """

    data: DataKey = DataKey("val")
    """The key of the data set to score."""
    label: str | None = None
    """What the scores' names begin with. By default it is the key of the data set."""
    batch_size: Count | None = None
    """The number of examples in a forward pass."""
    entities: bool | None = None
    """Whether a tagger's tags mark entities. By default their form tells, as that of B-PER does."""

    def __attrs_post_init__(self) -> None:
        check_label(self.label)

    @property
    def scores(self) -> list[str]:
        return self._named(["loss", "accuracy", "f1", "word_f1", "pearson", "spearman"])

    def scores_of(self, model: Model) -> list[str]:
        labelling = label_model(model)
        if labelling.regression:
            return self._named(["loss", "pearson", "spearman"])
        is_by_word = isinstance(model, Tagger) and not self._scheme(labelling)
        return self._named(["loss", "accuracy", "word_f1" if is_by_word else "f1"])

    def dry_run(self, context: Context) -> None:
        model, examples = label_model(context.model), context.examples(self.data)
        self._check(context)
        # Only in an experiment: a finished run may have lost its training data.
        if isinstance(context, StageContext) and (trainer := context.lineage.trainer()):
            self._refuse_stray_tags(context, trainer.data)
        if context.purpose == "estimate":
            longest = heapq.nlargest(self.batch_size or context.batch_size, examples, key=len)
            with context.runtime.autocast():
                model(Batch(longest, context.runtime.device))

    def __call__(self, context: Context) -> dict[str, float]:
        self._check(context)
        model, examples = label_model(context.model), context.examples(self.data)
        prefix, size = self.label or self.data, self.batch_size or context.batch_size
        predictions = predict_labels(model, examples, context.runtime, size, prefix)
        references = [_reference(model, example) for example in examples]
        rows = (
            {
                "prompt": example.prompt_text,
                "output": each.label,
                "score": each.score,
                "reference": reference,
            }
            for example, each, reference in zip(examples, predictions, references, strict=True)
        )

        def write() -> None:
            file = predictions_file(context, prefix)
            file.parent.mkdir(parents=True, exist_ok=True)
            storage.write_lines(file, rows)

        context.runtime.ranks.on_main(write)
        loss = sum(each.loss for each in predictions) / sum(each.scored for each in examples)
        outputs = [each.label for each in predictions]
        if model.regression:
            others = _correlations(outputs, references, prefix)
        else:
            others = _accuracy_and_f1(outputs, references, self._scheme(model))
        return dict(zip(self.scores_of(model), [loss, *others], strict=True))

    def _scheme(self, model: LabelModel) -> Mapping[str, str]:
        if not isinstance(model, Tagger) or self.entities is False:
            return {}
        return entity_scheme(model.labels, insist=bool(self.entities))

    def _check(self, context: Context) -> None:
        with located(f"data.{self.data}"):
            label_model(context.model).check_labels(context.examples(self.data))
        self._refuse_stray_tags(context, self.data)

    def _refuse_stray_tags(self, context: Context, key: str) -> None:
        model = label_model(context.model)
        scheme = self._scheme(model)
        strays = set(model.labels) - scheme.keys()
        if not (scheme and strays):
            return
        for example in context.examples(key):
            for tag in map(model.label_name, example.label_list):
                if tag in strays:
                    raise UserError(
                        f'{example.where} has the tag "{tag}", which fits no entity among tags '
                        f'such as "{next(iter(scheme))}". Correct it. For word_f1 in place of F1 '
                        "over entities, give the evaluator 'classification' entities: false.",
                        f"data.{key}",
                    )

    def _named(self, names: Sequence[str]) -> list[str]:
        return [f"{self.label or self.data}/{name}" for name in names]


def _reference(model: LabelModel, example: Example) -> Any:
    if model.regression:
        return example.labels
    names = [model.label_name(label) for label in example.label_list]
    return names if example.positions else names[0]


def _accuracy_and_f1(
    outputs: list[Any], references: list[Any], scheme: Mapping[str, str]
) -> list[float]:
    from sklearn import metrics  # here, since it takes a second

    by_word = isinstance(outputs[0], list)
    truth, ours = (list(chain(*each)) if by_word else each for each in (references, outputs))
    pairs = list(zip(outputs, references, strict=True))
    rights = [list(map(operator.eq, *pair)) if by_word else [pair[0] == pair[1]] for pair in pairs]
    accuracy = PooledScore(
        100 * metrics.accuracy_score(truth, ours),
        "mean",
        lambda: [(100 * fmean(each), len(each)) for each in rights if each],
    )
    if scheme:
        counts = entity_counts(outputs, references, scheme)
        rows = [(200 * right / both if both else 0, both) for right, both in counts]
        right, both = map(sum, zip(*counts, strict=True))
        return [accuracy, PooledScore(200 * right / both if both else 0, "mean", lambda: rows)]
    f1 = 100 * metrics.f1_score(truth, ours, average="macro", zero_division=0)
    if by_word:  # a sentence has many classes, which no row can hold
        return [accuracy, f1]
    numbers = {name: number for number, name in enumerate(dict.fromkeys([*truth, *ours]))}
    classes = [(numbers[output], numbers[reference]) for output, reference in pairs]
    return [accuracy, PooledScore(f1, "macro_f1", lambda: classes)]


def _correlations(outputs: list[float], references: list[float], prefix: str) -> list[float]:
    from scipy import stats

    if len(set(outputs)) < 2 or len(set(references)) < 2:
        log.warning(
            "%s: the outputs or the labels are all equal, so correlations count as 0.", prefix
        )
        return [0.0, 0.0]
    rows = list(zip(outputs, references, strict=True))
    return [
        PooledScore(stats.pearsonr(outputs, references).statistic, "pearson", lambda: rows),
        PooledScore(stats.spearmanr(outputs, references).statistic, "spearman", lambda: rows),
    ]
