"""What each hand-written CPU kernel gains: the same step with it and without it, in turn."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from statistics import quantiles
from timeit import timeit
from typing import Any

import attrs
import torch
from torch.nn import functional

import fw
from fw.core.runtime.devices import has_fast_bf16
from fw.models.decoding import continuations, sampling
from fw.models.heads import sliced_loss
from fw.models.layouts import cpu_kernels, packing
from tools.bench.workload import Workload
from tools.patching import replaced


def _torch_attention(module: Any, query: Any, key: Any, value: Any, options: Any) -> Any:
    return packing.sdpa_attention_forward(module, query, key, value, None, **options)[0]


@attrs.frozen
class _Case:
    """A kernel, and a fresh GPT-2 on which its part of the work is large."""

    switched_off: Callable[[], AbstractContextManager[Any]]
    depth: int
    width: int
    rows: int
    long_rows: bool = False
    decoder: Mapping[str, Any] | None = None
    """If set, the work is to decode the rows' prompts, and not to train on them."""
    bf16: bool = False


_CASES = {
    "Dropout masks from NumPy": _Case(
        lambda: replaced(cpu_kernels, "dropout", functional.dropout), 4, 128, 2, long_rows=True
    ),
    "Attention with those masks": _Case(
        lambda: replaced(packing, "_causal", _torch_attention), 4, 128, 2, long_rows=True
    ),
    "Attention for each example alone": _Case(
        lambda: replaced(packing, "_LONG", sys.maxsize), 4, 128, 4, long_rows=True
    ),
    "A cache that is changed in place": _Case(
        lambda: replaced(continuations, "give_room", lambda _: None),
        12,
        64,
        2,
        long_rows=True,
        decoder={"name": "beam", "num_beams": 16},
    ),
    "The nucleus without a whole sort": _Case(
        lambda: replaced(sampling, "_CANDIDATES", sys.maxsize),
        2,
        128,
        8,
        decoder={"name": "sample", "top_p": 0.9},
    ),
    "The loss in slices of the vocabulary": _Case(
        lambda: replaced(sliced_loss, "LEAST_LOGITS", sys.maxsize), 2, 128, 16
    ),
}
if has_fast_bf16():
    _CASES["Attention by two products, in bf16"] = _Case(
        lambda: replaced(cpu_kernels, "_MOST_KEYS", 0),
        12,
        256,
        2,
        long_rows=True,
        decoder={"name": "sample", "num_samples": 8},
        bf16=True,
    )
    _CASES["Weights in oneDNN's layout, in bf16"] = _Case(
        lambda: replaced(cpu_kernels, "_MOST_ARRANGED", 0),
        12,
        768,
        2,
        decoder={"name": "sample", "num_samples": 4},
        bf16=True,
    )
if cpu_kernels.prefers_onednn():
    _CASES["Matrix products through oneDNN"] = _Case(
        lambda: replaced(cpu_kernels, "prefers_onednn", lambda: False), 2, 768, 16
    )
elif cpu_kernels.prefers_onednn_for_logits():
    _CASES["A decoding step's logits through oneDNN"] = _Case(
        lambda: replaced(cpu_kernels, "prefers_onednn_for_logits", lambda: False),
        2,
        768,
        16,
        decoder={"name": "greedy"},
    )
elif cpu_kernels.has_wide_onednn():
    _CASES["Decoding steps through oneDNN"] = _Case(
        lambda: replaced(cpu_kernels, "has_wide_onednn", lambda: False),
        2,
        768,
        16,
        decoder={"name": "greedy"},
    )

_ROUNDS_A_REPEAT = 3
_NEW_TOKENS, _MOST_TOKENS = 24, 512


def _model(work: Workload, case: _Case) -> Any:
    shape = {
        "model_type": "gpt2",
        "num_hidden_layers": case.depth,
        "hidden_size": case.width,
        "num_attention_heads": case.width // 32,
    }
    return fw.build("model", {"name": "causal_lm", "config": shape, "tokenizer": work.model})


def _step(work: Workload, case: _Case) -> Callable[[], float]:
    """Trains on one fixed batch, or decodes it, and gives the seconds that it took."""
    model = _model(work, case).train(not case.decoder)
    optimizer = fw.build("optimizer", "adamw", model.parameters())
    rows = attrs.evolve(work, batch_size=case.rows, long_rows=case.long_rows).rows()[: case.rows]
    texts = [row["prompt"] for row in rows], [row["target"] for row in rows]
    batch = fw.Batch(model.text.encode(*texts, _MOST_TOKENS))

    def train() -> None:
        (-model.target_log_probs(batch)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    @torch.no_grad()
    def decode(config: Mapping[str, Any]) -> None:
        decoder = fw.build("decoder", {**config, "max_new_tokens": _NEW_TOKENS})
        with torch.autocast("cpu", enabled=case.bf16):
            decoder(model, [each.tokens for each in batch.examples], range(case.rows))

    return partial(timeit, partial(decode, case.decoder) if case.decoder else train, number=1)


def _gains(step: Callable[[], float], case: _Case, rounds: int) -> list[float]:
    """Each step without the kernel is set against the mean of the two steps around it."""
    step()
    gains, before = [], step()
    for _ in range(rounds):
        with case.switched_off():
            without = step()
        after = step()
        gains.append(2 * without / (before + after) - 1)
        before = after
    return gains


def gains(work: Workload, folder: Path, repeats: int) -> Iterator[str]:
    yield "| Kernel | Work | Layers | Width | Rows | Gain (quartiles) |"
    yield "|---|---|---|---|---|---|"
    for name, case in _CASES.items():
        low, middle, high = quantiles(_gains(_step(work, case), case, _ROUNDS_A_REPEAT * repeats))
        rows = f"{case.rows} long" if case.long_rows else str(case.rows)
        gain = f"{middle:.1%} ({low:.1%} to {high:.1%})"
        task = f"`{case.decoder['name']}`" if case.decoder else "training"
        yield f"| {name} | {task} | {case.depth} | {case.width} | {rows} | {gain} |"
