"""The base class of models, and how one is stored and rebuilt."""

import copy
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol, TypeVar

import attrs
import safetensors
import torch

from fw.base.paths import SearchPath
from fw.config import HubName, Lazy, UserError
from fw.config.construct import Reference
from fw.config.secrets import redact
from fw.core.examples import Batch, Tokens
from fw.core.runs.storage import damaged, read_json, write_json, write_tensors
from fw.core.text_format import TextFormat

AnyModule = TypeVar("AnyModule", bound=torch.nn.Module)

FORMAT_VERSION = 1
MODEL_FILES = ("model.json", "model.safetensors")


class Continuation(Protocol):
    """A batch of sequences that a model extends, one token at a time.

    One that has a single row may offer `restart(prompt)`, to reuse its cache for another prompt.
    """

    @property
    def logits(self) -> torch.Tensor:
        """For the next token of each row: [rows, vocabulary]."""

    def advance(self, tokens: torch.Tensor, rows: torch.Tensor | None = None) -> None:
        """Row i becomes the old row `rows[i]` (default: itself), followed by `tokens[i]`."""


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

    text: TextFormat

    def __init__(self) -> None:
        super().__init__()
        self._source: dict[str, Any] | None = None
        self._pretrained: dict[str, str] = {}

    def forward(self, batch: Batch) -> torch.Tensor:
        """The logits that predict `batch.targets`: [scored, vocabulary]."""
        raise NotImplementedError

    def begin(self, prompts: Sequence[Tokens]) -> Continuation:
        """Read the prompts, ready for a decoder to go on from them."""
        raise UserError(f"a {type(self).__name__} cannot generate: it has no begin().")

    def begin_soft(self, prefix: torch.Tensor, memory: int | None = None) -> SoftContinuation:
        """Read ids, [rows, 0 or more], without gradients. `memory` limits how far it looks back."""
        raise UserError(f"a {type(self).__name__} cannot step from one-hot rows.")

    def stop_tokens(self) -> set[int]:
        return {self.text.end}

    def blocks(self) -> list[torch.nn.Module]:
        """The repeated layers: the units of sharding, activation checkpointing and compiling."""
        inner = [child for child in self.children() if isinstance(child, Model)]
        return [block for model in inner for block in model.blocks()]

    def as_now(self) -> AbstractContextManager[Any]:
        """Restores the present switches, such as a route, while a block is recomputed later."""
        inner = [child.as_now() for child in self.children() if isinstance(child, Model)]
        return _all_of(inner)

    def on_task(self, task: str | None) -> AbstractContextManager[Any]:
        """Inside, it works as it does for that task. If these nest, the outermost task holds."""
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
        self._pretrained = {n: fingerprint(t) for n, t in weights(self).items() if n in names}

    def export(self, folder: Path, format: str = "transformers") -> None:
        raise NotExportable(f"a {type(self).__name__} has no {format} form")


@contextmanager
def _all_of(managers: Sequence[AbstractContextManager[Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for manager in managers:
            stack.enter_context(manager)
        yield


def structural_copy(module: AnyModule) -> AnyModule:
    """New modules and parameters over the same memory. Replace its weights; never write to them."""
    shared = {id(p): torch.nn.Parameter(p.data, p.requires_grad) for p in module.parameters()}
    return copy.deepcopy(module, shared)


def weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers. A tied weight stands once, under its first name."""
    named = {
        id(tensor): (name, tensor)
        for name, tensor in reversed(model.state_dict(keep_vars=True).items())
    }
    return dict(sorted(named.values(), key=lambda pair: pair[0]))


def fingerprint(tensor: torch.Tensor) -> str:
    """A hash of the row and column sums of a tensor's bits.

    Integer sums are exact on any device, and only the sums have to leave it.
    """
    integer = torch.int32 if tensor.element_size() % 4 == 0 else torch.uint8
    bits = torch.atleast_2d(tensor.detach()).contiguous().view(integer).flatten(1)
    digest = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    for dimension in (0, 1):
        digest.update(bits.sum(dimension, dtype=torch.int32).cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def build_model(lazy: Lazy[Model]) -> Model:
    model = lazy.build()
    if not isinstance(model, Model):
        raise UserError(f"{lazy.component.provider} must give an fw.Model.", lazy.place)
    if model._source is None:  # a model read from a checkpoint already knows its origin
        model._source = {
            "config": lazy.config | _local_folders(lazy) | model.pinned_arguments(),
            "search": [str(root) for root in lazy.search.roots()],
        }
    return model


def wrap_model(base: Model, config: Mapping[str, Any]) -> Model:
    """The model of `config`, with this very model as its argument `base`.

    A stage may put it in the place of `context.model`. Its checkpoints rebuild `base` as those of
    `base` would, so they need no other stage. Its `shape` must include that of `base`.
    """
    if base._source is None:
        raise UserError("only a model that an experiment built or a run saved can be wrapped.")
    source = base._source | {"config": {**config, "base": base._source["config"]}}
    search = SearchPath.recorded(source["search"], None)
    call = Lazy[Model]("model", source["config"], search=search).call
    model: Model = attrs.evolve(call, arguments=call.arguments | {"base": base}, place="").build()
    model._source = source
    return model


def _pretrained_prints(model: Model) -> dict[str, str]:
    """Of the model, and of the models inside it."""
    return {
        f"{prefix}.{name}".removeprefix("."): print_
        for prefix, part in model.named_modules()
        if isinstance(part, Model)
        for name, print_ in part._pretrained.items()
    }


def _local_folders(lazy: Lazy[Model]) -> dict[str, str]:
    """Written as paths, so that a folder that has since moved is not taken for a hub name."""
    return {
        key: f"./{name.value}"
        for key, name in lazy.call.arguments.items()
        if isinstance(name, Reference)
        and name.annotation is HubName
        and name.resolve() != name.value
        if not name.value.startswith((".", "/", "~"))
    }


def describe_model(model: Model) -> dict[str, Any]:
    """The content of `model.json`. Two models with the same description are the same."""
    prints = {name: fingerprint(tensor) for name, tensor in weights(model).items()}
    loaded = _pretrained_prints(model)
    pretrained = {n: print_ for n, print_ in prints.items() if loaded.get(n) == print_}
    return {
        "format_version": FORMAT_VERSION,
        "source": redact(model._source),
        "shape": model.shape(),
        "stored": {name: print_ for name, print_ in prints.items() if name not in pretrained},
        "pretrained": pretrained,
    }


def write_model(folder: Path, model: Model) -> None:
    description, tensors = describe_model(model), weights(model)
    write_json(folder / "model.json", description)
    write_tensors(folder / "model.safetensors", {n: tensors[n] for n in description["stored"]})


def check_format(folder: Path, description: dict[str, Any]) -> None:
    if not isinstance(version := description.get("format_version"), int):
        raise UserError(f"{folder} has no format version: fw did not write it, or it is damaged.")
    if version != FORMAT_VERSION:
        raise UserError(
            f"{folder} has format version {version}, and this fw reads version {FORMAT_VERSION}. "
            "Upgrade fw."
        )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except (FileNotFoundError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from error


def read_model(folder: Path) -> Model:
    description = read_json(folder / "model.json")
    check_format(folder, description)
    source, place = description["source"], f"{folder / 'model.json'}: model"
    run = next((parent for parent in folder.parents if (parent / "run.json").is_file()), None)
    # The run's own list grows when it is resumed from elsewhere.
    later = read_json(run / "run.json").get("search", []) if run else []
    search = SearchPath.recorded([*source["search"], *later], run)
    model = build_model(Lazy("model", source["config"], place, search))
    model._source = source
    model.reshape(description["shape"])

    tensors = weights(model)
    if unmatched := sorted(tensors.keys() ^ {*description["stored"], *description["pretrained"]}):
        raise UserError(
            f"the saved and the rebuilt model differ in {len(unmatched)} weights, such as "
            f"{unmatched[0]}. Has its code changed, or do shape() and reshape() miss a part?",
            place,
        )
    loaded = _pretrained_prints(model)
    for name, print_ in description["pretrained"].items():
        if loaded.get(name) != print_:
            raise UserError(
                f"the pretrained weight {name} is not the one that this run began with, and a "
                f"checkpoint holds only what changed. Restore the original of {source['config']}.",
                place,
            )
    with _opened(folder / "model.safetensors") as file, torch.no_grad():
        for name in description["stored"]:
            saved = file.get_tensor(name)
            if saved.shape != tensors[name].shape:
                shapes = f"{list(saved.shape)}, but is rebuilt as {list(tensors[name].shape)}"
                raise UserError(f"{name} was saved as {shapes}.", place)
            tensors[name].copy_(saved)
    return model
