"""Pretrained encoders and classifiers, as parts of other components."""

import math
from collections.abc import Sequence

import torch
import transformers

from fw.config import UserError
from fw.core import Batch, pad_rows, to_tensor
from fw.core.text.prefixes import PrefixTree
from fw.models.backbone import configs
from fw.models.backbone.loading import load_tokenizer, pretrained_config
from fw.models.backbone.network import load_network
from fw.models.backbone.traits import Traits
from fw.models.layouts import packing
from fw.models.layouts.trial import Verdict, enable_packing

_TEXTS_AT_ONCE = 64


class PretrainedClassifier(torch.nn.Module):
    """A `transformers` text classifier, by hub name or folder."""

    def __init__(self, pretrained: str, revision: str | None = None) -> None:
        super().__init__()
        config, _ = pretrained_config(pretrained, revision)
        self.tokenizer = load_tokenizer(pretrained, revision, ".pretrained", needs_end=False)
        auto = transformers.AutoModelForSequenceClassification
        self.network, missing = load_network(auto, pretrained, revision, config)
        if missing:
            raise UserError(
                f'"{pretrained}" has no trained classification head. Name a classifier.',
                ".pretrained",
            )
        self.labels: list[str] = [config.id2label[index] for index in range(config.num_labels)]

    @torch.no_grad()
    def forward(self, texts: Sequence[str]) -> torch.Tensor:
        """The probability of each of `labels`: [texts, labels]."""
        config, rows = self.network.config, self.tokenizer(list(texts), verbose=False)["input_ids"]
        positions = getattr(config, "max_position_embeddings", None) or math.inf
        limit = min(self.tokenizer.model_max_length, positions)
        if (longest := max(map(len, rows))) > limit:
            raise UserError(f"a text has {longest} tokens; the classifier takes {limit}.")
        if config.pad_token_id is None and len(rows) > 1:  # as GPT-2, which then takes no batches
            return torch.cat([self([text]) for text in texts])
        ids, mask = pad_rows(rows, self.network.device)
        ids = ids.masked_fill(mask == 0, config.pad_token_id or 0)
        logits: torch.Tensor = self.network(input_ids=ids, attention_mask=mask).logits
        apart = config.num_labels == 1 or config.problem_type == "multi_label_classification"
        return logits.sigmoid() if apart else logits.softmax(-1)


class PretrainedEncoder(torch.nn.Module):
    """A `transformers` encoder without a head, by hub name or folder."""

    def __init__(
        self, pretrained: str, revision: str | None = None, fast_path: bool = False
    ) -> None:
        super().__init__()
        config, self.commit = pretrained_config(pretrained, revision)
        is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if config.is_encoder_decoder or not is_masked:
            problem = f"{config.model_type} is not an encoder of BERT's family. Name one that is."
            raise UserError(problem, ".pretrained")
        self.tokenizer = load_tokenizer(pretrained, revision, ".pretrained", needs_end=False)
        self.network, missing = load_network(
            transformers.AutoModel, pretrained, revision, config, unused=["pooler"]
        )
        self.loaded = {f"network.{name}" for name in self.network.state_dict().keys() - missing}
        """The weights that came from the file, for `Model.mark_pretrained`."""
        self.width: int = config.hidden_size
        self._first = configs.first_position(self.network)
        self.max_length: int = config.max_position_embeddings - self._first
        self._is_packed = fast_path and Verdict() == enable_packing(
            self.network.eval(), Traits(first_position=self._first), predicts_next=False
        )

    def forward(
        self, batch: Batch, rows: Sequence[Sequence[int]], first_lengths: Sequence[int] = ()
    ) -> torch.Tensor:
        """The last layer's state of every token, row after row: [tokens, width].

        Off the fast path, rows of very different lengths go through in separate passes, since
        attention over padding would be most of the work.
        For pairs, `first_lengths` says where each second text begins.
        """
        if getattr(self.network.config, "type_vocab_size", 1) < 2:
            first_lengths = ()
        if not self._is_packed:
            return self._states(rows, batch.device, first_lengths)
        inputs = packing.packed_inputs(PrefixTree.unshared(rows), batch.device, False, self._first)
        if first_lengths:
            pairs = zip(rows, first_lengths, strict=True)
            types = [int(place >= length) for row, length in pairs for place in range(len(row))]
            inputs["token_type_ids"] = batch.tensor([types])
        return self.network(**inputs)[0][0]

    def _states(
        self, rows: Sequence[Sequence[int]], device: torch.device, first_lengths: Sequence[int] = ()
    ) -> torch.Tensor:
        groups: list[list[int]] = []
        for row in sorted(range(len(rows)), key=lambda row: -len(rows[row])):
            if groups and 1.5 * len(rows[row]) >= len(rows[groups[-1][0]]):
                groups[-1].append(row)
            else:
                groups.append([row])
        starts: dict[int, int] = {}
        states, filled = [], 0
        for group in groups:
            ids, mask = pad_rows([rows[row] for row in group], device)
            inputs = {"input_ids": ids, "attention_mask": mask}
            if first_lengths:
                firsts = to_tensor([[first_lengths[row]] for row in group], device)
                places = torch.arange(ids.shape[1], device=device)
                inputs["token_type_ids"] = (places >= firsts).long()
            states.append(self.network(**inputs)[0].flatten(0, 1))
            starts |= {row: filled + place * ids.shape[1] for place, row in enumerate(group)}
            filled += ids.numel()
        real = [starts[row] + place for row, ids in enumerate(rows) for place in range(len(ids))]
        return torch.cat(states).index_select(0, to_tensor(real, device))

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> torch.Tensor:
        """The mean state of each text's own tokens: [texts, width]."""
        device, means = self.network.device, []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = list(texts[start : start + _TEXTS_AT_ONCE])
            encoded = self.tokenizer(some, return_special_tokens_mask=True)
            rows = encoded["input_ids"]
            if (longest := max(map(len, rows))) > self.max_length:
                raise UserError(
                    f"a text has {longest} tokens; the encoder takes {self.max_length}."
                )
            states = self._states(rows, device).split(list(map(len, rows)))
            for each, special in zip(states, encoded["special_tokens_mask"], strict=True):
                own = each[~to_tensor(special, device, torch.bool)]
                means.append((own if len(own) else each).mean(0))
        return torch.stack(means)
