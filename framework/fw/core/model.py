"""The contract of a model."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np
import torch

from fw.base.grouping import nested
from fw.config import UserError
from fw.config.members import refuse_method
from fw.config.registry import registry
from fw.core.examples import Batch, Example, Tokens
from fw.core.logits import TargetLogits
from fw.core.runs.weights import fingerprint, weights
from fw.core.text.prompting import Prompting
from fw.core.text.protocol import TextProtocol

_auxiliary_losses: ContextVar[list[torch.Tensor] | None] = ContextVar("auxiliary", default=None)


class Continuation(Protocol):
    """A batch of sequences that a model extends, one token at a time.

    A decoder sees nothing else of a model, so any model and any guide can be decoded.
    One that has a single row may also be `Restartable`. If it may be given any tokens after a row
    has ended, `can_run_ahead = True` lets a decoder wait for a GPU only at every eighth token.
    """

    @property
    def logits(self) -> torch.Tensor:
        """For the next token of each row: [rows, vocabulary]."""

    def advance(self, tokens: torch.Tensor, rows: torch.Tensor | None = None) -> None:
        """Row i becomes the old row `rows[i]` (default: itself), followed by `tokens[i]`."""


@runtime_checkable
class Restartable(Protocol):
    """A continuation of one row that can reuse its cache for another prompt."""

    def restart(self, prompt: Sequence[int], /) -> None: ...


@runtime_checkable
class ReadsText(Protocol):
    """A model that can read text data sets."""

    text: TextProtocol


@runtime_checkable
class Predicts(Protocol):
    """A model that `fw predict` can run over texts, although it has no labels."""

    def predict(self, batch: Batch) -> Sequence[Mapping[str, Any]]:
        """For each example, the columns that its row gains, as JSON."""


class SoftContinuation(Protocol):
    """A batch of sequences that grow by one-hot rows, through which gradients flow.

    Its cache is detached, so they cross from one position to the next through those rows alone.
    """

    @property
    def vocabulary(self) -> int:
        """The width of the rows, and of the logits."""

    def __call__(self, one_hots: torch.Tensor, /) -> torch.Tensor:
        """Read one more token of each sequence, and give the next one's logits."""

    def detach(self) -> None:
        """After a backward pass: let go of the graph that it freed."""


class NotExportable(UserError):
    """The model has no form that plain `transformers` loads."""


class Model(torch.nn.Module):
    """Implement `forward`, and set `text` if the model is to read text data sets."""

    text: TextProtocol

    prompting: Prompting = Prompting()
    """How it was prompted in training."""

    is_scored_with_noise: bool = False
    """Whether held-out examples go through `with_noise` too."""

    frozen_dtype: torch.dtype | None = None
    """Set if fw loaded its weights in a half type: the type that they have on a device."""

    was_rounded = False
    """Whether that type lost a part of what its checkpoint stores."""

    fixed_weights: Collection[str] = ()
    """The parameters that never train, such as a table of sinusoidal positions."""

    default_objective: ClassVar[str] = "likelihood"
    """The name of the objective that trains it, if a trainer names none."""

    default_evaluators: ClassVar[Sequence[str]] = ()
    """The names of the evaluators that score it, if a trainer names none."""

    cuts_long_texts: bool = False
    """Whether its length limit was asked for, so that a longer text is cut and not refused."""

    folder_marker: ClassVar[str | None] = None
    """A file by which `load_model` knows a pretrained folder as one for this registered model."""

    @classmethod
    def evaluators_for(cls, examples: Sequence[Example]) -> Sequence[str]:
        """Those of its `default_evaluators` that suit these examples."""
        return cls.default_evaluators

    @property
    def shares_prefixes(self) -> bool:
        """Whether it saves work on examples that begin alike and are in one batch."""
        return False

    @property
    def pads(self) -> bool:
        """Whether it works on padding, and so gains from micro-batches of like length."""
        return False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # Ignoring it would give wrong gradients under activation checkpointing.
        refuse_method(cls, "as_now", instead="recompute_context")

    def __init__(self) -> None:
        super().__init__()
        self.built_from: dict[str, Any] | None = None
        self.kept_files = b""
        """An archive of the configs and tokenizers of the local folders in `built_from`."""
        self.pretrained_fingerprints: dict[str, str] = {}
        self.unread_folder: Path | None = None
        """The checkpoint that has its weights on `meta`, until FSDP2 has sharded it."""

    def forward(self, batch: Batch) -> torch.Tensor:
        """The logits that predict `batch.targets`: [scored, vocabulary]."""
        # Only the scored ones, so a model chooses its own layout, and objectives need no masks.
        raise NotImplementedError

    def target_log_probs(self, batch: Batch) -> torch.Tensor:
        """The log-probability of each of `batch.targets`, in at least fp32: [scored].

        A Hugging Face model makes them in pieces, and never holds a large batch's logits.
        """
        return -batch.token_losses(self(batch))

    def target_logits(self, batch: Batch) -> TargetLogits:
        """For an entropy or a divergence. A Hugging Face model makes them in pieces too."""
        return TargetLogits(self(batch))

    @contextmanager
    def auxiliary_losses(self) -> Iterator[list[torch.Tensor]]:
        """Each pass with gradients adds the weighted loss that its config asks for, if any."""
        token = _auxiliary_losses.set(found := list[torch.Tensor]())
        try:
            yield found
        finally:
            _auxiliary_losses.reset(token)

    def with_noise(self, example: Example, random: np.random.Generator) -> Example:
        """Changes an example each time that it is drawn, as by masking."""
        return example

    def begin(self, prompts: Sequence[Tokens]) -> Continuation:
        """Read the prompts, ready for a decoder to go on from them."""
        raise UserError(f"a {type(self).__name__} cannot generate: it has no begin().")

    def begin_soft(self, prefix: torch.Tensor, memory: int | None = None) -> SoftContinuation:
        """Read ids, [rows, 0 or more], without gradients. `memory` limits how far it looks back."""
        raise UserError(f"a {type(self).__name__} cannot step from one-hot rows.")

    def stop_tokens(self) -> set[int]:
        """The tokens that end an output."""
        return {self.text.end}

    def remember(self, prompting: Prompting) -> None:
        """Sets `prompting`, also of the models inside it, since an export may be one of those."""
        self.prompting = prompting
        for child in self.children():
            if isinstance(child, Model):
                child.remember(prompting)

    def generation_settings(self) -> dict[str, Any]:
        """What transformers' `generate` needs in order to start and stop as fw does."""
        return {}

    def blocks(self) -> list[torch.nn.Module]:
        """The repeated layers: the units of sharding, activation checkpointing and compiling."""
        inner = [child for child in self.children() if isinstance(child, Model)]
        return [block for model in inner for block in model.blocks()]

    def recompute_context(self) -> AbstractContextManager[Any]:
        """Restores the present switches, such as a route, while a block is recomputed later."""
        inner = [child.recompute_context() for child in self.children() if isinstance(child, Model)]
        return nested(inner)

    def on_task(self, task: str | None) -> AbstractContextManager[Any]:
        """Inside, it works as it does for that task. If these nest, the outermost task holds."""
        # An example names its task, so objectives, evaluators and decoders need not know of tasks.
        if task is not None:
            raise UserError(f'a {type(self).__name__} has no tasks, so it cannot take "{task}".')
        return nullcontext()

    def default_trainable(self) -> list[str]:
        """The parameters that train when a stage gives no `trainable` patterns."""
        return [name for name, _ in self.named_parameters()]

    def shape(self) -> dict[str, Any]:
        """How the model has changed since construction, as JSON that `reshape` can repeat."""
        return {}

    def reshape(self, shape: dict[str, Any]) -> None:
        """Give a newly built model the `shape` of a saved one. The weights are loaded next."""

    def pinned_arguments(self) -> dict[str, Any]:
        """Constructor arguments that make a rebuild find the same pretrained weights."""
        return {}

    def mark_pretrained(self, names: set[str]) -> None:
        """The constructor loaded these weights, so checkpoints omit them until they change."""
        self.pretrained_fingerprints = fingerprints(self, names)

    def export(self, folder: Path, format: str = "transformers") -> None:
        """Writes a folder that another library loads."""
        raise NotExportable(f"a {type(self).__name__} has no {format} form")


def registered_models() -> dict[str, type[Model]]:
    """Those that are classes, by their names."""
    found = {}
    for name in registry.names("model"):
        with suppress(UserError):  # two plugins' clash matters only to an experiment that uses it
            factory = registry.component("model", name).factory
            if isinstance(factory, type) and issubclass(factory, Model):
                found[name] = factory
    return found


def adds_noise(model: Model) -> bool:
    return type(model).with_noise is not Model.with_noise


def wanted_auxiliary_losses() -> list[torch.Tensor] | None:
    return _auxiliary_losses.get()


def _models_in(model: Model) -> dict[str, Model]:
    """Itself too, by the prefix of their weights' names."""
    parts = model.named_modules()
    return {f"{name}.".removeprefix("."): part for name, part in parts if isinstance(part, Model)}


def fixed_parameters(model: Model) -> set[str]:
    return {at + name for at, part in _models_in(model).items() for name in part.fixed_weights}


def narrowed_parts(model: Model) -> dict[str, Model]:
    """The models in it that fw loaded in a half type."""
    return {prefix: part for prefix, part in _models_in(model).items() if part.frozen_dtype}


def fingerprints(model: Model, names: Container[str] | None = None) -> dict[str, str]:
    """By weight. They do not depend on the type that fw holds a frozen weight in."""
    tensors = {name: t for name, t in weights(model).items() if names is None or name in names}
    if any(each.is_meta for each in tensors.values()):
        return {}
    narrowed = tuple(narrowed_parts(model))
    return {name: fingerprint(each, name.startswith(narrowed)) for name, each in tensors.items()}


def held_in_fp32(model: Model, trained: Iterable[torch.Tensor]) -> set[torch.Tensor]:
    """The parameters that must be widened on a device, if they are in a half type."""
    parts = narrowed_parts(model).values()
    wide = {p for part in parts if part.frozen_dtype == torch.float32 for p in part.parameters()}
    return wide | set(trained) if parts else set()
