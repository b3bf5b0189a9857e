import pytest
from hypothesis import given
from hypothesis import strategies as st

import fw
from fw.data import Feed


def streams(lengths, rows, **options):
    examples = [
        fw.Example([100 * n], range(100 * n + 1, 100 * n + 1 + size))
        for n, size in enumerate(lengths)
    ]
    feed = Feed(examples=examples, batch_size=rows)
    return fw.build("data_scheduler", {"name": "streams", **options}, feed)


def segments(scheduler, steps):
    return [each for _ in range(steps) for batch in next(scheduler) for each in batch.examples]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(1, 4), st.integers(1, 9))
def test_an_epoch_has_every_target_once_after_the_token_before_it(lengths, rows, length):
    scheduler = streams(lengths, rows, length=length)
    seen = segments(scheduler, scheduler.steps_per_epoch)
    expected = [100 * n + at for n, size in enumerate(lengths) for at in range(1, size + 1)]
    assert sorted(token for each in seen for token in each.target) == expected
    assert all(each.prompt == (each.target[0] - 1,) and len(each) <= length + 1 for each in seen)


def test_a_random_offset_moves_the_segments_between_epochs():
    seen = segments(streams([20], 1, length=5, random_offset=True), 200)
    assert {each.prompt[0] % 5 for each in seen} == set(range(5))


def test_examples_with_a_prompt_are_refused():
    with pytest.raises(fw.UserError, match="no prompts"):
        fw.build(
            "data_scheduler", "streams", Feed(examples=[fw.Example([1, 2], [3])], batch_size=1)
        )
