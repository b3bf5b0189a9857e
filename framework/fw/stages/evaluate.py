"""A stage that only scores."""

from collections.abc import Collection, Sequence

import attrs

from fw.config import UserError, register
from fw.core import Evaluator, Stage, StageContext
from fw.evaluation import score
from fw.evaluation.scoring import check_trained, dry_run, score_names


@register("stage", "evaluate")
@attrs.frozen
class Evaluate(Stage):
    """Runs evaluators once: for a test set, or for scores too slow to take during training."""

    evaluators: Sequence[Evaluator]
    """Each runs once."""

    keeps_shape = True
    only_reads_model = True

    def validate(self, data_keys: Collection[str]) -> None:
        if not score_names(self.evaluators):
            raise UserError("give at least one.", ".evaluators")

    def adjustable(self, finished: bool) -> Collection[str]:
        return () if finished else ("evaluators",)

    def dry_run(self, context: StageContext) -> bool:
        check_trained(self.evaluators, context)
        dry_run(self.evaluators, context)
        return True

    def run(self, context: StageContext) -> dict[str, float]:
        scores = score(self.evaluators, context)
        context.log(scores)
        return scores
