"""Writing a language model in the formats of `transformers` and `peft`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import attrs
import torch

from fw.config import UserError
from fw.core.abilities import Mergeable
from fw.core.model import NotExportable
from fw.core.runs import storage
from fw.core.runs.stored_models import describe_model
from fw.core.runs.tensor_files import write_tensors
from fw.core.weights import HALF_TYPES, structural_copy
from fw.models import loading, weight_types
from fw.models.adapters.lora import LowRank
from fw.models.hugging_face import HuggingFaceModel

log = logging.getLogger(__name__)


@attrs.define
class TypeRequest:
    dtype: torch.dtype | None = None
    honoured: bool = False


_request: ContextVar[TypeRequest] = ContextVar("request")


@contextmanager
def writing_in(dtype: torch.dtype | None) -> Iterator[TypeRequest]:
    """It reaches the writers through any model's `export`, which has no such argument."""
    token = _request.set(request := TypeRequest(dtype))
    try:
        yield request
    finally:
        _request.reset(token)


def _requested_type() -> torch.dtype | None:
    request = _request.get(TypeRequest())
    request.honoured = True
    return request.dtype


@torch.no_grad()
def write_merged(model: HuggingFaceModel, folder: Path) -> None:
    """A plain model: LoRA is merged into the weights, and added rows into the embedding."""
    changes: dict[str, list[tuple[Any, Any]]] = {
        s: slot.active() for s, slot in model.adapters.slots.items()
    }
    for site, active in changes.items():
        if not all(isinstance(adapter, Mergeable) for adapter, _ in active):
            raise NotExportable(f"the adapter on {site} cannot be merged into the weights")
    _warn_of_idle_adapters(model)

    network: Any = structural_copy(model.network)
    for site in changes:
        del network.get_submodule(site).adapters
    # Without a request, each weight of a base that only has an adapter keeps its stored type.
    dtype = _requested_type()
    if dtype is None and not (any(changes.values()) and _has_untouched_half_base(model)):
        dtype = torch.promote_types(network.dtype, torch.float32)
    for site, active in changes.items():
        weight = network.get_submodule(site).weight
        merged = weight.to(torch.promote_types(weight.dtype, torch.float32))
        for adapter, factor in active:
            merged = merged + factor * adapter.weight_change()
        weight.data = merged.to(dtype or weight.dtype)
    for parameter in network.parameters():
        parameter.data = parameter.data.to(dtype or parameter.dtype)
    if ids := model.added_tokens.ids:
        if ids.stop > network.get_input_embeddings().num_embeddings:
            network.resize_token_embeddings(ids.stop, mean_resizing=False)
        head, where = network.get_output_embeddings(), torch.tensor(ids, device=network.device)
        for side, layer in (("input", network.get_input_embeddings()), ("output", head)):
            rows = model.added_tokens.rows(side).to(layer.weight.dtype)
            layer.weight.data = layer.weight.index_copy(0, where, rows)
        if head.bias is not None:
            head.bias.data = head.bias.index_fill(0, where, 0)
    weight_types.check_range(network.named_parameters(), "--dtype")
    with loading.without_progress_bars():
        network.save_pretrained(folder)
    model.text.tokenizer.save_pretrained(folder)


@torch.no_grad()
def write_peft(model: HuggingFaceModel, folder: Path) -> None:
    """One LoRA adapter and any added tokens, for `peft` to put on the pretrained model."""
    parts = _single_lora(model)
    _warn_of_idle_adapters(model)
    tensors = {}
    for site, (lora, weight) in parts.items():
        tensors[f"{site}.lora_A.weight"] = lora.down.weight
        tensors[f"{site}.lora_B.weight"] = lora.up.weight * weight
    token_layers = {}
    if ids := model.added_tokens.ids:
        network = model.network
        names = {module: name for name, module in network.named_modules()}
        embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
        untied = {} if head.weight is embedding.weight else {head: "output"}
        for layer, side in ({embedding: "input"} | untied).items():
            token_layers[names[layer]] = list(ids)
            tensors[f"{names[layer]}.token_adapter.trainable_tokens_delta"] = (
                model.added_tokens.rows(side)
            )
    lora, _ = next(iter(parts.values()))
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if model.encoder_decoder else "CAUSAL_LM",
        "base_model_name_or_path": model.network.name_or_path,
        "revision": model.pinned_arguments().get("revision"),
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout.p,
        "fan_in_fan_out": lora.transposed,
        "target_modules": list(parts),
        "trainable_token_indices": token_layers or None,
        "inference_mode": True,
    }
    storage.write_json(folder / "adapter_config.json", config)
    dtype = _requested_type() or torch.float32
    named = {f"base_model.model.{name}": tensor.to(dtype) for name, tensor in tensors.items()}
    weight_types.check_range(named.items(), "--dtype")
    write_tensors(folder / "adapter_model.safetensors", named)
    model.text.tokenizer.save_pretrained(folder)


WRITERS = {"transformers": write_merged, "peft": write_peft}


def _changed_base_weights(model: HuggingFaceModel) -> list[str]:
    stored = describe_model(model)["stored"]
    return [name for name in stored if name.startswith("network.") and ".adapters." not in name]


def _has_untouched_half_base(model: HuggingFaceModel) -> bool:
    is_as_stored = any(each.dtype == model._stored.dtype for each in model.network.parameters())
    return model._stored.dtype in HALF_TYPES and is_as_stored and not _changed_base_weights(model)


def _single_lora(model: HuggingFaceModel) -> dict[str, tuple[Any, Any]]:
    advice = "Export without --format peft."
    in_use = {name for mix in model.adapters.route for name in mix}
    parts = {site: pair for site, slot in model.adapters.slots.items() for pair in slot.active()}
    if len(in_use) != 1 or not all(isinstance(part, LowRank) for part, _ in parts.values()):
        uses = ", ".join(sorted(in_use)) or "none"
        raise UserError(
            f"the peft format holds one LoRA adapter; this model uses: {uses}. {advice}"
        )
    if changed := _changed_base_weights(model):
        raise UserError(
            f"{len(changed)} weights outside the adapter, such as {changed[0]}, are not those of "
            f"a pretrained model, and the peft format would lose them. {advice}"
        )
    if settings := [key for key in model.changed_settings if "drop" not in key]:
        raise UserError(f"the peft format would lose the changed setting {settings[0]}. {advice}")
    if model.added_tokens.ids and model.network.get_output_embeddings().bias is not None:
        raise UserError(f"the peft format cannot hold the output bias of added tokens. {advice}")
    return parts


def _warn_of_idle_adapters(model: HuggingFaceModel) -> None:
    in_use = {name for mix in model.adapters.route for name in mix}
    if idle := [name for name in model.adapters.names if name not in in_use]:
        log.warning("Leaving out the idle adapters: %s. --format fw keeps them.", ", ".join(idle))
