"""The comparisons, and running each side of one in its own process."""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import attrs

from tools.bench import continual, decoding, dinado, gan, meta, persona, training
from tools.bench.workload import Workload, peak_gib

Figures = dict[str, float]


@attrs.frozen
class Side:
    run: Callable[[Workload, Path], Figures]
    ranks: int | None = None
    """If set, it runs on this many ranks of one thread each."""


@attrs.frozen
class Case:
    ours: Side
    theirs: Side
    peer: str
    result: str = "mean loss"
    """What shows that both did the same work."""
    needs: Sequence[str] = ()
    length: int = 1
    """Multiplies the timed steps, where a few would be too short to time."""


_lora = partial(training.with_fw, lora=True)
CASES = {
    "full": Case(
        Side(training.with_fw), Side(training.with_transformers), "Trainer", needs=["accelerate"]
    ),
    "lora": Case(
        Side(_lora),
        Side(partial(training.with_transformers, lora=True)),
        "Trainer with peft",
        needs=["peft"],
    ),
    **{
        name: Case(
            Side(partial(decoding.with_fw, name)),
            Side(partial(decoding.with_transformers, name)),
            "generate",
            "tokens a prompt",
        )
        for name in decoding.OPTIONS
    },
    "maml": Case(
        Side(meta.with_fw), Side(meta.transformers_with_higher), "higher", needs=["higher"]
    ),
    "maml_parser": Case(
        Side(partial(meta.with_fw, parser=True)),
        Side(meta.parser_with_higher),
        "higher",
        needs=["higher"],
        length=10,
    ),
    "continual": Case(
        Side(continual.with_fw), Side(continual.with_two_passes), "two padded passes", length=3
    ),
    "dinado_sample": Case(
        Side(dinado.sample_with_fw),
        Side(dinado.sample_prompt_by_prompt),
        "generate for each prompt",
        "tokens a sample",
    ),
    "dinado": Case(
        Side(dinado.step_with_fw), Side(dinado.step_with_full_logits), "padded full logits"
    ),
    "persona": Case(Side(persona.with_fw), Side(persona.turn_by_turn), "a padded row a turn"),
    **{
        name: Case(
            Side(partial(run, cached=True)),
            Side(partial(run, cached=False)),
            "recomputing the memory",
            result,
        )
        for name, run, result in [
            ("gan_sample", gan.sample, "mean id"),
            ("gan", gan.step, "mean loss"),
        ]
    },
    "ranks": Case(Side(_lora, 2), Side(_lora, 1), "one rank"),
    "fsdp": Case(
        Side(partial(training.with_fw, parallel="fsdp", count_save=False), 2),
        Side(partial(training.with_fw, count_save=False), 2),
        "DDP",
    ),
}


def do_job(job: str) -> None:
    case, side, work, folder = json.loads(job)
    figures = getattr(CASES[case], side).run(Workload(**work), Path(folder))
    if os.environ.get("RANK", "0") == "0":
        figures.setdefault("gib", peak_gib(work["device"]))
        Path(folder, "figures.json").write_text(json.dumps(figures))


def _measure(case: str, side: str, work: Workload) -> Figures:
    command, environment = [sys.executable, "-m"], dict(os.environ)
    if ranks := getattr(CASES[case], side).ranks:
        environment |= {"OMP_NUM_THREADS": "1"} | (
            {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        )
        command += [
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
            "-m",
        ]
    with tempfile.TemporaryDirectory() as folder:
        job = json.dumps([case, side, attrs.asdict(work), folder])
        command += ["tools.bench", "--job", job]
        subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        figures: Figures = json.loads(Path(folder, "figures.json").read_text())
    print(case, side, figures, file=sys.stderr, flush=True)
    return figures


def _obstacle(case: Case, work: Workload) -> str | None:
    if missing := [name for name in case.needs if not importlib.util.find_spec(name)]:
        return f"{missing[0]} is not installed"
    if work.device == "cuda" and case.ours.ranks:
        import torch

        if torch.cuda.device_count() < case.ours.ranks:
            return f"it needs {case.ours.ranks} GPUs"
    return None


def compare(name: str, work: Workload, repeats: int) -> str:
    """One row of the table."""
    case = CASES[name]
    if obstacle := _obstacle(case, work):
        return f"| {name} | {case.peer} | not run: {obstacle} | | | |"
    work = attrs.evolve(work, timed_steps=work.timed_steps * case.length)
    try:
        rounds = [
            [_measure(name, side, work) for side in ("ours", "theirs")] for _ in range(repeats)
        ]
    except subprocess.CalledProcessError as error:
        print(error.stderr, file=sys.stderr)
        return f"| {name} | {case.peer} | FAILED | | | |"
    ratios = [theirs["seconds"] / ours["seconds"] for ours, theirs in rounds]

    def both(key: str) -> str:
        medians = (statistics.median(pair[side][key] for pair in rounds) for side in (0, 1))
        return " / ".join(f"{median:.3g}" for median in medians)

    speed = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    cells = [
        name,
        case.peer,
        speed,
        both("seconds"),
        both("gib"),
        f"{case.result} {both('result')}",
    ]
    return f"| {' | '.join(cells)} |"


def table(rows: Sequence[str]) -> str:
    header = "| Case | Peer | Times as fast (range) | Seconds, fw / peer | Peak GiB | Same work |"
    return "\n".join([header, "|---|---|---|---|---|---|", *rows])
