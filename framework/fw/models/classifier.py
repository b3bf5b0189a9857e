"""One label for each text, or for each pair of texts."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fw.config import HubName, Lazy, UserError, register
from fw.core import Adapter, Batch, Example
from fw.core.examples import Label
from fw.core.labels import Labelled, LabelModel
from fw.models.adapters import sites
from fw.models.backbone.network import load_backbone
from fw.models.backbone.probing import probe_reader
from fw.models.backbone.tasks import CLASSIFIER
from fw.models.backbone.weight_types import DType
from fw.models.base import HuggingFaceModel
from fw.models.export import formats
from fw.models.heads.labels import LinearLabelHead
from fw.models.layouts.layout import Layout


@register("model", "classifier")
class Classifier(HuggingFaceModel, LabelModel):
    """Any AutoModelForSequenceClassification: an encoder, or a causal model.

    `labels` default to those of the training data, sorted. With `regression` it predicts a number.

    Args:
        regression: Whether it predicts a number, and not a class.
    """

    label_head: LinearLabelHead

    def __init__(
        self,
        pretrained: HubName | None = None,
        revision: str | None = None,
        labels: Sequence[str | int] | None = None,
        regression: bool = False,
        config: Mapping[str, Any] | None = None,
        tokenizer: HubName | None = None,
        adapter: Lazy[Adapter] | None = None,
        fast_path: bool = True,
        dtype: DType = "auto",
        tokenizer_config: Mapping[str, Any] | None = None,
    ) -> None:
        if regression and labels is not None:
            raise UserError("a regression has no classes. Remove one of the two.", ".labels")
        backbone = load_backbone(
            CLASSIFIER, pretrained, revision, config, tokenizer, dtype, tokenizer_config
        )
        head = LinearLabelHead(backbone, labels, regression)
        outputs = partial(_pooled_logits, head.layer_name)
        traits = probe_reader(backbone, fast_path, outputs)
        super().__init__(backbone, backbone.text_format(joined=False), traits, adapter)
        self.label_head, self._outputs = head, outputs

    def forward(self, batch: Batch) -> torch.Tensor:
        return self._layout.in_passes(self._outputs, batch)

    @property
    def reads_pairs(self) -> bool:
        return not self.network_traits.is_causal

    def encode_labelled(self, rows: Sequence[Labelled], max_length: int | None) -> list[Example]:
        """As transformers cuts them: the longer text of a pair first loses its end."""
        limit, tokenizer = self.text.limit(max_length), self.text.tokenizer
        texts = [row.text if isinstance(row.text, str) else " ".join(row.text) for row in rows]
        pairs = None if rows[0].pair is None else [row.pair for row in rows]
        encoded = tokenizer(texts, pairs, return_attention_mask=False, verbose=False)
        examples = []
        for number, (row, text) in enumerate(zip(rows, texts, strict=True)):
            own = {name: values[number] for name, values in encoded.items()}
            if row.pair == "":  # in a batch, the tokenizer would add a second separator
                own = tokenizer(text, verbose=False)
            length = len(own["input_ids"])
            if limit and length > limit:
                own = tokenizer(text, row.pair, truncation=True, max_length=limit)
            segments = own.get("token_type_ids", ())
            example = Example(
                own["input_ids"] or [self.text.start],
                prompt_text=text if row.pair is None else f"{text}\n{row.pair}",
                cut=length - len(own["input_ids"]),
                labels=self._label_of(row),
                segments=segments if any(segments) else (),
            )
            examples.append(example)
        return examples

    def shape(self) -> dict[str, Any]:
        return super().shape() | self.label_head.shape()

    def reshape(self, shape: dict[str, Any]) -> None:
        self.label_head.reshape(shape)
        super().reshape(shape)

    def export(self, folder: Path, format: str = "transformers") -> None:
        formats.write(self, folder, format)

    def _label_of(self, row: Labelled) -> Label | None:
        if isinstance(row.label, list):
            raise UserError(
                f"{row.origin} has a list of labels, and a classifier predicts one. For one label "
                "for each word, use the model 'tagger'."
            )
        if row.label is None:
            return None
        if not self.regression:
            return self.label_head.label_of(row.label)
        with suppress(ValueError):
            if math.isfinite(number := float(row.label)):
                return number
        raise UserError(
            f'{row.origin} has the label "{row.label}", and a regression needs a number.'
        )


def _pooled_logits(output_layer: str, layout: Layout, batch: Batch) -> torch.Tensor:
    """In a joined row, each example's result is taken at the token that transformers reads."""
    network, (inputs, paths) = layout.network, layout.for_prompts(batch)
    if "fw_packing" not in inputs:
        return network(**inputs).logits
    if layout.traits.is_causal:
        pairs = zip(paths, batch.examples, strict=True)
        lasts = batch.tensor([path[_last_token(network, each)] for path, each in pairs])
        found: list[torch.Tensor] = []
        layer = network.get_submodule(output_layer)
        with layer.register_forward_hook(lambda _layer, _inputs, logits: found.append(logits)):
            network(**inputs)
        return found[0][0].index_select(0, lasts)
    firsts = batch.tensor([path[0] for path in paths])

    def keep_firsts(_block: torch.nn.Module, _inputs: Any, output: Any) -> Any:
        states = output[0] if isinstance(output, tuple) else output
        rows = states[0].index_select(0, firsts)[:, None]
        return (rows, *output[1:]) if isinstance(output, tuple) else rows

    with list(sites.layers(network).values())[-1].register_forward_hook(keep_firsts):
        return network(**inputs).logits


def _last_token(network: Any, example: Example) -> int:
    padding = network.config.get_text_config().pad_token_id
    real = (at for at in reversed(range(len(example.prompt))) if example.prompt[at] != padding)
    return next(real, 0)
