"""Episodes by tree kernels (Collins and Duffy, 2001; Moschitti, 2006), through their fragments."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations, product
from typing import Annotated, Literal

import attrs

from fw import Example, UserError, register
from fw.config import Count, Positive, Range
from fw.data import Feed, KernelEpisodes
from fw_parsing.trees import Tree, from_brackets, from_cogs

Kernel = Literal["st", "sst", "pt"]
Decay = Annotated[float, Range(0, 1, open_low=True)]
Fragments = Mapping[Hashable, float]
"""Weights whose products, summed over the fragments of two trees, give the kernel."""

_MOST_FRAGMENTS = 2**16
"""At one node. Their number is exponential in the size of its subtree."""


@register("data_scheduler", "tree_kernel")
class TreeKernelEpisodes(KernelEpisodes):
    """As `edit_distance`, by the complete subtrees (`st`), subset trees (`sst`) or partial trees
    (`pt`) that two examples share. `decay` is the kernels' lambda, and `node_decay` is pt's mu.

    A tree is that of the target, a COGS form, or is a kept `column` such as `a(b, c)`.

    Args:
        kernel: Whether to count shared subset trees (`sst`), complete subtrees (`st`) or partial
            trees (`pt`).
        decay: The kernel's lambda, which makes larger fragments count less.
        node_decay: The mu of the partial-tree kernel, which makes each node count less.
        column: A kept column that holds the trees. By default they are made from COGS targets.
    """

    def __init__(
        self,
        feed: Feed,
        outer_batches: Count = 1,
        top_k: Count = 100,
        temperature: Positive = 1.0,
        uniform: Annotated[float, Range(0, 1)] = 0.0,
        kernel: Kernel = "sst",
        decay: Decay = 1.0,
        node_decay: Decay = 1.0,
        normalize: bool = False,
        column: str | None = None,
    ) -> None:
        super().__init__(feed, outer_batches, temperature, uniform)
        if node_decay != 1 and kernel != "pt":
            raise UserError("only the kernel 'pt' has it. Remove it.", ".node_decay")
        forests = [_trees_of(example, column) for example in feed.examples]
        features = TreeFeatures(kernel, decay, node_decay)
        self.find_neighbours(forests, features, attrs.asdict(features), top_k, normalize)


def _trees_of(example: Example, column: str | None) -> list[Tree]:
    if column and not isinstance(example.extra.get(column), str):
        raise UserError(f"{example.where} has no such text. Give keep: ['{column}'].", ".column")
    text = example.extra[column] if column else example.target_text
    try:
        return from_brackets(text) if column else from_cogs(example.prompt_text, text)
    except ValueError as error:
        raise UserError(
            f"{example.where} has no tree in {text[:60]!r}: {error}. A tree comes from a COGS "
            "form, or from a kept column such as 'a(b, c)'."
        ) from error


@attrs.frozen
class TreeFeatures:
    kernel: Kernel
    decay: float = 1.0
    node_decay: float = 1.0

    def __call__(self, trees: Iterable[Tree]) -> Fragments:
        totals: dict[Hashable, float] = defaultdict(float)
        for tree in trees:
            self._rooted_at(tree, totals)
        return totals

    def _rooted_at(self, tree: Tree, totals: dict[Hashable, float]) -> Fragments:
        """Also adds them to `totals`, with those of every node below."""
        below = [self._rooted_at(child, totals) for child in tree.children]
        if self.kernel != "st" and math.prod(len(each) + 1 for each in below) > _MOST_FRAGMENTS:
            raise UserError(
                f'a tree has over {_MOST_FRAGMENTS:,} fragments at "{tree.label}". Use the kernel '
                "'st', or smaller trees."
            )
        own: dict[Hashable, float] = defaultdict(float)
        for children, weight in self._choices(tree, below):
            own[tree.label, children] += weight
            totals[tree.label, children] += weight
        return own

    def _choices(self, tree: Tree, below: Sequence[Fragments]) -> Iterator[tuple[Hashable, float]]:
        if self.kernel == "st":
            yield from _combined(below, math.sqrt(self.decay))
        elif self.kernel == "sst":  # each child is there, by its label alone or as a fragment
            pairs = zip(tree.children, below, strict=True)
            options = [{child.label: 1.0, **own} for child, own in pairs]
            yield from _combined(options, math.sqrt(self.decay))
        else:
            root = math.sqrt(self.node_decay)
            yield (), root * self.decay
            for count in range(1, len(below) + 1):
                for kept in combinations(range(len(below)), count):
                    skipped = kept[-1] - kept[0] + 1 - count
                    yield from _combined([below[n] for n in kept], root * self.decay**skipped)


def _combined(options: Sequence[Fragments], factor: float) -> Iterator[tuple[Hashable, float]]:
    """Every way to take one fragment of each child."""
    for chosen in product(*(each.items() for each in options)):
        yield tuple(key for key, _ in chosen), factor * math.prod(weight for _, weight in chosen)
