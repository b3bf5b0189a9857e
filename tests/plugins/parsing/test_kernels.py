import math
from collections import Counter
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fw
from fw.data import Feed
from fw.data.schedulers.kernels import subsequences
from fw_parsing.tree_kernel import TreeFeatures
from fw_parsing.trees import Tree, from_brackets, from_cogs

LABELS = st.sampled_from("ab")
TREES = st.recursive(
    st.builds(Tree, LABELS, st.just(())),
    lambda below: st.builds(Tree, LABELS, st.lists(below, min_size=1, max_size=3).map(tuple)),
    max_leaves=5,
)


def dot(first, second):
    return sum(weight * second.get(key, 0) for key, weight in first.items())


def test_the_known_values():
    for kernel, same, other in (("pt", 6, 3), ("sst", 6, 1), ("st", 3, 1)):
        first, second = (TreeFeatures(kernel)(from_brackets(t)) for t in ("a(b,c)", "a(b,d)"))
        assert (dot(first, first), dot(first, second)) == (same, other)
    first, second = (subsequences(text.split(), 4, 1) for text in ("a b c", "a b d"))
    assert (dot(first, second), dot(first, first)) == (3, 7)
    assert dot(subsequences("axb", 4, 0.5), subsequences("ab", 4, 0.5)) == 2 * 0.5**2 + 0.5**5


def nodes_of(tree):
    return [tree, *(node for child in tree.children for node in nodes_of(child))]


def delta(kernel, p, q, decay, mu):
    if kernel == "st":
        return decay ** len(nodes_of(p)) if p == q else 0
    if p.label != q.label:
        return 0
    if kernel == "sst":
        if [c.label for c in p.children] != [c.label for c in q.children]:
            return 0
        pairs = zip(p.children, q.children, strict=True)
        return decay * math.prod(1 + delta(kernel, *pair, decay, mu) for pair in pairs)
    total = decay**2
    for size in range(1, len(p.children) + 1):
        for i, j in product(*(combinations(range(len(t.children)), size) for t in (p, q))):
            skipped = i[-1] - i[0] + j[-1] - j[0] + 2 - 2 * size
            pairs = zip(i, j, strict=True)
            total += decay**skipped * math.prod(
                delta(kernel, p.children[a], q.children[b], decay, mu) for a, b in pairs
            )
    return mu * total


@given(st.sampled_from(["st", "sst", "pt"]), TREES, TREES)
def test_the_fragments_give_the_recursive_definition(kernel, first, second):
    features = TreeFeatures(kernel, 0.7, 0.4)
    for other in (first, second):
        expected = sum(
            delta(kernel, p, q, 0.7, 0.4) for p in nodes_of(first) for q in nodes_of(other)
        )
        assert dot(features([first]), features([other])) == pytest.approx(expected)


def test_cogs_forms_become_dependency_trees(real_data):
    lines = (real_data / "cogs/train.tsv").read_text("utf-8").splitlines()
    trees = {
        sentence: from_cogs(sentence, form)
        for sentence, form, _ in (line.split("\t") for line in lines)
    }
    assert all(len(forest) == 1 for forest in trees.values())
    for sentence, tree in {
        "The sailor dusted a boy .": "dust(*sailor,boy)",
        "The girl needed to cook .": "need(cook(*girl))",
        "Emma ate the ring beside a bed .": "eat(emma,ring(bed))",
        "girl": "girl",
    }.items():
        assert trees[sentence] == from_brackets(tree)


def scheduler(config, texts):
    examples = [
        fw.Example([n], [0], text, text, extra={"tree": text}) for n, text in enumerate(texts)
    ]
    return fw.build("data_scheduler", config, Feed(examples=examples, batch_size=len(texts)))


@pytest.mark.parametrize(
    ("config", "texts", "similarities"),
    [
        (
            {"name": "string_kernel", "temperature": 0.2},
            ["a b c .", "a b d.", "c x y", "z"],
            [3 / 7, 1 / 7],
        ),
        (
            {"name": "tree_kernel", "kernel": "pt", "column": "tree", "temperature": 2},
            ["a(b,c)", "a(b,d)", "c", "z"],
            [3, 1],
        ),
    ],
)
def test_neighbours_are_drawn_by_the_softmax_of_the_kernel_and_cached(
    config, texts, similarities, messages
):
    episodes, counts = scheduler(config | {"top_k": 2}, texts), Counter()
    for number in range(1500):
        inner, outer = episodes.rows(number)
        counts[outer[inner.index(0)]] += 1
    weights = np.exp(np.array(similarities) / config["temperature"])
    assert counts.keys() == {1, 2}
    assert counts[1] / 1500 == pytest.approx(weights[0] / weights.sum(), abs=0.04)
    assert scheduler(config | {"top_k": 2}, texts).rows(7) == episodes.rows(7)
    assert messages.text.count("Finding the 2 nearest") == 1
    scheduler(config | {"top_k": 2, "decay": 0.5}, texts)
    assert messages.text.count("Finding the 2 nearest") == 2


@pytest.mark.parametrize(
    ("config", "text", "message"),
    [
        ("tree_kernel", "no form at all", "is no part of a COGS form"),
        ({"name": "tree_kernel", "column": "tree"}, "a(b", "a bracket is not closed"),
        ({"name": "tree_kernel", "column": "tree"}, f"a({'b ' * 20})", "Use the kernel 'st'"),
        ("string_kernel", "word " * 200, "Lower max_words"),
    ],
)
def test_what_a_kernel_cannot_take_is_refused(config, text, message):
    with pytest.raises(fw.UserError, match=message):
        scheduler(config, [text, text])
