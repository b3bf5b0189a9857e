"""Transformer-XL for performance events, with a memory for each row."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from fw import Batch, Model, UserError, register
from fw.config import Count, Fraction, Positive
from fw.core import Continuation, SoftContinuation, Tokens, pad_rows, to_tensor
from fw_music.events import PITCHES, VOCABULARY, EventFormat, note_status
from fw_music.layers import Layer, by_distance, sinusoids
from fw_music.stepping import Steps, TokenSteps

Memory = Mapping[str, torch.Tensor]
"""One row's `states`, [layers, tokens, width], and perhaps its note `status`; or nothing."""

Row = Sequence[int] | torch.Tensor
"""Ids. Those on the device stay there, since reading them would make the host wait."""

_SEGMENT = 128


@register("model", "transformer_xl")
class TransformerXL(Model):
    """A segment of a stream sees the memory that its data scheduler allows.

    In any other example, and in generation, a token sees the last `window`, itself included.

    Args:
        window: The number of tokens that one attends to in evaluation and generation, itself
            included.
        pre_norm: Whether the norms come before attention and the feed-forward layer, and not after
            them.
        tied: Whether the embedding is also the output layer.
        max_distance: Greater distances between two tokens count as this one.
        note_status: Whether it also reads which of the 88 keys are sounding.
        layers: The number of layers of a fresh network.
        width: The size of the states in its fresh layers.
        heads: The number of attention heads in each fresh layer.
        feed_forward: The size of the hidden layer in each fresh feed-forward block.
        dropout: The rate of dropout in its fresh layers.
        init_std: The standard deviation of its first weights.
    """

    def __init__(
        self,
        layers: Count = 6,
        width: Count = 500,
        heads: Count = 10,
        feed_forward: Count = 1000,
        dropout: Fraction = 0.1,
        window: Count = 2048,
        pre_norm: bool = False,
        tied: bool = True,
        max_distance: Count | None = None,
        note_status: bool = False,
        init_std: Positive = 0.01,
    ) -> None:
        super().__init__()
        if width % heads or width % 2:
            raise UserError(f"it must be even, and a multiple of the {heads} heads.", ".width")
        self.text = EventFormat()
        self.width, self.window, self.max_distance = width, window, max_distance
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.status = nn.Linear(PITCHES, width, bias=False) if note_status else None
        self.layers = nn.ModuleList(
            Layer(width, heads, feed_forward, dropout, pre_norm) for _ in range(layers)
        )
        self.content_query = nn.Parameter(torch.empty(heads, 1, width // heads))
        self.position_query = nn.Parameter(torch.empty(heads, 1, width // heads))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, VOCABULARY)
        if tied:
            self.head.weight = self.embedding.weight
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            else:
                nn.init.normal_(parameter, float("norm" in name), init_std)

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def forward(self, batch: Batch) -> torch.Tensor:
        examples = batch.examples
        if any(each.between for each in examples):
            raise UserError("transformer_xl cannot score several turns in one sequence.")
        rows = [each.tokens[:-1] for each in examples]
        carried = [each.carried for each in examples if each.carried]
        if carried:
            before, keep = [each.before for each in carried], carried[0].length
            states, memories = self._segment(rows, before, keep, None)
            for each, memory in zip(carried, memories, strict=True):
                each.after = memory
        else:
            states, _ = self._in_segments(rows, self.window - 1)
        scored = [own[len(e.prompt) - 1 :] for own, e in zip(states, examples, strict=True)]
        return self.predict(torch.cat(scored))

    def begin(self, prompts: Sequence[Tokens]) -> Continuation:
        steps = self._steps([prompt[:-1] for prompt in prompts], self.window - 1)
        last = to_tensor([prompt[-1] for prompt in prompts], self.head.bias.device)
        return TokenSteps(steps, last)

    def begin_soft(self, prefix: torch.Tensor, memory: int | None = None) -> SoftContinuation:
        return self._steps(prefix.unbind(), self.window - 1 if memory is None else memory)

    def embed(self, rows: torch.Tensor, status: torch.Tensor | None) -> torch.Tensor:
        """`rows` are from the embedding matrix."""
        if self.status is not None and status is not None:
            rows = rows + self.status(status.to(self.status.weight.dtype))
        return self.dropout(rows.to(self.embedding.weight.dtype) * math.sqrt(self.width))

    def predict(self, states: torch.Tensor) -> torch.Tensor:
        return self.head(self.dropout(states))

    def positions(self, count: int) -> torch.Tensor:
        return self.dropout(sinusoids(count, self.width, self.max_distance, self.embedding.weight))

    @torch.no_grad()
    def _steps(self, rows: Sequence[Row], keep: int) -> Steps:
        _, memories = self._in_segments(rows, keep)
        return Steps(self, *self._stack_memories(memories), keep)

    def _in_segments(
        self, rows: Sequence[Row], keep: int
    ) -> tuple[list[torch.Tensor], list[Memory]]:
        """Rows of any length, from empty memories. Each token sees `keep` others at most."""
        memories: list[Memory] = [{} for _ in rows]
        parts = [[self.head.bias.new_zeros(0, self.width)] for _ in rows]
        for start in range(0, max(map(len, rows)), _SEGMENT):
            going = [number for number, row in enumerate(rows) if len(row) > start]
            segments = [rows[number][start : start + _SEGMENT] for number in going]
            results = self._segment(segments, [memories[n] for n in going], keep, keep)
            for number, states, memory in zip(going, *results, strict=True):
                parts[number].append(states)
                memories[number] = memory
        return [torch.cat(each) for each in parts], memories

    def _stack_memories(
        self, memories: Sequence[Memory]
    ) -> tuple[torch.Tensor, list[int], torch.Tensor]:
        """States, [layers, rows, longest, width], padded on the left; their lengths; the status."""
        lengths = [each["states"].shape[1] if each else 0 for each in memories]
        size = (len(self.layers), len(memories), max(lengths), self.width)
        states = self.head.bias.new_zeros(size)
        status = torch.zeros(len(memories), PITCHES, dtype=torch.bool, device=states.device)
        for row, (memory, length) in enumerate(zip(memories, lengths, strict=True)):
            if length:
                states[:, row, -length:] = memory["states"]
            if "status" in memory:
                status[row] = memory["status"]
        return states, lengths, status

    def _segment(
        self,
        rows: Sequence[Row],
        memories: Sequence[Memory],
        keep: int,
        reach: int | None,
    ) -> tuple[list[torch.Tensor], list[Memory]]:
        """Each row's last states and new memory. No token sees more than `reach` others."""
        ids = _padded(rows, self.head.bias.device)
        old, lengths, before = self._stack_memories(memories)
        status = note_status(ids, before) if self.status else None
        mask = _attention_mask(lengths, ids.shape[1], reach, ids.device)
        states, inputs = self._run_layers(self.embed(self.embedding(ids), status), old, mask)
        known = torch.cat([old, inputs.to(old.dtype)], 2)
        past = old.shape[2]
        new: list[Memory] = []
        for row, (tokens, length) in enumerate(zip(rows, lengths, strict=True)):
            end = past + len(tokens)
            own = {"states": known[:, row, max(past - length, end - keep) : end]}
            new.append(own if status is None else own | {"status": status[row, len(tokens) - 1]})
        return [own[: len(row)] for own, row in zip(states.unbind(), rows, strict=True)], new

    def _run_layers(
        self, states: torch.Tensor, memories: torch.Tensor, mask: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The last layer's states, and each layer's detached inputs for the next memory."""
        positions = self.positions(mask.shape[-1])
        inputs = []
        for layer, memory in zip(self.layers, memories, strict=True):
            inputs.append(states.detach())
            states = layer(states, partial(self.attend_with_memory, memory, positions, mask))
        return states, torch.stack(inputs)

    def attend_with_memory(
        self,
        memory: torch.Tensor,
        positions: torch.Tensor,
        mask: torch.Tensor,
        layer: Layer,
        queries: torch.Tensor,
        *own: torch.Tensor,
    ) -> torch.Tensor:
        keys, values = (
            torch.cat(pair, 2) for pair in zip(layer.remembered(memory), own, strict=True)
        )
        codes = layer.by_head(layer.position(positions))
        scores = (queries + self.content_query) * layer.scale @ keys.mT
        scores += by_distance((queries + self.position_query) * layer.scale, codes)
        return layer.dropout(scores.masked_fill_(mask, -torch.inf).softmax(-1)) @ values


def _padded(rows: Sequence[Any], device: torch.device) -> torch.Tensor:
    if isinstance(rows[0], torch.Tensor):
        return nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
    return pad_rows(rows, device)[0]


def _attention_mask(
    memory_lengths: Sequence[int], length: int, reach: int | None, device: torch.device
) -> torch.Tensor:
    """True where a key is later, out of reach or padding: [rows, 1, length, memory + length]."""
    past = max(memory_lengths)
    count = past + length
    places = torch.arange(count, device=device)
    distances = places[past:, None] - places
    unreachable = (distances < 0) | (distances > (count if reach is None else reach))
    padding = places < past - to_tensor(memory_lengths, device)[:, None, None, None]
    return unreachable | padding
