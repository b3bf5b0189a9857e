from pathlib import Path

import numpy as np

from fw.data import cached_arrays


def test_work_is_done_once_for_the_same_inputs_and_again_after_damage():
    calls, columns = [], np.arange(6).reshape(2, 3).T

    def get(inputs):
        return cached_arrays("test", inputs, lambda: calls.append(inputs) or {"a": columns})["a"]

    assert [get(1).tolist() for _ in range(2)] == [[[0, 3], [1, 4], [2, 5]]] * 2
    get(2)
    for file in Path(".cache/test").glob("*.safetensors"):
        file.write_bytes(b"damaged")
    assert get(1).tolist() == columns.tolist() and calls == [1, 2, 1]
