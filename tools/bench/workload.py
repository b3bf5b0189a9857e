"""The work that every contender does."""

import random
from pathlib import Path

import attrs

from fw.config.jsonnet import evaluate_file
from fw.config.paths import PublicFile
from fw.data.readers import read_rows

LIBRARY = Path(__file__).parents[2] / "experiments" / "lib" / "e2e.libsonnet"


@attrs.frozen
class Workload:
    model: str = "distilbert/distilgpt2"
    device: str = "cpu"
    batch_size: int = 16
    untimed_steps: int = 2
    timed_steps: int = 6
    sequences: int = 64
    """Decoded at once. Each beam counts as one."""
    new_tokens: int = 32

    @property
    def steps(self) -> int:
        return self.untimed_steps + self.timed_steps

    def rows(self) -> list[dict[str, str]]:
        """A fixed random sample of E2E's training rows, in the order in which they are used."""
        rows = read_rows(PublicFile(**evaluate_file(LIBRARY)["train"]).fetch())
        pairs = [{"prompt": f"{r.cells['mr']} =", "target": f" {r.cells['ref']}"} for r in rows]
        return random.Random(0).sample(pairs, self.steps * self.batch_size)

    def seconds_a_step(self, step_ends: list[float]) -> float:
        assert len(step_ends) == self.steps
        return (step_ends[-1] - step_ends[self.untimed_steps - 1]) / self.timed_steps
