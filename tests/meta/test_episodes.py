import math
import os
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import fw
from fw.data import Feed
from fw.data.schedulers import neighbours
from tests.meta.learners import save_tiny_bert


def examples_of(sizes):
    names = [name for name, size in sizes.items() for _ in range(size)]
    return [fw.Example([n], [0] * (1 + n % 7), domain=name) for n, name in enumerate(names)]


def scheduler(config, examples, batch_size=2, **more):
    feed = Feed(examples=examples, batch_size=batch_size, **more)
    return fw.Lazy("data_scheduler", config).build(feed)


def sentences(*texts):
    return [fw.Example([number], [0], text) for number, text in enumerate(texts)]


ROOMS = examples_of({"hall": 3, "loft": 40, "shed": 5, "yard": 8})


@pytest.mark.parametrize("name", ["random", "length", "domain", "edit_distance"])
def test_episodes_depend_on_the_seed_and_the_position_alone(name):
    def drawn(each, count):
        episodes = [episode for _ in range(count) for episode in next(each)]
        return [[e.prompt for b in (x.inner, *x.outer) for e in b.examples] for x in episodes]

    first, resumed = (scheduler(name, ROOMS, episodes_per_step=2) for _ in range(2))
    start = drawn(first, 20)
    resumed.load_state_dict(first.state_dict())
    assert drawn(resumed, 20) == drawn(first, 20)
    assert drawn(scheduler(name, ROOMS), 40) == start
    assert drawn(scheduler(name, ROOMS, seed=1), 40) != start


def test_random_episodes_use_each_example_once_an_epoch():
    episodes = scheduler({"name": "random", "outer_batches": 3}, ROOMS)
    assert episodes.steps_per_epoch == 7
    used = [row for number in range(7) for rows in episodes.rows(number) for row in rows]
    assert sorted(used) == list(range(56))


def test_length_episodes_adapt_to_the_shortest():
    episodes = scheduler({"name": "length", "outer_batches": 2}, ROOMS, batch_size=5)
    for _ in range(10):
        (episode,) = next(episodes)
        lengths = [[len(e.target) for e in b.examples] for b in (episode.inner, *episode.outer)]
        assert list(map(len, lengths)) == [5, 5, 5]
        assert max(lengths[0]) <= min(lengths[1] + lengths[2])


def test_domain_batches_are_pure_distinct_and_blind_to_size():
    episodes = scheduler({"name": "domain", "outer_batches": 2}, ROOMS)
    inner, loft = Counter(), []
    for number in range(1000):
        batches = episodes.rows(number)
        domains = [{ROOMS[row].domain for row in rows} for rows in batches]
        assert list(map(len, domains)) == [1, 1, 1] and len(set.union(*domains)) == 3
        inner.update(domains[0])
        loft += [row for rows in batches for row in rows if ROOMS[row].domain == "loft"]
    assert all(200 < count < 300 for count in inner.values())
    assert len(set(loft[:40])) == len(set(loft[40:80])) == 40


def test_same_domain_keeps_an_episode_in_one():
    episodes = scheduler({"name": "domain", "same_domain": True}, ROOMS)
    for inner, outer in map(episodes.rows, range(20)):
        assert len({ROOMS[row].domain for row in inner + outer}) == 1


def test_similar_domains_are_drawn_by_the_softmax_of_their_cosines():
    folder, names = save_tiny_bert("./bert"), ["stop", "stop_the", "start", "x"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    bert = transformers.AutoModel.from_pretrained(folder)
    states = [bert(**tokenizer(n.replace("_", " "), return_tensors="pt"))[0] for n in names]
    vectors = torch.stack([each[0, 1:-1].mean(0) for each in states]).detach()
    expected = (torch.cosine_similarity(vectors[:1], vectors[1:]) / 0.2).softmax(0).tolist()
    assert max(expected) > 0.45

    config = {"name": "domain", "similarity": {"pretrained": folder, "temperature": 0.2}}
    episodes = scheduler(config, examples_of(dict.fromkeys(names, 1)))
    drawn = Counter(outer for (inner,), (outer,) in map(episodes.rows, range(6000)) if inner == 0)
    assert [drawn[n] / drawn.total() for n in (1, 2, 3)] == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("uniform", [0, 0.5])
def test_neighbours_are_drawn_by_the_softmax_of_their_distances(uniform):
    examples = sentences("a b c d", "a b c d", "a b c x", "a y c x", "a", "p q r s t")
    config = {"name": "edit_distance", "top_k": 3, "temperature": 2, "uniform": uniform}
    episodes = scheduler(config, examples, batch_size=6)
    drawn = Counter(outer[inner.index(0)] for inner, outer in map(episodes.rows, range(3000)))
    weights = np.array([0, 0, math.exp(-1 / 2), math.exp(-2 / 2), math.exp(-3 / 2), 0])
    expected = (1 - uniform) * weights / weights.sum() + uniform / 6
    assert [drawn[row] / 3000 for row in range(6)] == pytest.approx(expected, abs=0.03)
    assert uniform or set(drawn) == {2, 3, 4}


def levenshtein(first, second):
    row = range(len(second) + 1)
    for i, x in enumerate(first, 1):
        above, row = row, [i]
        for j, y in enumerate(second, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (x != y)))
    return row[-1]


@given(st.lists(st.lists(st.integers(0, 3), max_size=5).map(tuple), min_size=4, max_size=12))
def test_the_nearest_are_those_of_a_plain_search(prompts):
    rows, distances = neighbours.nearest(prompts, 3)
    for prompt, found, claimed in zip(prompts, rows, distances.tolist(), strict=True):
        every = [levenshtein(prompt, other) for other in prompts]
        assert [every[row] for row in found] == claimed
        assert claimed == sorted(every, key=lambda distance: distance or math.inf)[:3]


def test_the_search_never_holds_all_pairs(monkeypatch):
    monkeypatch.setattr(neighbours, "_CELLS_AT_ONCE", 2**14)
    prompts = [tuple(row) for row in np.random.default_rng(0).integers(9, size=(3000, 5)).tolist()]
    neighbours.nearest(prompts[:9], 2)  # imports
    tracemalloc.start()
    neighbours.nearest(prompts, 5)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3000**2 / 5


def test_neighbours_are_cached_by_content(messages):
    def searches(*texts):
        messages.clear()
        scheduler("edit_distance", sentences(*texts))
        return "Finding the 2 nearest" in messages.text

    assert searches("a b", "a c", "d") and not searches("a b", "a c", "d")
    (file,) = Path(os.environ["FW_CACHE"], "neighbours").iterdir()
    assert searches("a b", "a c", "a")
    file.write_bytes(b"damaged")
    assert searches("a b", "a c", "d") and "made again" in messages.text


@pytest.mark.parametrize(
    ("config", "examples", "message"),
    [
        ({"name": "domain", "outer_batches": 4}, ROOMS, "needs 5 different domains.*4: hall, loft"),
        ("domain", sentences("a", "b"), "example 1 has no domain"),
        ("length", sentences("a", "b", "c"), "takes 4 examples, and there are only 3"),
        ("edit_distance", sentences("a", "a"), "differs from only 0 others"),
    ],
)
def test_data_that_cannot_make_an_episode(config, examples, message):
    with pytest.raises(fw.UserError, match=message):
        scheduler(config, examples)
