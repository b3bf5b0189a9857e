"""A plugin of toy components, written against fw's public names alone."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path

import torch

import fw
from fw.config import DataKey
from fw.models import CausalLM


@fw.register("algorithm", "toy_adversarial")
class ToyAdversarial:
    """Likelihood, then a critic's update, then a second update of the same model weights."""

    def __init__(
        self,
        training: fw.Training,
        critic: fw.UpdateRule,
        generator: fw.UpdateRule,
        real: DataKey = DataKey("val"),
        critic_every_n: int = 2,
    ):
        self.training, self.every = training, critic_every_n
        self.size = len(training.model.text.tokenizer)
        self.critic = training.keep("critic", torch.nn.Linear(self.size, 1))
        self.critic_updater = training.add_updater("critic", self.critic.named_parameters(), critic)
        self.second = training.add_updater(
            "generator", training.model.named_parameters(), generator
        )
        training.add_data("real", real, batch_size=3)
        self.running_score = 0.0

    def step(self, step, data):
        training, batches = self.training, next(data["train"])
        for batch in batches:
            loss = training.objective(training.model, batch)["loss"]
            training.updater.backward(loss * batch.share)
        training.updater.step()

        def fake_score():
            soft = torch.nn.functional.gumbel_softmax(training.model(batches[0]))
            return self.critic(soft).mean()

        if step % self.every == 0:
            real = torch.nn.functional.one_hot(next(data["real"])[0].targets, self.size).float()
            self.critic_updater.backward(fake_score() - self.critic(real).mean())
            self.critic_updater.step()
        score = fake_score()
        self.second.backward(-score * (1 + self.running_score))
        self.second.step()
        self.running_score = 0.9 * self.running_score + 0.1 * score.item()
        return {"loss": loss, "score": score}

    def state_dict(self):
        return {"running_score": self.running_score}

    def load_state_dict(self, state):
        self.running_score = state["running_score"]


@fw.register("model", "toy_growing")
class Growing(fw.Model):
    """A language model with a list of layers over its logits."""

    def __init__(self, base: fw.Model):
        super().__init__()
        assert isinstance(base, CausalLM)
        self.base, self.text = base, base.text
        self.layers = torch.nn.ModuleList()

    def grow(self):
        size = len(self.text.tokenizer)
        self.layers.append(torch.nn.Linear(size, size))

    def forward(self, batch):
        logits = self.base(batch)
        for layer in self.layers:
            logits = logits + layer(logits)
        return logits

    def shape(self):
        return {"layers": len(self.layers)}

    def reshape(self, shape):
        for _ in range(shape["layers"]):
            self.grow()


@fw.register("stage", "toy_grow")
class Grow(fw.Stage):
    def run(self, context):
        context.model.grow()
        return {"layers": len(context.model.layers)}

    def dry_run(self, context):
        self.run(context)
        return True


@fw.register("stage", "toy_idle")
class Idle(fw.Stage):
    def run(self, context):
        return {}


class Crash(Exception):
    pass


@fw.register("logger", "toy_signal")
class SignalAt:
    """Signals its own process once, at a chosen record."""

    def __init__(self, run, step: int, stage: str = "train", signal_name: str = "SIGTERM"):
        self.moment, self.name = (stage, step), signal_name

    def log(self, record):
        if (record["stage"], record["step"]) == self.moment:
            if self.name == "crash":  # as abrupt as a kill, without needing a second process
                raise KeyboardInterrupt
            os.kill(os.getpid(), getattr(signal, self.name))

    def close(self, status):
        pass


@fw.register("evaluator", "toy_scripted")
class Scripted:
    """Reports given values, by step. Draws random numbers, and fails while a file says so."""

    scores = ("toy/score",)

    def __init__(self, values: list[float]):
        self.values = values

    def __call__(self, context):
        torch.rand(5)
        if Path(f"fail-at-{context.step}").exists():
            raise Crash
        return {"toy/score": self.values[context.step % len(self.values)]}


@fw.register("algorithm", "toy_by_hand")
class ByHand:
    """Supervised training with its own backward passes, and a fault if one is asked for."""

    def __init__(self, training: fw.Training, fault: str = "", at: Sequence[int] = ()):
        self.training, self.fault, self.at = training, fault, at
        self.steps_seen = 0

    def step(self, step, data):
        training, total = self.training, 0
        self.steps_seen += 1
        batches = next(data["train"])
        for batch in batches:
            with training.runtime.autocast():
                loss = training.objective(training.model, batch)["loss"]
            loss = self.spoil(
                step, loss * (1 / len(batches) if self.fault == "share" else batch.share)
            )
            training.updater.backward(loss)
            total += loss.detach()
        if self.fault == "bypass":
            for parameter in training.updater.parameters:
                parameter.data -= 0.1 * parameter.grad
        training.updater.step()
        return {"loss": total}

    def spoil(self, step, loss):
        ranks = self.training.runtime.ranks
        now = step in self.at and ranks.rank == ranks.size - 1
        if self.fault == "raise" and now:
            raise Crash("the real cause")
        if self.fault == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        if self.fault == "device":
            return loss * torch.ones(1).sum()
        if self.fault == "state":
            return loss / self.steps_seen
        return loss * torch.nan if self.fault == "nan" and now else loss


@fw.register("model", "toy_forgetful")
class Forgetful(Growing):
    """Keeps a count outside its state_dict: of its training passes, or of its evaluations."""

    def __init__(self, base: fw.Model, counts_training: bool):
        super().__init__(base)
        self.counts_training = counts_training
        self.count = 0
        self.register_buffer("saved_count", torch.zeros(()))

    def forward(self, batch):
        if self.training and self.counts_training:
            self.count += 1
        if not self.training and not self.counts_training:
            self.saved_count += 1
        return self.base(batch) * (1 + 0.1 * (self.count + float(self.saved_count)))
