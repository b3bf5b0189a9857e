import random

import pytest
import torch
from transformers.cache_utils import DynamicCache

from fw.models.decoding.growing_cache import GrowingLayer, give_room


@pytest.mark.parametrize("seed", range(8))
@torch.no_grad()
def test_it_holds_what_the_cache_of_transformers_holds(seed):
    chance, rows = random.Random(seed), 3
    torch.manual_seed(seed)
    ours, plain = caches = DynamicCache(), DynamicCache()

    def read(tokens):
        keys, values = torch.randn(rows, 2, tokens, 4), torch.randn(rows, 2, tokens, 3)
        for cache in caches:
            cache.update(keys, values, 0)

    read(5)
    give_room(ours)
    assert type(ours.layers[0]) is GrowingLayer
    for _ in range(150):
        [action] = chance.choices(["read", "reorder", "crop"], [10, 10, 0.3])
        if action == "read":
            with torch.set_grad_enabled(chance.random() < 0.02):
                read(chance.choice([1, 1, 1, 3]))
        elif action == "reorder":
            count = max(1, rows + chance.choice([-1, 0, 0, 0, 0, 1]))
            sources, rows = torch.tensor(chance.choices(range(rows), k=count)), count
            for cache in caches:
                cache.reorder_cache(sources)
        else:
            for cache in caches:
                cache.crop(-1)
        assert torch.equal(ours.layers[0].keys, plain.layers[0].keys)
        assert torch.equal(ours.layers[0].values, plain.layers[0].values)
