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
