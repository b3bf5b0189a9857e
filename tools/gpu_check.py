"""Runs every smoke experiment and the benchmarks on a GPU, and prints a table.

    python -m tools.gpu_check

It needs neither wandb nor any download. With `--device cpu` it checks itself.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import fw
from fw.core import Runtime
from fw.models import varlen
from fw.testing.conditions import around, comparable
from fw.train.loop import Loop
from tools.bench.cases import CASES, compare, table
from tools.bench.workload import Workload

SMOKE = sorted((Path(__file__).parents[1] / "experiments").rglob("smoke.jsonnet"))
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "bf16": 5e-2, "fp16": 5e-2}
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}

Check = Callable[[Path], str]


def train(file: Path, folder: Path, name: str, **overrides: Any) -> fw.Run:
    return fw.Experiment.load(file, overrides=overrides, name=name).train(folder)


def first_stage_loss(run: fw.Run) -> float:
    """Later stages may train on samples, which rounding can change."""
    stage = run.metrics[0]["stage"]
    return float(
        [r["train/loss"] for r in run.metrics if r["stage"] == stage and "train/loss" in r][-1]
    )


def agrees_with_cpu(file: Path, device: str, precision: str, folder: Path) -> str:
    with comparable():
        expected = first_stage_loss(train(file, folder, "cpu", device="cpu", precision="fp32"))
        loss = first_stage_loss(train(file, folder, "gpu", device=device, precision=precision))
    assert math.isclose(loss, expected, rel_tol=TOLERANCES[precision]), (loss, expected)
    return f"loss {loss:.5f}; {expected:.5f} on the CPU"


def never_waits(file: Path, device: str, folder: Path) -> str:
    def watched(call: Callable[[], None], *_: Any) -> None:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with around(Loop, "take_step", watched), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(file, folder, "run", device=device)
    places = {
        f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)
    }
    assert not places, f"a step waits for the GPU at {sorted(places)}"
    return "no host synchronisation in any step"


def compiles(file: Path, device: str, folder: Path) -> str:
    stage = train(file, folder, "plain", device=device).metrics[0]["stage"]
    options = {f"stages.{stage}.{key}": True for key in ("compile", "activation_checkpointing")}
    return f"loss {first_stage_loss(train(file, folder, 'compiled', device=device, **options)):.5f}"


def runs_on_two_ranks(file: Path, device: str, parallel: str, folder: Path) -> str:
    words = ["--config", str(file), "--logdir", str(folder), "--device", device, "--nproc", "2"]
    subprocess.run(
        [sys.executable, "-m", "fw", "train", *words, f"--set=parallel={parallel}"], check=True
    )
    return f"loss {first_stage_loss(fw.Run(folder / file.stem)):.5f}"


def variable_length_attention(device: str, _folder: Path) -> str:
    runtime, results = Runtime.start(device, "bf16"), []
    for fast in (True, False):
        torch.manual_seed(0)
        model = fw.build("model", {"name": "causal_lm", "config": LLAMA, "fast_path": fast})
        batch = fw.Batch(model.text.encode(["a", "a longer one"], ["x" * 40, "yz"]), runtime.device)
        with runtime.autocast():
            assert varlen.available(runtime.device), "the kernel is missing, or failed its trial"
            batch.token_losses(model.to(runtime.device)(batch)).mean().backward()
        results.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    error = float((results[0] - results[1]).norm() / results[1].norm())
    assert error < 0.05, error
    return f"gradient within {error:.1e} of padding's"


def checks(device: str) -> Iterator[tuple[str, Check]]:
    for file in SMOKE:
        name = file.parent.name
        for precision in TOLERANCES:
            yield f"{name}, {precision}", partial(agrees_with_cpu, file, device, precision)
        if device == "cpu":
            continue
        yield f"{name}, waiting", partial(never_waits, file, device)
        yield f"{name}, compiled", partial(compiles, file, device)
        for parallel in ("ddp", "fsdp") if torch.cuda.device_count() > 1 else ():
            yield f"{name}, {parallel}", partial(runs_on_two_ranks, file, device, parallel)
    if device != "cpu":
        yield "variable-length attention", partial(variable_length_attention, device)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--cases", nargs="*", choices=list(CASES), help="the benchmarks to run")
    arguments = parser.parse_args()
    device, on_gpu = arguments.device, arguments.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU")

    rows, failed = [], False
    for name, check in checks(device):
        with tempfile.TemporaryDirectory() as folder:
            try:
                rows.append(f"| {name} | passed | {check(Path(folder))} |")
            except Exception as error:
                traceback.print_exc()
                rows.append(f"| {name} | FAILED | {repr(error)[:150]} |")
                failed = True
    with tempfile.TemporaryDirectory() as folder:
        work = Workload.generated(Path(folder), device)
        names = list(CASES) if arguments.cases is None else arguments.cases
        benchmarks = [compare(name, work, repeats=1) for name in names]

    hardware = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if on_gpu else "CPU"
    print(f"\n{hardware}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| Check | Outcome | Detail |", "|---|---|---|", *rows, "", table(benchmarks), sep="\n")
    return int(failed or any("FAILED" in row for row in benchmarks))


if __name__ == "__main__":
    sys.exit(main())
