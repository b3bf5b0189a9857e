"""Writing a language model in the formats of `transformers` and `peft`."""

import logging
from pathlib import Path
from typing import Any

import torch

from fw.config import UserError
from fw.core.abilities import Mergeable
from fw.core.model import NotExportable
from fw.core.runs import storage
from fw.core.runs.stored_models import describe_model
from fw.core.weights import structural_copy
from fw.models import loading
from fw.models.adapters.lora import LowRank
from fw.models.hugging_face import HuggingFaceModel

log = logging.getLogger(__name__)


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
    for site, active in changes.items():
        module = network.get_submodule(site)
        del module.adapters
        for adapter, weight in active:
            module.weight.data = module.weight + weight * adapter.weight_change()
    if ids := model.added_tokens.ids:
        if ids.stop > network.get_input_embeddings().num_embeddings:
            network.resize_token_embeddings(ids.stop, mean_resizing=False)
        head, where = network.get_output_embeddings(), torch.tensor(ids, device=network.device)
        for side, layer in (("input", network.get_input_embeddings()), ("output", head)):
            layer.weight.data = layer.weight.index_copy(0, where, model.added_tokens.rows(side))
        if head.bias is not None:
            head.bias.data = head.bias.index_fill(0, where, 0)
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
    named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    storage.write_tensors(folder / "adapter_model.safetensors", named)
    model.text.tokenizer.save_pretrained(folder)


WRITERS = {"transformers": write_merged, "peft": write_peft}


def _single_lora(model: HuggingFaceModel) -> dict[str, tuple[Any, Any]]:
    advice = "Export without --format peft."
    in_use = {name for mix in model.adapters.route for name in mix}
    parts = {site: pair for site, slot in model.adapters.slots.items() for pair in slot.active()}
    if len(in_use) != 1 or not all(isinstance(part, LowRank) for part, _ in parts.values()):
        uses = ", ".join(sorted(in_use)) or "none"
        raise UserError(
            f"the peft format holds one LoRA adapter; this model uses: {uses}. {advice}"
        )
    stored = describe_model(model)["stored"]
    if changed := [n for n in stored if n.startswith("network.") and ".adapters." not in n]:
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
