"""A BERT over the generator's tokens, with one more for the mask."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers

from fw import Batch, Example, Model, UserError, register
from fw.config import Count, Fraction, HubName, Positive
from fw.core import pad_rows, to_tensor
from fw.data import micro_batches
from fw.models import text_format

_STRIDE = 7
"""Masking every seventh token comes near the 15% of pretraining."""
_MAX_BATCH_TOKENS = 16384


class Masking(NamedTuple):
    """For `Example.extra["masking"]`: the prompt is a block, and the target its chosen tokens."""

    positions: Sequence[int]
    draws: Sequence[float]
    """Uniform in [0, 1): under 0.8 the token is masked, under 0.9 random, and otherwise kept."""


@register("model", "masked_lm")
class MaskedLM(Model):
    """Its tokens are those of `tokenizer`, or else just the ids below `vocabulary`.

    It trains on the data scheduler `masked_blocks`. In any other example, each target is scored
    once, with every seventh token masked. With `sinusoidal_init`, the position embeddings start
    as waves, so that a small model learns far sooner to attend to its neighbours.
    """

    trained: torch.Tensor

    def __init__(
        self,
        vocabulary: Count | None = None,
        tokenizer: HubName | None = None,
        layers: Count = 5,
        width: Count = 768,
        heads: Count = 12,
        feed_forward: Count = 3072,
        positions: Count = 512,
        dropout: Fraction = 0.1,
        init_std: Positive = 0.02,
        sinusoidal_init: bool = False,
    ) -> None:
        super().__init__()
        if tokenizer:
            self.text = text_format(tokenizer)
        elif vocabulary is None:
            raise UserError("give the generator's tokenizer, or the size of its vocabulary.")
        self.vocabulary = self.mask = vocabulary or len(self.text.tokenizer)
        self.positions, self.dropout = positions, dropout
        config = transformers.BertConfig(
            vocab_size=self.vocabulary + 1,
            num_hidden_layers=layers,
            hidden_size=width,
            num_attention_heads=heads,
            intermediate_size=feed_forward,
            max_position_embeddings=positions,
            hidden_dropout_prob=float(dropout),
            attention_probs_dropout_prob=float(dropout),
            initializer_range=float(init_std),
            pad_token_id=None,
            attn_implementation="eager",  # a gradient penalty needs second derivatives
        )
        self.network: Any = transformers.BertForMaskedLM(config)
        if sinusoidal_init:
            table = self.network.bert.embeddings.position_embeddings.weight
            table.data = _sinusoids(positions, width) * init_std * 2**0.5
        self.register_buffer("trained", torch.tensor(False))

    def blocks(self) -> list[torch.nn.Module]:
        return list(self.network.bert.encoder.layer)

    def forward(self, batch: Batch) -> torch.Tensor:
        if all("masking" in each.extra for each in batch.examples):
            self.trained |= self.training
            chosen = [each.extra["masking"].positions for each in batch.examples]
            return self._logits(list(map(self._corrupted, batch.examples)), chosen, batch.device)
        if self.training:
            raise UserError("a masked_lm trains on 'masked_blocks'.", ".data_scheduler")
        return torch.cat([self._target_logits(batch, each) for each in batch.examples])

    def masked_in_turn(self, batch: Batch, block: Sequence[int], stride: int) -> torch.Tensor:
        """Each token's logits while it is masked, with those a multiple of `stride` away."""
        chosen = [range(first, len(block), stride) for first in range(min(stride, len(block)))]
        rows = [[self.mask if at in own else t for at, t in enumerate(block)] for own in chosen]
        size = max(1, _MAX_BATCH_TOKENS // len(block))
        batches = zip(micro_batches(rows, size), micro_batches(chosen, size), strict=True)
        parts = [self._logits(ids, positions, batch.device) for ids, positions in batches]
        order = batch.tensor([position for own in chosen for position in own])
        return torch.cat(parts)[order.argsort()]

    def unmasked(self, batch: Batch, blocks: Sequence[Sequence[int]]) -> torch.Tensor:
        """The logits of blocks of one length, as they stand: [blocks, length, vocabulary + 1]."""
        chosen = [range(len(block)) for block in blocks]
        return self._logits(blocks, chosen, batch.device).unflatten(0, (len(blocks), -1))

    def _target_logits(self, batch: Batch, example: Example) -> torch.Tensor:
        blocks = micro_batches(example.tokens, self.positions)
        logits = torch.cat([self.masked_in_turn(batch, block, _STRIDE) for block in blocks])
        scored = [
            flag for read, own in example.parts() for flag in [0] * len(read) + [1] * len(own)
        ]
        return logits[batch.tensor(scored, torch.bool)]

    def _corrupted(self, example: Example) -> list[int]:
        tokens = list(example.prompt)
        for position, draw in zip(*example.extra["masking"], strict=True):
            if draw < 0.8:
                tokens[position] = self.mask
            elif draw < 0.9:
                tokens[position] = min(int((draw - 0.8) * 10 * self.vocabulary), self.mask - 1)
        return tokens

    def _logits(
        self, rows: Sequence[Sequence[int]], chosen: Sequence[Sequence[int]], device: torch.device
    ) -> torch.Tensor:
        width = max(map(len, rows))
        if width > self.positions:
            raise UserError(
                f"a block has {width} tokens, and the masked_lm takes {self.positions}."
            )
        if (highest := max(map(max, rows))) > self.mask:
            raise UserError(f"the data has the id {highest}. Raise the masked_lm's vocabulary.")
        ids, mask = pad_rows(rows, device)
        # Given in four dimensions, transformers takes the mask as it is and does not inspect it.
        like = self.network.cls.predictions.bias
        bias = (1 - mask[:, None, None].to(like.dtype)) * torch.finfo(torch.float16).min
        states = self.network.bert(input_ids=ids, attention_mask=bias).last_hidden_state
        flat = [row * width + position for row, own in enumerate(chosen) for position in own]
        logits: torch.Tensor = self.network.cls(states.flatten(0, 1)[to_tensor(flat, device)])
        return logits


def _sinusoids(count: int, width: int) -> torch.Tensor:
    angles = torch.arange(count)[:, None] * 2 * 100 ** -(torch.arange(0, width, 2) / width)
    return torch.cat([angles.sin(), angles.cos()], 1)[:, :width]


def masked_lm(model: Model, vocabulary: int, place: str) -> MaskedLM:
    if not isinstance(model, MaskedLM):
        raise UserError(f"this needs a masked_lm, not a {type(model).__name__}.", place)
    if model.vocabulary != vocabulary:
        raise UserError(
            f"it has {model.vocabulary} tokens, and the generator {vocabulary}. "
            f"Give the masked_lm vocabulary: {vocabulary}.",
            place,
        )
    return model
