from itertools import chain

from hypothesis import given
from hypothesis import strategies as st

import fw
from fw.core import Runtime
from fw.core.runtime.ranks import Ranks
from fw.core.text.prefixes import PrefixTree, keep_together
from fw.data import Feed, micro_batches
from tests.support.helpers import tiny_model

ROWS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=9)


def prefixes(rows):
    return {tuple(row[: end + 1]) for row in rows for end in range(len(row))}


@given(ROWS)
def test_a_node_is_one_distinct_prefix(rows):
    tree = PrefixTree.of(rows)
    tokens, meanings = tree.tokens(), {}
    for row, path in zip(rows, tree.paths, strict=True):
        assert [tokens[node] for node in path] == row
        for end, node in enumerate(path):
            assert meanings.setdefault(node, row[: end + 1]) == row[: end + 1]
    assert len(meanings) == len(tokens)
    assert not tree.is_shared or len(tokens) == len(prefixes(rows))


def test_a_start_token_alone_is_not_worth_sharing():
    assert not PrefixTree.of([[0, *[n] * 30] for n in range(1, 5)]).is_shared


@given(ROWS, st.integers(1, 4))
def test_regrouping_keeps_every_row_and_never_costs_more(rows, size):
    parts = list(map(list, micro_batches(range(len(rows)), size)))
    regrouped = keep_together(rows, parts, size)
    assert sorted(chain(*regrouped)) == list(range(len(rows)))
    assert len(regrouped) == len(parts) and all(0 < len(part) <= size for part in regrouped)
    before, after = (
        sum(len(prefixes([rows[n] for n in part])) for part in split)
        for split in (parts, regrouped)
    )
    assert after <= before


def test_answers_to_one_prompt_stay_in_one_micro_batch_and_on_one_rank():
    examples = [fw.Example([prompt] * 20, [n]) for n, prompt in enumerate([1, 2, 3, 2, 1, 3])]

    def prompts(model, **settings):
        batches = Feed(examples=(), batch_size=6, model=model, **settings).split(examples)
        return [[each.prompt[0] for each in batch.examples] for batch in batches]

    model = tiny_model()
    assert sorted(prompts(model, micro_batch_size=2)) == [[1, 1], [2, 2], [3, 3]]
    by_rank = [prompts(model, runtime=Runtime(ranks=Ranks(rank, 3))) for rank in range(3)]
    assert sorted(by_rank) == [[[1, 1]], [[2, 2]], [[3, 3]]]
    assert prompts(tiny_model("t5"), micro_batch_size=2) == [[1, 2], [3, 2], [1, 3]]


def test_a_model_that_pads_gets_micro_batches_of_like_length():
    examples = [fw.Example([1], [2] * length) for length in (1, 9, 2, 8, 7)]
    feed = Feed(examples=(), batch_size=5, micro_batch_size=2, model=tiny_model("t5"))
    lengths = [[len(each.target) for each in batch.examples] for batch in feed.split(examples)]
    assert lengths == [[9, 8], [7, 2], [1]]
