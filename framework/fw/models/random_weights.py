"""Weights that began at random in place of trained ones. Until they train, nothing may use them.

A model records their fingerprints in its shape, so no stage has to declare what it trained.
"""

from fw.config import UserError
from fw.core import Model
from fw.core.labels import LabelModel
from fw.core.model import fingerprints
from fw.models.base import HuggingFaceModel


def require_trained(model: Model, kind: type[UserError] = UserError) -> None:
    """Before it scores, predicts, generates, teaches or is exported."""
    if names := _still_random(model, with_output_layer=True):
        raise kind(
            f"the model has never been trained in {_listed(names)}, so its results would be "
            "random. Name a checkpoint that has those weights, or let a trainer stage train them "
            "first. Few-shot episodes do not train the output layer."
        )


def require_trainable(model: Model, with_output_layer: bool) -> None:
    """Once a trainer has chosen its parameters. Few-shot episodes bring their own output layer."""
    names = _still_random(model, with_output_layer)
    if frozen := [name for name in names if not model.get_parameter(name).requires_grad]:
        raise UserError(
            f"the model starts at random in {_listed(frozen)}, which would stay frozen. "
            "List those weights too, or name a checkpoint that has them.",
            ".trainable",
        )


def assume_trained(model: Model, with_output_layer: bool) -> None:
    """In a dry run, which passes over a stage's training."""
    for part in model.modules():
        if isinstance(part, HuggingFaceModel):
            part.backbone_changes.random.clear()
            if with_output_layer and isinstance(part, LabelModel):
                part.label_head.untrained = None


def _still_random(model: Model, with_output_layer: bool) -> list[str]:
    names = []
    for prefix, part in model.named_modules():
        if not isinstance(part, HuggingFaceModel):
            continue
        recorded = dict(part.backbone_changes.random)
        if isinstance(part, LabelModel):
            digest = part.label_head.untrained if with_output_layer else None
            recorded[f"{part.output_layer()}.weight"] = digest or ""
        same = [name for name, now in fingerprints(part, recorded).items() if now == recorded[name]]
        names += [f"{prefix}.{name}".removeprefix(".") for name in same]
    return names


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
