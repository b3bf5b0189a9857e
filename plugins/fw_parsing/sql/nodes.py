"""The first state of each node: the mean of its pieces, and vectors for what kind of node it is."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import nn

from fw import Batch
from fw.models import PretrainedEncoder
from fw_parsing.spider.schema import COLUMN_TYPES
from fw_parsing.sql.graph import Graph
from fw_parsing.sql.linking import Link

_WORD, _TABLE = len(COLUMN_TYPES), len(COLUMN_TYPES) + 1
_PRIMARY, _FOREIGN = 1, 2
_NO_NODE = -1


class NodeFeatures(nn.Module):
    """Its kind or column type, its strongest link, and whether it is a key."""

    def __init__(self, width: int, with_keys: bool) -> None:
        super().__init__()
        self.with_keys = with_keys
        self.kind, self.link = nn.Embedding(_TABLE + 1, width), nn.Embedding(len(Link), width)
        self.key = nn.Embedding(_PRIMARY + _FOREIGN + 1, width)

    def forward(self, batch: Batch, graphs: Sequence[Graph]) -> torch.Tensor:
        features = [each for graph in graphs for each in self._features(graph)]
        kinds, links, keys = batch.tensor(features).unbind(1)
        return (self.kind(kinds) + self.link(links) + self.key(keys)) / 2

    def _features(self, graph: Graph) -> Iterator[tuple[int, int, int]]:
        words, _, tables = graph.counts
        kinds = [*[_WORD] * words, *graph.column_types, *[_TABLE] * tables]
        links, keys = [0] * len(kinds), [0] * len(kinds)
        for word, name, link in zip(*(graph.links[n::3] for n in range(3)), strict=True):
            links[word], links[name] = max(links[word], link), max(links[name], link)
        if self.with_keys:
            for column in graph.primary_keys:
                keys[words + column] |= _PRIMARY
            for column in graph.foreign_keys[::2]:
                keys[words + column] |= _FOREIGN
        return zip(kinds, links, keys, strict=True)


def hashed_states(embedding: nn.Embedding, batch: Batch, graphs: Sequence[Graph]) -> torch.Tensor:
    counts = [count for graph in graphs for count in graph.piece_counts]
    owners = [node for node, count in enumerate(counts) for _ in range(count)]
    pieces = embedding(batch.tensor([piece for graph in graphs for piece in graph.pieces]))
    return _means(pieces, batch.tensor(owners), len(counts))


def pretrained_states(
    bert: PretrainedEncoder, batch: Batch, graphs: Sequence[Graph]
) -> torch.Tensor:
    """If a schema takes several passes, the question's words get the mean over all of them."""
    *starts, total = accumulate((len(graph.piece_counts) for graph in graphs), initial=0)
    rows, question_lengths, owners = [], [], list[int]()
    for start, graph in zip(starts, graphs, strict=True):
        for pieces, nodes, question_length in encoder_passes(graph, bert):
            rows.append(pieces)
            question_lengths.append(question_length)
            owners += [total if node == _NO_NODE else start + node for node in nodes]
    states = bert(batch, rows, question_lengths)
    return _means(states, batch.tensor(owners), total + 1)[:-1]


def encoder_passes(
    graph: Graph, bert: PretrainedEncoder
) -> Iterator[tuple[list[int], list[int], int]]:
    """The question with as many names as fit: its pieces, their nodes, the question's length."""
    start, separator = bert.tokenizer.cls_token_id, bert.tokenizer.sep_token_id
    by_node, words = graph.pieces_by_node(), graph.nodes.words
    question = [start, *(piece for node in words for piece in by_node[node]), separator]
    owners = [_NO_NODE, *(node for node in words for _ in by_node[node]), _NO_NODE]
    pieces, nodes = list(question), list(owners)
    for node in range(len(words), len(by_node)):
        if len(pieces) + len(by_node[node]) + 1 > bert.max_length:
            yield pieces, nodes, len(question)
            pieces, nodes = list(question), list(owners)
        pieces += [*by_node[node], separator]
        nodes += [*[node] * len(by_node[node]), _NO_NODE]
    yield pieces, nodes, len(question)


def _means(states: torch.Tensor, owners: torch.Tensor, count: int) -> torch.Tensor:
    states = states.to(torch.promote_types(states.dtype, torch.float32))
    sums = states.new_zeros(count, states.shape[1]).index_add(0, owners, states)
    sizes = states.new_zeros(count).index_add(0, owners, states.new_ones(len(owners)))
    return sums / sizes[:, None]
