"""A user's objective with a parameter of its own, which the first release left untrained."""

import torch

import fw


@fw.register("objective", "stored_tempered")
class Tempered(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, model: fw.Model, batch: fw.Batch) -> dict[str, torch.Tensor]:
        logits = self.scale * model(batch)
        return {"loss": torch.nn.functional.cross_entropy(logits, batch.targets)}

    def weight(self, example: fw.Example) -> float:
        return len(example.target)
