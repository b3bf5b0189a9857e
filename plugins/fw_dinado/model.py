"""The steered model: a frozen base model p, and what turns it into q."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

import attrs
import torch

from fw import Batch, Example, Lazy, Model, StageContext, UserError, register
from fw.core import (
    Adapter,
    Continuation,
    NotExportable,
    QuickStage,
    Restartable,
    Tokens,
    wrap_model,
)
from fw.models import CausalLM, Seq2SeqLM
from fw_dinado.success import MergePiece, SoftPiece, in_pieces, soft_direction

Variant = Literal["merge", "soft"]
NormInput = Literal["base", "steering"]

ADAPTER = "steering"


@register("stage", "steer")
@attrs.frozen(kw_only=True)
class Steer(QuickStage):
    """Freezes the model, and makes it the base of a `dinado` model that still behaves the same."""

    variant: Variant = "merge"
    """Whether the trained network is the steered model itself, or adds to the base's logits."""
    adapter: Lazy[Adapter] | None = None
    """If it is given, the base with this adapter trains in the place of a copy."""
    norm_input: NormInput | None = None
    """Whose states the norm reads. By default the variant decides."""

    def run(self, context: StageContext) -> dict[str, Any]:
        config = {"name": "dinado", "variant": self.variant, "norm_input": self.norm_input}
        adapter = {"adapter": self.adapter.config} if self.adapter else {}
        model = context.model = wrap_model(context.model, config | adapter)
        return {
            "parameters": sum(model.get_parameter(n).numel() for n in model.default_trainable())
        }


@register("model", "dinado")
class Steered(Model):
    """`base`, steered by a trainable copy of it, or by an `adapter` on `base` itself.

    In the variant `merge` that network is q. In `soft`, a head on it gives logits to add to p's.
    `norm_input` says whose states give beta: by default the base's in `merge`, and that network's
    in `soft`.

    Args:
        base: The model that is steered, which stays frozen.
        variant: Whether the trained network is the steered model itself, or adds to the base's
            logits.
        adapter: If it is given, the base with this adapter trains in the place of a copy.
        norm_input: Whose states the norm reads. By default the variant decides.
    """

    def __init__(
        self,
        base: Model,
        variant: Variant = "merge",
        adapter: Lazy[Adapter] | None = None,
        norm_input: NormInput | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(base, CausalLM | Seq2SeqLM):
            raise UserError(f"it steers a causal_lm or seq2seq_lm, not a {type(base).__name__}.")
        self.base, self.variant = base.eval(), variant
        self.norm_input = norm_input or ("base" if variant == "merge" else "steering")
        self.text = base.text
        self.copy = None if adapter else copy.deepcopy(base)
        if adapter:
            base.adapters.add(ADAPTER, adapter)
        width, vocabulary, like = self._sizes()
        self.norm = torch.nn.Sequential(
            torch.nn.Linear(width, 4 * width),
            torch.nn.ReLU(),
            _zero_linear(4 * width, 1),
        ).to(like)
        """The logit of beta."""
        self.head = _zero_linear(width, vocabulary).to(like) if variant == "soft" else None
        self.vocabulary = vocabulary
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Dropout stays off: d is a difference of two networks, which noise would swamp."""
        super().train(False)
        self.training = mode
        return self

    @property
    def pads(self) -> bool:
        return self.base.pads

    def forward(self, batch: Batch, success: bool = False) -> torch.Tensor:
        """The logits of q. With `success`, two columns: log R(u y), and log E_p R(u v)."""
        if success:
            return self._success(batch)
        with self.steering() as network:
            if self.head is None:
                return network.forward(batch)
            direction = soft_direction(_in_full_precision(self.head, network.states(batch)))
        return self.base.forward(batch) + direction

    def begin(self, prompts: Sequence[Tokens]) -> Continuation:
        return _Steps(self, prompts)

    def stop_tokens(self) -> set[int]:
        return self.base.stop_tokens()

    def default_trainable(self) -> list[str]:
        if self.copy is None:
            parts = list(self.base.adapters.modules(ADAPTER).values())
        else:
            parts = [self.copy]
        parts += [self.norm] if self.head is None else [self.norm, self.head]
        chosen = {parameter for part in parts for parameter in part.parameters()}
        return [name for name, parameter in self.named_parameters() if parameter in chosen]

    def shape(self) -> dict[str, Any]:
        return self.base.shape()

    def reshape(self, shape: dict[str, Any]) -> None:
        for network in filter(None, (self.base, self.copy)):
            network.reshape(shape)
        width, self.vocabulary, like = self._sizes()
        if self.head is not None:
            self.head = _zero_linear(width, self.vocabulary).to(like)

    def export(self, folder: Path, format: str = "transformers") -> None:
        if self.head is not None:
            raise NotExportable("the variant soft decodes with two networks")
        with self.steering() as network:
            network.export(folder, format)

    def _success(self, batch: Batch) -> torch.Tensor:
        self._require_frozen_base()
        with torch.no_grad():
            base_states = self.base.states(batch)
        with self.steering() as network:
            states = network.states(batch)
        head, variant = (self.head, SoftPiece) if self.head else (network.predict, MergePiece)
        relative = in_pieces(
            variant,
            (lambda rows: _in_full_precision(self.base.predict, rows), base_states),
            (lambda rows: _in_full_precision(head, rows), states),
            batch.targets,
            self.vocabulary,
        )
        read = base_states if self.norm_input == "base" else states
        norm = _in_full_precision(self.norm, read)
        return relative + torch.nn.functional.logsigmoid(norm)

    @contextmanager
    def steering(self) -> Iterator[CausalLM | Seq2SeqLM]:
        """The network that trains: the copy, or the base with the adapter on."""
        if self.copy is not None:
            yield self.copy
            return
        adapters = self.base.adapters
        layers = adapters.layers(ADAPTER)
        route = [
            {**mix, ADAPTER: 1.0} if layer in layers else mix
            for layer, mix in enumerate(adapters.route)
        ]
        with adapters.using(route):
            yield self.base

    @torch.no_grad()
    def _sizes(self) -> tuple[int, int, torch.Tensor]:
        """The width and the vocabulary, and a tensor of the type and device for new weights."""
        weight = next(self.base.parameters())
        like = weight.new_empty(0, dtype=torch.promote_types(weight.dtype, torch.float32))
        states = self.base.states(Batch([Example([0], [0])], like.device))
        return states.shape[1], self.base.predict(states).shape[1], like

    def _require_frozen_base(self) -> None:
        if self.training and self.copy is None:
            own = set(self.default_trainable())
            for name, parameter in self.named_parameters():
                if parameter.requires_grad and name not in own:
                    raise UserError(
                        f"{name} belongs to the base model, which must stay as it is. "
                        "Leave it out, or steer without an adapter.",
                        ".trainable",
                    )


def _in_full_precision(head: Any, states: torch.Tensor) -> torch.Tensor:
    """GPT-2's logits lie near -100, where bf16 has steps of 0.5."""
    with torch.autocast("cuda" if states.is_cuda else "cpu", enabled=False):
        result: torch.Tensor = head(states.to(torch.promote_types(states.dtype, torch.float32)))
    return result


def _zero_linear(inputs: int, outputs: int) -> torch.nn.Linear:
    layer = torch.nn.Linear(inputs, outputs, bias=False)
    torch.nn.init.zeros_(layer.weight)
    return layer


class _Steps:
    """Merge steps one network. Soft steps two, and reorders their caches together."""

    def __init__(self, model: Steered, prompts: Sequence[Tokens]) -> None:
        self._model = model
        self._begin(prompts)

    def _begin(self, prompts: Sequence[Tokens]) -> None:
        model = self._model
        with model.steering() as network:
            self._steering = (network.begin_states if model.head else network.begin)(prompts)
        self._base = model.base.begin(prompts) if model.head else None

    @property
    def logits(self) -> torch.Tensor:
        if self._base is None:
            return self._steering.logits
        direction = _in_full_precision(self._model.head, self._steering.logits)
        return self._base.logits + soft_direction(direction)

    def restart(self, prompt: Tokens) -> None:
        with self._model.steering():
            if self._base is None and isinstance(self._steering, Restartable):
                self._steering.restart(prompt)
                return
        self._begin([prompt])

    def advance(self, tokens: torch.Tensor, rows: torch.Tensor | None = None) -> None:
        with self._model.steering():
            self._steering.advance(tokens, rows)
        if self._base is not None:
            self._base.advance(tokens, rows)
