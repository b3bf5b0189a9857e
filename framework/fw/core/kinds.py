"""The built-in kinds of component: each one's protocol and run-time arguments."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import torch

from fw.config import declare_kind
from fw.core import abilities
from fw.core.abilities import Stateful
from fw.core.context import Context, StageContext
from fw.core.examples import Batch, Episode, Example, Tokens
from fw.core.model import Continuation, Model


class Adapter(Protocol):
    """Small modules that change a frozen network."""

    def modules(self, network: Any) -> Mapping[str, torch.nn.Module]:
        """New modules, by the name of the part of `network` that each adapts.

        Each is called with that part's input and output, and returns what to add to the output.
        If it is `Mergeable`, an export merges it into the part's weight.
        """


class Guide(Protocol):
    """Steers a decoder."""

    def begin(self, model: Model, prompts: Sequence[Tokens]) -> Continuation:
        """Its `logits` are added to those of `model`, and it is advanced along with it."""


class Decoder(Protocol):
    """A way to choose a model's output, token by token."""

    @property
    def rows_per_prompt(self) -> int:
        """How many sequences it keeps going for one prompt."""

    def __call__(
        self, model: Model, prompts: Sequence[Tokens], seeds: Sequence[int]
    ) -> Sequence[Sequence[Tokens]]:
        """Each prompt's outputs, with their end-of-text token unless they were cut off."""


class Metric(Protocol):
    """Compares generated texts with their references."""

    def __call__(self, predictions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
        """`references` has a list for each prediction."""


class Reward(Protocol):
    """A plain function whose arguments begin with `examples, texts` can be registered as one."""

    def __call__(self, examples: Sequence[Example], texts: Sequence[str]) -> Sequence[float]:
        """A finite number for each text. `examples[i]` is the one that `texts[i]` answers."""


class Dataset(Protocol):
    """The constructor reads and checks the files, before any model is loaded."""

    def examples(self, model: Model) -> Sequence[Example]:
        """Its examples, in the tokens of this model."""


class DataScheduler(Stateful, Protocol):
    """Chooses each step's data from the seed and its own position alone."""

    @property
    def steps_per_epoch(self) -> int:
        """How many steps one pass over the data takes."""

    def __iter__(self) -> Iterator[Any]: ...

    def __next__(self) -> Any: ...


class LRScheduler(Protocol):
    """The learning rate, as a function of the step."""

    def __call__(self, step: int, peak: float) -> float:
        """The rate of the update that follows `step` finished steps."""


class Objective(Protocol):
    """It may have `setup(training)`. If it is a torch module, its parameters are trained."""

    def __call__(self, model: Model, batch: Batch) -> Mapping[str, torch.Tensor]:
        """Means over the batch. "loss" is minimised; all of them are logged."""

    def weight(self, example: Example) -> float:
        """What the example adds to the means' denominator. It sets each batch's `share`."""


class Algorithm(Protocol):
    """Everything inside one step. If it is `Stateful`, checkpoints include it."""

    def step(self, step: int, data: Mapping[str, Iterator[Any]]) -> Mapping[str, Any]:
        """Pull data, drive the updaters, and return values to log.

        Numbers are averaged over the ranks and the steps of a report. Text, tables and pictures
        are logged as they are.
        """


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
    """Scores a model."""

    @property
    def scores(self) -> Sequence[str]:
        """The names that it reports, such as "val/loss"."""

    def __call__(self, context: Context) -> Mapping[str, Any]:
        """Runs with dropout and gradients off, and with random generators of its own.

        It returns its scores, and beside them any text, tables and pictures to log.
        """


class Logger(Protocol):
    """Sends a run's records to another tool."""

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

    only_reads_model: ClassVar[bool] = False
    """Whether it leaves the model as it is, and takes no gradients. FSDP2 then shards the model."""

    keeps_shape: ClassVar[bool] = False
    """Whether later stages get a dry run even if this one has to wait for earlier work."""

    def run(self, context: StageContext) -> Mapping[str, Any]:
        """Do the work and return the final scores. The model is then saved and passed on."""
        raise NotImplementedError

    def validate(self, data_keys: Collection[str]) -> None:
        """Raise `UserError` for what a signature cannot check."""

    def dry_run(self, context: StageContext) -> bool:
        """For `fw check`: set up as `run` would, and change the model's shape, but do no work.

        Returns whether it could. Later stages get a dry run only if so.
        """
        return False

    def adjustable(self, finished: bool) -> Collection[str]:
        """The arguments that cannot alter the mathematics, and so may change on a resume."""
        return ()

    def extendable(self) -> Collection[str]:
        """The arguments that may grow, to do more work at the end of a run."""
        return ()


class QuickStage(Stage):
    """A stage whose work is so quick that its dry run simply runs it, such as adding tokens."""

    def dry_run(self, context: StageContext) -> bool:
        self.run(context)
        return True


declare_kind("model", Model, abilities=[Model])
declare_kind("adapter", Adapter)
declare_kind("guide", Guide)
declare_kind("decoder", Decoder)
declare_kind("metric", Metric, abilities=[abilities.MayOmitReferences])
declare_kind(
    "reward",
    Reward,
    abilities=[abilities.ChecksExamples, abilities.MovesToDevice],
    takes_functions=True,
)
declare_kind("dataset", Dataset)
declare_kind("data_scheduler", DataScheduler, ["feed"])
declare_kind("optimizer", torch.optim.Optimizer, ["params"], [abilities.MayRefuseShards])
declare_kind(
    "lr_scheduler",
    LRScheduler,
    ["max_steps"],
    [abilities.ObservesScores, abilities.WatchesMetric, Stateful],
)
declare_kind("objective", Objective, abilities=[abilities.SetsUp, Stateful])
declare_kind(
    "algorithm",
    Algorithm,
    ["training"],
    [abilities.ValidatesTrainer, abilities.ChoosesEvaluators, abilities.MayUseEngine, Stateful],
)
declare_kind("meta_learner", MetaLearner, ["training"], [Stateful])
declare_kind("discriminator", Discriminator, ["vocabulary"])
declare_kind("inner_optimizer", InnerOptimizer)
declare_kind("evaluator", Evaluator, abilities=[abilities.DryRunnable])
declare_kind("logger", Logger, ["run"], [abilities.LogsUsage, abilities.LogsMedia])
declare_kind("stage", Stage, abilities=[Stage])
