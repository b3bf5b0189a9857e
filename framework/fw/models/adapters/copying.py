"""Taking an adapter from another model of fw's, with all else that it was trained beside."""

from itertools import chain

import torch

from fw.config import UserError
from fw.core.labels import LabelModel
from fw.core.runs.weights import weights
from fw.models.base import HuggingFaceModel


@torch.no_grad()
def copy_adapter(
    model: HuggingFaceModel, name: str, source: HuggingFaceModel, source_name: str
) -> None:
    """Its added tokens and its head come along. Any other weight must be the same already."""
    others, before = model.adapters.names, set(weights(model))
    model.adapters.copy(name, source.adapters, source_name)
    _take_shape(model, source)
    if model.network.device.type == "meta":
        return
    saved = source.backbone_changes.saved_modules
    heads = (f"network.{each}." for each in chain(source.loaded_backbone.head_modules, saved))
    companions, ours = ("added_tokens.", *heads), weights(model)
    for key, theirs in weights(source).items():
        if ".adapters." in key or _same(ours.get(key), theirs, model, source):
            continue
        if key not in ours or not key.startswith(companions):
            raise UserError(
                f"it was trained on a base with other weights, such as {key}. Load that base too, "
                "with model: { name: 'saved' }. To try it on this base all the same, load an "
                "export of it in the format peft."
            )
        if others and key in before:
            raise UserError(
                f'it was trained beside another {key} than the adapter "{others[0]}" has here, and '
                "a model holds only one. List that adapter in remove."
            )
        ours[key].data = theirs.to(ours[key].device, copy=True)
    model.backbone_changes.saved_modules |= saved
    model.backbone_changes.random |= source.backbone_changes.random


def _take_shape(model: HuggingFaceModel, source: HuggingFaceModel) -> None:
    ours, theirs = model.added_tokens.shape(), source.added_tokens.shape()
    if ours[: len(theirs)] != theirs[: len(ours)]:
        raise UserError("it was trained with other added tokens. Load it before any are added.")
    characters = source.backbone_changes.characters[len(model.backbone_changes.characters) :]
    if characters:
        model.keep_spaces(characters)
    for group in theirs[len(ours) :]:
        model.add_tokens(group["tokens"], group["special"])
    model.change_tokenizer(source.backbone_changes.tokenizer | model.backbone_changes.tokenizer)
    if isinstance(model, LabelModel) and isinstance(source, LabelModel):
        model.label_head.reshape(source.label_head.shape())


def _same(ours: torch.Tensor | None, theirs: torch.Tensor, *models: HuggingFaceModel) -> bool:
    """But for the rounding that a model's `dtype` asks for."""
    if ours is None or ours.shape != theirs.shape:
        return False
    tolerances = (2**-7, 2**-24) if any(each.was_rounded for each in models) else (0, 0)
    return ours.float().allclose(theirs.to(ours.device).float(), *tolerances)
