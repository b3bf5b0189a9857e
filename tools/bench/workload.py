"""The work that every contender does."""

import random
import resource
import sys
from pathlib import Path

import attrs

from fw.base.downloads import PublicFile
from fw.config.jsonnet import evaluate_file
from fw.data.readers.formats import read_rows
from tools import make_starter_data

LIBRARIES = Path(__file__).parents[2] / "experiments" / "lib"


def public_file(library: str, key: str) -> Path:
    return PublicFile(**evaluate_file(LIBRARIES / f"{library}.libsonnet")[key]).fetch()


@attrs.frozen
class Workload:
    model: str = "distilbert/distilgpt2"
    device: str = "cpu"
    batch_size: int = 16
    untimed_steps: int = 1
    timed_steps: int = 4
    sequences: int = 64
    """Decoded at once. Each beam counts as one."""
    new_tokens: int = 32
    real_data: bool = True
    long_rows: bool = False
    """Rows are joined into examples of 32 to 512 tokens."""

    @classmethod
    def generated(cls, folder: Path, device: str) -> "Workload":
        """Needs no download: a random model of distilgpt2's shape, and the starter's sentences."""
        import fw

        shape = {"model_type": "gpt2", "n_layer": 6, "vocab_size": 50257}
        fw.build("model", {"name": "causal_lm", "config": shape}).export(folder)
        if device == "cuda":
            return cls(str(folder), device, 16, untimed_steps=5, timed_steps=50, real_data=False)
        # On a CPU it only shows that the check works.
        return cls(str(folder), device, 4, untimed_steps=1, timed_steps=1, real_data=False)

    @property
    def steps(self) -> int:
        return self.untimed_steps + self.timed_steps

    def rows(self) -> list[dict[str, str]]:
        """A fixed random sample of E2E's training rows, in the order in which they are used."""
        if not self.real_data:
            sentences = make_starter_data.rows()["train.csv"]
            chosen = random.Random(0).choices(sentences, k=max(self.steps * self.batch_size, 128))
            return [{"prompt": f"{record} =", "target": f" {text}"} for record, text in chosen]
        rows = read_rows(public_file("e2e", "train"))
        pairs = [{"prompt": f"{r.cells['mr']} =", "target": f" {r.cells['ref']}"} for r in rows]
        count = self.steps * self.batch_size
        if self.long_rows:
            return self._joined(pairs, count)
        return random.Random(0).sample(pairs, max(count, 2 * self.sequences))

    def _joined(self, pairs: list[dict[str, str]], count: int) -> list[dict[str, str]]:
        import transformers

        tokenizer, generator = (
            transformers.AutoTokenizer.from_pretrained(self.model),
            random.Random(0),
        )
        lengths = [round(32 + 480 * number / (count - 1)) for number in range(count)]
        rows = []
        for length in generator.sample(lengths, count):
            chosen = generator.sample(pairs, 60)
            texts = [chosen[0]["prompt"], "".join(each["target"] for each in chosen)]
            prompt, target = tokenizer(texts)["input_ids"]
            prompt = prompt[-(length // 2) :]
            decoded = map(tokenizer.decode, (prompt, target[: length - len(prompt) - 1]))
            rows.append(dict(zip(("prompt", "target"), decoded, strict=True)))
        return rows

    def seconds_a_step(self, step_ends: list[float]) -> float:
        assert len(step_ends) == self.steps
        return (step_ends[-1] - step_ends[self.untimed_steps - 1]) / self.timed_steps


def peak_gib(device: str) -> float:
    """This process's highest use so far: resident memory, or on a GPU the tensors there."""
    if device == "cuda":
        import torch

        return torch.cuda.max_memory_allocated() / 2**30
    if sys.platform == "linux":  # where getrusage also counts what the parent process held
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30
