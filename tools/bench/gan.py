"""Transformer-XL at the published size, with cached keys and values or projecting them anew."""

import random
import time
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import torch

import fw
from fw.core import Runtime
from fw_gan.sampling import Sampling
from fw_music.transformer_xl import TransformerXL
from tools.bench import loops
from tools.bench.workload import Workload

SAMPLING = {"length": 128, "spans": 2, "memory": 128}
SAMPLED_ROWS, TRAINED_ROWS = 32, 8
"""The first is a published chunk. With gradients, the peer cannot hold that many."""


class _RecomputingSteps:
    vocabulary = 310

    def __init__(self, model: TransformerXL, prefix: torch.Tensor, keep: int) -> None:
        self.model, self.keep = model, keep
        empty = model.head.bias.new_zeros(len(prefix), 0, model.width)
        self.memories = [empty for _ in model.layers]
        with torch.no_grad():
            for ids in prefix.unbind(1):
                self(torch.nn.functional.one_hot(ids, self.vocabulary).to(empty.dtype))

    def __call__(self, one_hots: torch.Tensor) -> torch.Tensor:
        model = self.model
        states = model.embed(one_hots @ model.embedding.weight, None)[:, None]
        positions = model.positions(self.memories[0].shape[1] + 1)
        unhidden = states.new_zeros((), dtype=torch.bool)
        for number, (layer, memory) in enumerate(zip(model.layers, self.memories, strict=True)):
            self.memories[number] = torch.cat([memory, states.detach()], 1)[:, -self.keep :]
            states = layer(states, partial(model.attend_with_memory, memory, positions, unhidden))
        return model.predict(states[:, 0])

    def detach(self) -> None: ...


class _Recomputing(TransformerXL):
    def begin_soft(self, prefix: torch.Tensor, memory: int | None = None) -> _RecomputingSteps:
        return _RecomputingSteps(self, prefix, memory or self.window)


def _pieces(count: int, length: int) -> list[list[int]]:
    """The cost does not depend on the tokens."""
    generator = random.Random(0)
    return [generator.choices(range(2, 310), k=length) for _ in range(count)]


def _shortened(work: Workload) -> tuple[Workload, dict[str, Any]]:
    """A step is long. The GPU check of itself, on a CPU, takes far shorter samples too."""
    short = work.device == "cpu" and not work.real_data
    steps = attrs.evolve(work, untimed_steps=1, timed_steps=max(1, work.timed_steps // 6))
    return steps, SAMPLING | ({"length": 16} if short else {})


def sample(work: Workload, folder: Path, cached: bool) -> dict[str, float]:
    """As for the discriminator's update: in training mode, without gradients."""
    work, options = _shortened(work)
    runtime, seeds = Runtime.start(work.device, "fp32"), range(SAMPLED_ROWS)
    torch.manual_seed(0)
    model = (TransformerXL if cached else _Recomputing)().to(runtime.device)

    def mean_token(length: int) -> float:
        sampling, crops = (
            attrs.evolve(Sampling(**options), length=length),
            _pieces(len(seeds), length),
        )
        spans = sampling(model, crops, seeds, 1.0, runtime, differentiable=False)
        return torch.cat([span.fake for span in spans], 1).argmax(-1).float().mean().item()

    mean_token(12)
    began = time.perf_counter()
    results = [mean_token(options["length"]) for _ in range(work.timed_steps)]
    return {"seconds": (time.perf_counter() - began) / work.timed_steps, "result": results[0]}


def step(work: Workload, folder: Path, cached: bool) -> dict[str, float]:
    """The published networks and sampling, in a step with all three updates."""
    work, options = _shortened(work)
    fw.register("model", "recomputing_xl")(_Recomputing)

    @fw.register("dataset", "random_pieces")
    class RandomPieces:
        def examples(self, model: fw.Model) -> list[fw.Example]:
            return [fw.Example([0], each) for each in _pieces(TRAINED_ROWS, 2048)]

    bert: dict[str, Any] = {"name": "bert", "model": {"name": "masked_lm", "vocabulary": 310}}
    bert |= {"frozen_layers": list(range(5)), "freeze_embeddings": True}
    algorithm = {"name": "adversarial", "discriminator": bert, "loss": "wgan-gp"}
    trainer = loops.trainer(
        work,
        batch_size=TRAINED_ROWS,
        data_scheduler={"name": "streams", "length": options["length"], "memory": 128},
        algorithm=algorithm | {"sampling": options},
    )
    config = {
        "device": work.device,
        "precision": "fp32",
        "model": "transformer_xl" if cached else "recomputing_xl",
        "data": {"train": "random_pieces"},
        "train": trainer,
    }
    return loops.figures(work, fw.Experiment(config).train(folder))
