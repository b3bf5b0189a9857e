"""Labelled trees: from brackets, and from COGS's logical forms."""

import re
from collections import defaultdict
from typing import NamedTuple


class Tree(NamedTuple):
    label: str
    children: "tuple[Tree, ...]" = ()


_ATOM = re.compile(r"(\* )?(\w+)((?: \. \w+)*) \( ((?:x _ )?\w+)(?: , ((?:x _ )?\w+))? \)")


def from_brackets(text: str) -> list[Tree]:
    """As in `eat(emma, ring(bed))`. Commas are optional, and there may be several roots."""
    levels: list[list[Tree]] = [[]]
    for token in re.findall(r"[()]|[^\s(),]+", text):
        if token == "(" and levels[-1] and not levels[-1][-1].children:
            levels.append([])
        elif token == ")" and len(levels) > 1:
            children = tuple(levels.pop())
            levels[-1][-1] = levels[-1][-1]._replace(children=children)
        elif token in "()":
            raise ValueError(f'it has a "{token}" out of place')
        else:
            levels[-1].append(Tree(token))
    if len(levels) > 1 or not levels[0]:
        raise ValueError("it is empty, or a bracket is not closed")
    return levels[0]


def from_cogs(sentence: str, form: str) -> list[Tree]:
    """Each relation makes its second argument a child of its first. The last head holds."""
    words = sentence.removesuffix(" =>").split()
    if len(words) == 1 and (form.split() == words or form.strip().startswith("LAMBDA ")):
        return [Tree(words[0].lower())]
    labels: dict[str, str] = {}
    heads: dict[str, str] = {}
    for atom in re.split(" ; | AND ", " ".join(form.split())):
        if not (match := _ATOM.fullmatch(atom)):
            raise ValueError(f"{atom!r} is no part of a COGS form")
        definite, lemma, _, first, second = match.groups()
        if second:
            labels[first], heads[second] = lemma, first
            labels.setdefault(second, second.lower())
        elif first not in heads.values():
            labels[first] = f"*{lemma}" if definite else lemma

    def place(node: str) -> int:
        return int(node.removeprefix("x _ ")) if node.startswith("x _ ") else words.index(node)

    children = defaultdict(list)
    for node in sorted(labels, key=place):
        children[heads.get(node)].append(node)

    def tree(node: str) -> Tree:
        return Tree(labels[node], tuple(map(tree, children[node])))

    return list(map(tree, children[None]))
