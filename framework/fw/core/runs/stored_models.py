"""Building a model so that it knows its origin, storing it, and rebuilding it from that."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import safetensors
import torch

from fw.base import revisions
from fw.base.paths import SearchPath
from fw.config import HubName, Lazy, UserError
from fw.config.construct import Reference
from fw.config.secrets import redact, restore
from fw.core.building import building, conditions
from fw.core.model import Model, fingerprints
from fw.core.runs.storage import damaged, read_json, write_json
from fw.core.runs.tensor_files import write_tensors
from fw.core.runtime import paging
from fw.core.weights import HALF_TYPES, weights

FORMAT_VERSION = 1


MODEL_FILES = ("model.json", "model.safetensors")


def build_model(lazy: Lazy[Model], tokenizers: revisions.Pins | None = None) -> Model:
    with revisions.pinning(tokenizers or {}) as pins, paging.offloading():
        model = lazy.build()
    if not isinstance(model, Model):
        raise UserError(f"{lazy.component.provider} must give an fw.Model.", lazy.place)
    if model._source is None:  # a model read from a checkpoint already knows its origin
        model._source = {
            "config": lazy.config | _local_folders(lazy) | model.pinned_arguments(),
            "search": [str(root) for root in lazy.search.roots()],
            "rules": conditions().rules,
        }
        if pins:
            model._source["tokenizers"] = pins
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


def _pretrained_fingerprints(model: Model) -> dict[str, str]:
    """Of the model, and of the models inside it."""
    return {
        f"{prefix}.{name}".removeprefix("."): digest
        for prefix, part in model.named_modules()
        if isinstance(part, Model)
        for name, digest in part._pretrained.items()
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
    digests = fingerprints(model)
    loaded = _pretrained_fingerprints(model)
    pretrained = {n: digest for n, digest in digests.items() if loaded.get(n) == digest}
    return {
        "format_version": FORMAT_VERSION,
        "source": model._source and model._source | {"config": redact(model._source["config"])},
        "shape": model.shape(),
        "stored": {name: digest for name, digest in digests.items() if name not in pretrained},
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
    config = restore(source["config"], place)
    with building(rules=source.get("rules", 1)), paging.offloading():
        model = build_model(Lazy("model", config, place, search), source.get("tokenizers"))
        model._source = source
        model.reshape(description["shape"])
    if not conditions().weightless:
        _check_rebuilt(model, description, place)
        load_weights(model, folder)
    return model


def _check_rebuilt(model: Model, description: Mapping[str, Any], place: str) -> None:
    tensors = weights(model)
    if unmatched := sorted(tensors.keys() ^ {*description["stored"], *description["pretrained"]}):
        raise UserError(
            f"the saved and the rebuilt model differ in {len(unmatched)} weights, such as "
            f"{unmatched[0]}. Has its code changed, or do shape() and reshape() miss a part?",
            place,
        )
    loaded = _pretrained_fingerprints(model)
    for name, digest in description["pretrained"].items():
        if loaded.get(name) != digest:
            raise UserError(
                f"the pretrained weight {name} is not the one that this run began with, and a "
                "checkpoint holds only what changed. Restore the original of "
                f"{description['source']['config']}.",
                place,
            )


def load_weights(model: Model, folder: Path) -> None:
    """Those that the folder stores. One that was trained stays in fp32."""
    tensors, place = weights(model), f"{folder / 'model.json'}: model"
    with _opened(folder / "model.safetensors") as file, torch.no_grad():
        for name in read_json(folder / "model.json")["stored"]:
            saved = file.get_tensor(name)
            if saved.shape != tensors[name].shape:
                shapes = f"{list(saved.shape)}, but is rebuilt as {list(tensors[name].shape)}"
                raise UserError(f"{name} was saved as {shapes}.", place)
            is_wider = tensors[name].dtype in HALF_TYPES and saved.dtype == torch.float32
            if paging.applies(saved) and (is_wider or saved.dtype == tensors[name].dtype):
                tensors[name].data = saved  # which is mapped from the file
            elif is_wider:
                tensors[name].data = saved.to(tensors[name].device, copy=True)
            else:
                tensors[name].copy_(saved)
