import pytest
from hypothesis import given
from hypothesis import strategies as st

import fw
from fw.data import Feed


def scheduler(count, **feed):
    examples = [fw.Example([row], [0] * (1 + row % 3)) for row in range(count)]
    return fw.build("data_scheduler", "shuffle", Feed(examples=examples, **feed))


def rows(batches):
    return [example.prompt[0] for batch in batches for example in batch.examples]


@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 9))
def test_an_epoch_has_each_example_once_however_it_is_split(count, size, micro):
    whole = scheduler(count, batch_size=size)
    split = scheduler(count, batch_size=size, micro_batch_size=micro)
    steps = [next(split) for _ in range(split.steps_per_epoch)]
    assert sorted(row for step in steps for row in rows(step)) == list(range(count))
    for step in steps:
        assert rows(step) == rows(next(whole))
        assert max(map(len, step)) <= micro
        assert sum(batch.share for batch in step) == pytest.approx(1)


def test_order_depends_on_seed_and_position_alone():
    unbroken, resumed = scheduler(20, batch_size=6), scheduler(20, batch_size=6)
    steps = [rows(next(unbroken)) for _ in range(10)]
    resumed.load_state_dict({"position": 3})
    assert [rows(next(resumed)) for _ in range(7)] == steps[3:]
    assert steps[0] != steps[4]
    assert steps[0] != rows(next(scheduler(20, batch_size=6, seed=1)))


def mix(**config):
    sets = {
        key: [fw.Example([0], [n], key) for n in range(size)] for key, size in [("a", 9), ("b", 3)]
    }
    feed = Feed(
        examples=sets["a"], key="a", read=sets.__getitem__, batch_size=3, micro_batch_size=2
    )
    return fw.build("data_scheduler", {"name": "mix", **config}, feed)


def test_a_mix_takes_a_batch_of_each_set_at_every_step_however_short_the_set():
    scheduler = mix(others=[{"data": "b", "weight": 0.5, "batch_size": 1}], weight=2)
    steps = [next(scheduler) for _ in range(9)]
    assert scheduler.steps_per_epoch == 3
    for key, weight, size in [("a", 2, 9), ("b", 0.5, 3)]:
        own = [[batch for batch in step if batch.source == (key, weight)] for step in steps]
        assert [sum(b.share for b in step) for step in own] == pytest.approx([weight] * 9)
        seen = [each.target[0] for step in own for batch in step for each in batch.examples]
        epochs = [seen[start : start + size] for start in range(0, 3 * size, size)]
        assert [sorted(epoch) for epoch in epochs] == [list(range(size))] * 3
        assert epochs != [epochs[0]] * 3


@pytest.mark.parametrize(
    ("config", "message"),
    [({"others": [{"data": "a"}]}, "twice"), ({"others": [], "weight": 0}, "every weight is 0")],
)
def test_a_mix_that_makes_no_sense_is_refused(config, message):
    with pytest.raises(fw.UserError, match=message):
        mix(**config)
