"""The `meta_trainer` stage, which presets the `meta` algorithm."""

from typing import Any

import attrs

from fw.config import Count, DataKey, Lazy, register
from fw.core import Algorithm, Context, DataScheduler, Evaluator, MetaLearner
from fw.data import Feed
from fw.data.schedulers.few_shot import FewShotEpisodes
from fw.meta.algorithm import Meta
from fw.meta.few_shot import FewShot
from fw.train.trainer import Trainer

__all__ = ["Meta", "MetaTrainer"]


def _meta_algorithm(trainer: "MetaTrainer") -> Lazy[Any]:
    learner = trainer.meta_learner
    config = {"name": "meta", "meta_learner": learner.config}
    return Lazy("algorithm", config, learner.place.removesuffix(".meta_learner"), learner.search)


@register("stage", "meta_trainer")
@attrs.frozen(kw_only=True)
class MetaTrainer(Trainer):
    """A trainer whose steps are episodes. `batch_size` is that of each inner and outer batch."""

    meta_learner: Lazy[MetaLearner] = Lazy("meta_learner", "maml")
    """What turns an episode into a gradient."""
    episodes_per_step: Count = 1
    """The number of episodes whose gradients are averaged in a step."""
    data_scheduler: Lazy[DataScheduler] = Lazy("data_scheduler", "random")
    """What chooses each episode's inner and outer batches."""
    algorithm: Lazy[Algorithm] = attrs.field(
        init=False, default=attrs.Factory(_meta_algorithm, takes_self=True)
    )

    def _feed(self) -> Feed:
        return attrs.evolve(super()._feed(), episodes_per_step=self.episodes_per_step)

    @property
    def _is_few_shot(self) -> bool:
        return self.data_scheduler.component.factory is FewShotEpisodes

    @property
    def _validates_objective(self) -> bool:
        """Under few-shot episodes, the evaluator reports it after adapting."""
        return super()._validates_objective and not self._is_few_shot

    def _possible_scores(self) -> list[str]:
        return FewShot().scores if self._is_few_shot else super()._possible_scores()

    def _default_evaluators(self, context: Context, data: str = "val") -> list[Evaluator]:
        if self._is_few_shot:
            return [FewShot(data=DataKey(data))]
        return super()._default_evaluators(context, data)

    def _describe_step(self) -> str:
        noun = "episode" if self.episodes_per_step == 1 else "episodes"
        batches = "" if self._is_few_shot else f" in batches of {self.batch_size}"
        return f"{self.episodes_per_step} {noun}{batches}"
