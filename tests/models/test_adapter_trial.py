import pytest
import torch

import fw
from tests.support.helpers import batch_for, randomize, tiny_model


class Mixing(torch.nn.Module):
    """It starts at zero. If it `looks_back`, it reads the mean of the states so far."""

    def __init__(self, looks_back):
        super().__init__()
        self.looks_back, self.weight = looks_back, torch.nn.Parameter(torch.zeros(32, 32))

    def forward(self, inputs, outputs):
        counts = torch.arange(1, inputs.shape[1] + 1)[:, None]
        return (inputs.cumsum(1) / counts if self.looks_back else inputs) @ self.weight


@fw.register("adapter", "toy_mixing")
class Adapter:
    def __init__(self, looks_back: bool = True):
        self.looks_back = looks_back

    def modules(self, network):
        names = [name for name, _ in network.named_modules() if name.endswith(".mlp")]
        return {name: Mixing(self.looks_back) for name in names}


@pytest.mark.parametrize("fast_path", [True, False])
def test_an_adapter_that_looks_back_sees_its_own_example_in_training_and_decoding(fast_path):
    model = tiny_model("llama", adapter="toy_mixing", fast_path=fast_path)
    assert not any(each.any() for each in model.adapters.parameters())
    batch = batch_for(randomize(model))
    alone = [model(fw.Batch([each])) for each in batch.examples]
    torch.testing.assert_close(model(batch), torch.cat(alone))
    steps = model.begin([each.prompt for each in batch.examples])
    steps.advance(torch.tensor([each.target[0] for each in batch.examples]))
    torch.testing.assert_close(steps.logits, torch.stack([each[1] for each in alone]))


def test_only_such_an_adapter_costs_the_fast_path_even_if_it_comes_later():
    model = tiny_model("llama", adapter={"name": "toy_mixing", "looks_back": False})
    assert model.packed
    model.adapters.add("later", "toy_mixing")
    assert not model.packed
    model.adapters.remove("later")
    assert model.packed
