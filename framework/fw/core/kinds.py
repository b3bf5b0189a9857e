"""The built-in kinds of component: each one's protocol and run-time arguments."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol, runtime_checkable

import torch

from fw.config import declare_kind
from fw.core.context import Context, StageContext
from fw.core.examples import Batch, Episode, Example, Tokens
from fw.core.model import Continuation, Model


@runtime_checkable
class Stateful(Protocol):
    """Anything that training changes. Checkpoints save and restore it."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Adapter(Protocol):
    def modules(self, network: Any) -> Mapping[str, torch.nn.Module]:
        """New modules, by the name of the part of `network` that each adapts.

        Each is called with that part's input and output, and returns what to add to the output.
        If it has `weight_change()`, an export merges that into the part's weight.
        """


class Guide(Protocol):
    def begin(self, model: Model, prompts: Sequence[Tokens]) -> Continuation:
        """Its `logits` are added to those of `model`, and it is advanced along with it."""


class Decoder(Protocol):
    @property
    def rows_per_prompt(self) -> int:
        """How many sequences it keeps going for one prompt."""

    def __call__(
        self, model: Model, prompts: Sequence[Tokens], seeds: Sequence[int]
    ) -> Sequence[Sequence[Tokens]]:
        """Each prompt's outputs, with their end-of-text token unless they were cut off."""


class Metric(Protocol):
    def __call__(self, predictions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
        """`references` has a list for each prediction."""


class Dataset(Protocol):
    """The constructor reads and checks the files, before any model is loaded."""

    def examples(self, model: Model) -> Sequence[Example]: ...


class DataScheduler(Stateful, Protocol):
    """Chooses each step's data from the seed and its own position alone."""

    @property
    def steps_per_epoch(self) -> int: ...

    def __iter__(self) -> Iterator[Any]: ...

    def __next__(self) -> Any: ...


class LRScheduler(Protocol):
    """One that also has `observe(scores)` is told the scores of each periodic evaluation."""

    def __call__(self, step: int, peak: float) -> float:
        """The rate of the update that follows `step` finished steps."""


class Objective(Protocol):
    def __call__(self, model: Model, batch: Batch) -> Mapping[str, torch.Tensor]:
        """Means over the batch. "loss" is minimised; all of them are logged."""

    def weight(self, example: Example) -> float:
        """What the example adds to the means' denominator. It sets each batch's `share`."""


class Algorithm(Protocol):
    """Everything inside one step. If it is `Stateful`, checkpoints include it.

    One whose only backward pass is `training.accumulate` may set `uses_engine = True` on its class.
    DDP or FSDP2 then reduces its gradients; otherwise each updater does. With a static method
    `validate(trainer)`, it can refuse the trainer's settings before anything runs.
    """

    def step(
        self, step: int, data: Mapping[str, Iterator[Any]]
    ) -> Mapping[str, torch.Tensor | float]:
        """Pull data, drive the updaters, and return values to log as means over the ranks."""


class MetaLearner(Protocol):
    """If it is `Stateful`, checkpoints include it."""

    def __call__(self, episode: Episode) -> Mapping[str, torch.Tensor | float]:
        """Give the main updater the episode's gradient times its share. Returns values to log."""


class Discriminator(Protocol):
    """A torch module that tells real sequences from generated ones, in two parts."""

    def embed(self, one_hots: torch.Tensor) -> torch.Tensor:
        """From [rows, length, vocabulary] to what a gradient penalty differentiates by. Linear."""

    def score(self, embedded: torch.Tensor) -> torch.Tensor:
        """One or more scores for each row, higher for real ones: [rows, scores]."""


class InnerOptimizer(Protocol):
    """An update rule made of differentiable operations, none of them in place."""

    @property
    def lr(self) -> float: ...

    def __call__(
        self, weight: torch.Tensor, gradient: torch.Tensor, state: dict[str, Any]
    ) -> torch.Tensor:
        """The weight moves by -lr times this. Its `state` is empty when an episode begins."""


class Evaluator(Protocol):
    """It may also have `rehearse(context)`, a quick trial that is made before any training."""

    @property
    def scores(self) -> Sequence[str]:
        """The names that it reports, such as "val/loss"."""

    def __call__(self, context: Context) -> Mapping[str, float]:
        """Runs with dropout and gradients off, and with random generators of its own."""


class Logger(Protocol):
    def log(self, record: Mapping[str, Any]) -> None:
        """Takes one record of `metrics.jsonl`."""

    def close(self, status: str) -> None:
        """The status is "finished", "interrupted" or "failed"."""


class Stage:
    """One part of an experiment. Its constructor does no work: it is called during validation."""

    output_dataset: ClassVar[str | None] = None
    """The data set that reads its output, given `stage`. Its id can then be used as a data key."""

    places_model: ClassVar[bool] = False
    """Whether it moves the model to the device itself. If not, the runner does."""

    keeps_shape: ClassVar[bool] = False
    """Whether later stages can be rehearsed even if this one has to wait for earlier work."""

    def run(self, context: StageContext) -> Mapping[str, Any]:
        """Do the work and return the final scores. The model is then saved and passed on."""
        raise NotImplementedError

    def validate(self, data_keys: Collection[str]) -> None:
        """Raise `UserError` for what a signature cannot check."""

    def rehearse(self, context: StageContext) -> bool:
        """For `fw check`: set up as `run` would, and change the model's shape, but do no work.

        Returns whether it could. Later stages are rehearsed only if so.
        """
        return False

    def adjustable(self, finished: bool) -> Collection[str]:
        """The arguments that cannot alter the mathematics, and so may change on a resume."""
        return ()

    def extendable(self) -> Collection[str]:
        """The arguments that may grow, to do more work at the end of a run."""
        return ()


declare_kind("model", Model)
declare_kind("adapter", Adapter)
declare_kind("guide", Guide)
declare_kind("decoder", Decoder)
declare_kind("metric", Metric)
declare_kind("dataset", Dataset)
declare_kind("data_scheduler", DataScheduler, ["feed"])
declare_kind("optimizer", torch.optim.Optimizer, ["params"])
declare_kind("lr_scheduler", LRScheduler, ["max_steps"])
declare_kind("objective", Objective)
declare_kind("algorithm", Algorithm, ["training"])
declare_kind("meta_learner", MetaLearner, ["training"])
declare_kind("discriminator", Discriminator, ["vocabulary"])
declare_kind("inner_optimizer", InnerOptimizer)
declare_kind("evaluator", Evaluator)
declare_kind("logger", Logger, ["run"])
declare_kind("stage", Stage)
