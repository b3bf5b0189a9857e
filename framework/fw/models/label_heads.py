"""A Hugging Face model with a head for labels: which classes it has, and where they come from."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fw.config import HubName, Lazy, UserError
from fw.core import Adapter, Example, TextFormat
from fw.core.building import conditions
from fw.core.labels import LabelModel
from fw.core.runs.weights import fingerprint
from fw.models.backbone import configs, loading
from fw.models.backbone.weight_types import DType
from fw.models.reading_models import ReadingModel

log = logging.getLogger(__name__)

_WHOLE = re.compile(r"(\d+)\.0")
"""As pandas writes a class."""
_INTEGER, _FRACTION = re.compile(r"-?\d+"), re.compile(r"-?\d*\.\d*[1-9]\d*")


class LabellingModel(ReadingModel, LabelModel):
    _has_own_head = True

    def __init__(
        self,
        pretrained: HubName | None = None,
        revision: str | None = None,
        labels: Sequence[str | int] | None = None,
        config: Mapping[str, Any] | None = None,
        tokenizer: HubName | None = None,
        adapter: Lazy[Adapter] | None = None,
        fast_path: bool = True,
        dtype: DType = "auto",
        tokenizer_config: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        for key in {"num_labels", "id2label", "label2id", "problem_type"}.intersection(
            config or ()
        ):
            raise UserError(f"remove {key}: labels and regression decide it.", ".config")
        with loading.without_warnings():
            vocabulary = self._load(
                pretrained,
                revision,
                config,
                tokenizer,
                dtype,
                False,
                tokenizer_config,
                needs_end=False,
            )
        self.text = TextFormat(vocabulary, False, configs.position_count(self.network))
        self._give_padding_token()
        self._output_layer = _output_layer(self.network)
        self._order_is_unconfirmed = labels is None
        self._untrained: str | None = None
        """The fingerprint of its output layer, if that was made at random."""
        self.labels = self._labels_of_adapter() or (self._trained_labels() if pretrained else ())
        self._names = self.labels
        """What the rows of the output layer stand for, if it has been trained or made for that."""
        if self.regression or (labels is None and len(self.labels) == 1):
            self.needs_labels, self.regression = not self.regression, True
            self.set_labels(())
        elif labels is None:
            if self.labels:
                self._fit_head(self.labels)
            self.needs_labels = True
        else:
            self.set_labels(_checked(list(map(str, labels))))
        with loading.without_warnings():
            self._study(fast_path)
        self._attach(adapter, len(vocabulary))

    def read_labels(self, read: Callable[[], Iterable[Example]]) -> None:
        trained, self.labels, self.regression = self.labels, (), False  # so that names are kept
        origins: dict[str, str] = {}
        for example in read():
            if example.labels is None:
                self.check_labels([example])
            for label in example.label_list:
                origins.setdefault(str(label), example.where)
        if len(origins) == 1:
            [(name, origin)] = origins.items()
            raise UserError(
                f'every label is "{name}", from {origin} on, and one class leaves nothing to '
                "learn. If the rows are grouped by class, give shuffle_seed along with limit."
            )
        for name in (name for name in origins if _FRACTION.fullmatch(name) and name not in trained):
            raise UserError(
                f"{origins[name]} has the label {name}. To predict a number, give the model "
                "regression: true. For classes, list them in its labels."
            )
        is_numbered = set(origins) == set(map(str, range(len(trained))))
        if is_numbered and set(origins) != set(trained):
            log.warning(
                "The labels are numbers, so they are taken for the model's classes in its order: "
                "%s. If the data has another, list the names in that order as the model's labels.",
                ", ".join(trained),
            )
        if is_numbered or set(origins) <= set(trained):
            self.set_labels(trained)
            return
        self.set_labels(sorted(origins, key=int if all(map(_INTEGER.fullmatch, origins)) else str))
        log.info("The training data has %d classes.", len(self.labels))
        if self._kind == "tagger" and all(map(_INTEGER.fullmatch, origins)):
            log.warning(
                "The tags are numbers, so F1 is over words, and not over entities. To name them, "
                "list the model's labels in their order, as in labels: ['O', 'B-PER', ...]."
            )

    def set_labels(self, labels: Sequence[str]) -> None:
        old, untrained = self._names, self._untrained
        self._fit_head(labels)
        if old and untrained != self._untrained:
            purpose = f"other classes, such as {old[0]}" if old[1:] else "a regression"
            log.warning("The model's head is for %s, so a new one takes its place.", purpose)

    def _fit_head(self, labels: Sequence[str]) -> None:
        """A trained head is kept if it has those classes, by name or by number."""
        names, old = list(labels) or ["score"], list(self._names)
        layer = self.network.get_submodule(self._output_layer)
        is_numbered = names == list(map(str, range(len(old)))) or len(names) == len(old) == 1
        if set(names) <= set(old) and names != old:
            for key, weight in list(layer.named_parameters()):
                rows = weight.detach()[list(map(old.index, names))]
                setattr(layer, key, torch.nn.Parameter(rows))
        elif names != old and not is_numbered:
            self._make_output_layer(layer, len(names))
        self.labels, self._names = list(labels), names
        self.needs_labels = self.needs_labels and not labels
        layer.out_features = self.network.num_labels = len(names)
        config = self.network.config
        config.id2label = dict(enumerate(names))
        config.label2id = {name: number for number, name in enumerate(names)}
        config.problem_type = "regression" if self.regression else "single_label_classification"

    def output_layer(self) -> str:
        return f"network.{self._output_layer}"

    def warn_if_untrained(self) -> None:
        if not self._names:
            raise UserError("this model has no classes yet. Train it, or give it labels.")
        if self._untrained == fingerprint(self.network.get_submodule(self._output_layer).weight):
            log.warning(
                "This model's output layer has never been trained, so its labels are random. "
                "After few-shot episodes, a trainer stage can fit it to the classes that you need."
            )

    def export(self, folder: Path, format: str = "transformers") -> None:
        self.warn_if_untrained()
        super().export(folder, format)

    def shape(self) -> dict[str, Any]:
        own = {"labels": list(self.labels), "regression": self.regression}
        return super().shape() | own | {"untrained": self._untrained}

    def reshape(self, shape: dict[str, Any]) -> None:
        self.regression = shape["regression"]
        if shape["labels"] or self.regression:
            self._fit_head(shape["labels"])
        self.needs_labels, self._untrained = not self._names, shape["untrained"]
        super().reshape(shape)

    def _label(self, name: str) -> int | str:
        """A number counts among classes that have names. Any other label stays as it is."""
        numbers = self.network.config.label2id if self.labels else {}
        if name not in numbers and (whole := _WHOLE.fullmatch(name)):
            name = whole[1]
        if name in numbers:
            return int(numbers[name])
        is_index = name.isdecimal() and int(name) < len(numbers)
        if not is_index or any(map(_INTEGER.fullmatch, numbers)):
            return name
        if self._order_is_unconfirmed and list(self.labels) == sorted(self.labels):
            self._order_is_unconfirmed = False
            log.warning(
                "Some labels are numbers, and count among the classes in sorted order: %s is "
                '"%s". If the data numbers them otherwise, give their names in it, or list them '
                "in its order as the model's labels.",
                name,
                self.labels[int(name)],
            )
        return int(name)

    def _head_modules(self) -> list[str]:
        body = self.network.base_model_prefix
        names = [name for name, _ in self.network.named_parameters()]
        outside = [name.partition(".")[0] for name in names if not name.startswith(f"{body}.")]
        lacks_pooler = any(name.startswith(f"{body}.pooler.") for name in self._missing)
        return [*dict.fromkeys(outside), *([f"{body}.pooler"] if lacks_pooler else [])]

    def _labels_of_adapter(self) -> list[str]:
        """If a `peft` adapter brings an output layer, that takes the place of the network's."""
        layer, tensors = (
            self.network.get_submodule(self._output_layer),
            self._peft and self._peft.tensors,
        )
        if not (self._peft and tensors and f"{self._output_layer}.weight" in tensors):
            return []
        for key, old in list(layer.named_parameters()):
            saved = tensors.pop(f"{self._output_layer}.{key}")
            setattr(layer, key, torch.nn.Parameter(saved.to(old.device, torch.float32)))
        return self._peft.labels or [f"LABEL_{number}" for number in range(len(layer.weight))]

    def _trained_labels(self) -> list[str]:
        config, ending = self.network.config, self._task.auto_class.removeprefix("AutoModel")
        is_same_task = any(name.endswith(ending) for name in config.architectures or ())
        is_lacking = f"{self._output_layer}.weight" in self._missing
        if is_lacking or not is_same_task or config.problem_type == "multi_label_classification":
            return []
        return [config.id2label[number] for number in range(config.num_labels)]

    def _make_output_layer(self, layer: torch.nn.Module, size: int) -> None:
        spread = getattr(self.network.config, "initializer_range", 0.02)
        for key, old in list(layer.named_parameters()):
            new = old.new_zeros(size, *old.shape[1:], dtype=torch.float32)
            setattr(
                layer, key, torch.nn.Parameter(new.normal_(0, spread) if key == "weight" else new)
            )
        if not conditions().weightless:
            self._untrained = fingerprint(layer.get_parameter("weight"))

    def _give_padding_token(self) -> None:
        """transformers refuses batches without one, and GPT-2 and Llama have none."""
        tokenizer, config = self.text.tokenizer, self.network.config.get_text_config()
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        if config.pad_token_id is None:
            config.pad_token_id = tokenizer.pad_token_id


def _checked(labels: list[str]) -> list[str]:
    if len(set(labels)) < max(len(labels), 2):
        raise UserError("list two or more classes, and each of them once.", ".labels")
    return labels


def _output_layer(network: Any) -> str:
    names = [
        name
        for name, layer in network.named_modules()
        if isinstance(layer, torch.nn.Linear) and layer.out_features == network.config.num_labels
        if not name.startswith(f"{network.base_model_prefix}.")
    ]
    if not names:
        raise UserError(
            f"{network.config.model_type} has no linear output layer. Use another model."
        )
    return names[-1]
