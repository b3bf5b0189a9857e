"""Objectives and an algorithm such as users write."""

import attrs
import torch

import fw
from fw.core import Decoder


@fw.register("objective", "test_probe")
class Probe(torch.nn.Module):
    """Regresses each target's length on the mean state."""

    def setup(self, training):
        self.head = torch.nn.Linear(training.model.network.config.hidden_size, 1)

    def weight(self, example):
        return 1

    def __call__(self, model, batch):
        lengths = batch.tensor([len(each.target) for each in batch.examples], torch.float32)
        errors = self.head(batch.per_example(model.states(batch)))[:, 0] / lengths - lengths
        return {"loss": errors.square().mean(), "distance": errors.abs().mean()}


@fw.register("objective", "test_scaled")
class Scaled:
    """No module, but it has a parameter, and counts its calls."""

    def __init__(self, needs: str | None = None):
        self.log_scale, self.calls, self.needs = torch.nn.Parameter(torch.zeros(())), [], needs

    def weight(self, example):
        return len(example.target)

    def __call__(self, model, batch):
        if self.needs:
            batch.column(self.needs)
        self.calls.append(1)
        loss = batch.token_losses(model(batch)).mean() * (-self.log_scale).exp() + self.log_scale
        return {"loss": loss, "scale": self.log_scale.exp(), "calls": batch.tensor(len(self.calls))}


@fw.register("objective", "test_taught")
class Taught(torch.nn.Module):
    def __init__(self, teacher: fw.Model | None = None):
        super().__init__()
        self.teacher = teacher

    def setup(self, training):
        self.teacher = training.frozen(self.teacher)

    def weight(self, example):
        return len(example.target)

    def __call__(self, model, batch):
        logits = model(batch)
        distance = (logits - self.teacher(batch)).square().mean()
        return {"loss": batch.token_losses(logits).mean() + distance, "distance": distance}


@fw.register("algorithm", "test_self_training")
class SelfTraining:
    uses_engine = True

    def __init__(self, training, decoder: Decoder):
        self.training, self.decoder = training, decoder

    def step(self, step, data):
        made = []
        for batch in next(data["train"]):
            samples = self.training.sample(self.decoder, batch)
            pairs = zip(batch.examples, samples, strict=True) if batch.share else ()
            made += [attrs.evolve(example, target=ids) for example, own in pairs for ids in own]
        values = self.training.accumulate(self.training.split(made))
        self.training.updater.step()
        return values


@fw.register("algorithm", "test_takes_over")
class TakesOver:
    """As an objective's parameter had to be trained in the first release."""

    def __init__(self, training):
        self.training = training
        training.updater.add_group("own", [training.objective.log_scale])

    def step(self, step, data):
        values = self.training.accumulate(next(data["train"]))
        self.training.updater.step()
        return values


@fw.register("objective", "test_contrastive")
class Contrastive:
    """The other rows of a batch are each row's negatives."""

    def __init__(self, noise: float = 0.0):
        self.noise = noise

    def weight(self, example):
        return 1

    def __call__(self, model, batch):
        vectors = torch.nn.functional.normalize(batch.per_example(model.states(batch)), dim=-1)
        scores = vectors @ (vectors + self.noise * torch.randn_like(vectors)).T
        return {"loss": torch.nn.functional.cross_entropy(scores, batch.tensor(range(len(batch))))}
