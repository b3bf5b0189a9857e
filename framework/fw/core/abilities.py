"""What a component may do beyond its kind's protocol. It needs the members, and no base class."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from fw.core.context import Context
from fw.core.examples import Example
from fw.core.runs.logged import Media
from fw.core.text.protocol import TextProtocol


@runtime_checkable
class Stateful(Protocol):
    """Anything that training changes. Checkpoints save and restore it."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@runtime_checkable
class ReadsText(Protocol):
    """A model that can read text data sets."""

    text: TextProtocol


@runtime_checkable
class AddsNoise(Protocol):
    """A model whose examples change each time that they are drawn, as by masking."""

    is_scored_with_noise: bool
    """Whether held-out examples get it too."""

    def with_noise(self, example: Example, random: np.random.Generator, /) -> Example: ...


@runtime_checkable
class SetsUp(Protocol):
    """An objective that needs the `Training`, as to place a teacher or to size a head."""

    def setup(self, training: Any, /) -> None: ...


@runtime_checkable
class Restartable(Protocol):
    """A continuation of one row that can reuse its cache for another prompt."""

    def restart(self, prompt: Sequence[int], /) -> None: ...


@runtime_checkable
class Mergeable(Protocol):
    """A module of an adapter that an export can merge into the weight that it adapts."""

    def weight_change(self) -> torch.Tensor: ...


@runtime_checkable
class DryRunnable(Protocol):
    """An evaluator that can be tried quickly, before any training."""

    def dry_run(self, context: Context, /) -> object: ...


@runtime_checkable
class MayOmitReferences(Protocol):
    """A metric that says whether it can score prompts that have no targets."""

    needs_references: bool


@runtime_checkable
class ObservesScores(Protocol):
    """A learning-rate schedule that is given the scores of each periodic evaluation."""

    def observe(self, scores: Mapping[str, float], /) -> None: ...


@runtime_checkable
class WatchesMetric(Protocol):
    """A learning-rate schedule that depends on a score, which an evaluator must then report."""

    metric: str | None


@runtime_checkable
class ValidatesTrainer(Protocol):
    """The class of an algorithm that can refuse the trainer's settings before anything runs."""

    @staticmethod
    def validate(trainer: Any, /) -> None: ...


@runtime_checkable
class ChecksExperiment(Protocol):
    """The class of any component of a stage that can refuse other parts of the experiment.

    It gets its own `Lazy`, and the configs of its stage and of the whole experiment.
    """

    @staticmethod
    def check_experiment(
        own: Any, stage: Mapping[str, Any], experiment: Mapping[str, Any], /
    ) -> None: ...


@runtime_checkable
class ChoosesEvaluators(Protocol):
    """The class of an algorithm that says how to score `data` if no evaluators are named."""

    @staticmethod
    def default_evaluators(trainer: Any, data: str, /) -> Sequence[Any]: ...


@runtime_checkable
class ChecksExamples(Protocol):
    """A reward that can refuse an example before training, as for a missing answer."""

    def check_example(self, example: Example, /) -> object: ...


@runtime_checkable
class MovesToDevice(Protocol):
    """A reward that computes with tensors."""

    def to(self, device: torch.device, /) -> object: ...


@runtime_checkable
class MayUseEngine(Protocol):
    """The class of an algorithm that says whether DDP or FSDP2 can reduce its gradients.

    They can if its only backward pass is `training.accumulate`. Otherwise each updater does it.
    """

    uses_engine: bool


@runtime_checkable
class MayRefuseShards(Protocol):
    """An optimizer that says whether it can update the shards of FSDP2."""

    supports_sharding: bool


@runtime_checkable
class LogsUsage(Protocol):
    """A logger that takes the records of speed and memory too."""

    def log_usage(self, record: Mapping[str, Any], /) -> None: ...


@runtime_checkable
class LogsMedia(Protocol):
    """A logger that takes text, tables and pictures. A picture's file is in `folder`."""

    def log_media(self, stage: str, media: Media, folder: Path, /) -> None: ...


@runtime_checkable
class SamplesOutputs(Protocol):
    """An evaluator that may score several outputs for each prompt, one after another."""

    @property
    def outputs_per_prompt(self) -> int: ...


@runtime_checkable
class KeepsBest(Protocol):
    """A stage that has a best checkpoint unless `best` is None."""

    best: Any


@runtime_checkable
class TwiceDifferentiable(Protocol):
    """The class of an `autograd.Function` whose backward pass can be differentiated."""

    twice_differentiable: bool
