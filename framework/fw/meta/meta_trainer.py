"""The `meta_trainer` stage, which presets the `meta` algorithm."""

from typing import Any

import attrs

from fw.config import Count, Lazy, register
from fw.core import Algorithm, DataScheduler, MetaLearner
from fw.meta import algorithm  # noqa: F401 (registers it)
from fw.train.trainer import Trainer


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
