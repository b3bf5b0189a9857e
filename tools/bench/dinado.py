"""DiNADO's sampling and its training step, on CommonGen's short sentences."""

import copy
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
import transformers

import fw
from fw.core import Runtime
from fw.evaluation import Generation, Prompt
from fw_dinado.commongen import CommonGen
from fw_dinado.objective import log_complement
from tools.bench import loops
from tools.bench.workload import Workload, public_file

SAMPLES, SAMPLING = 4, {"top_k": 50, "top_p": 0.98}
RATE = 2e-6


def _rows(work: Workload) -> list[dict[str, str]]:
    count = work.steps * work.batch_size
    if not work.real_data:
        return work.rows()[:count]
    concepts, sentences = (
        public_file("commongen", f"train_{k}") for k in ("concepts", "sentences")
    )
    pairs = random.Random(0).sample(CommonGen(concepts, sentences).pairs, count)
    return [{"prompt": f"{words} =", "target": f" {text}"} for words, text in pairs]


def _label(text: str) -> bool:
    """Any labels cost the same."""
    return len(text) % 2 == 0


def _timed(work: Workload, sample: Callable[[list[str]], int]) -> dict[str, float]:
    prompts = [row["prompt"] for row in _rows(work)][: work.sequences // SAMPLES]
    sample(prompts[:1])
    began = time.perf_counter()
    tokens = sample(prompts)
    return {"seconds": time.perf_counter() - began, "result": tokens / len(prompts) / SAMPLES}


def sample_with_fw(work: Workload, folder: Path) -> dict[str, float]:
    model = fw.build("model", {"name": "causal_lm", "pretrained": work.model}).to(work.device)
    config = {"name": "sample", "num_samples": SAMPLES, "max_new_tokens": work.new_tokens}
    lazy, runtime = fw.Lazy[Any]("decoder", config | SAMPLING), Runtime.start(work.device)

    def sample(texts: list[str]) -> int:
        encoded = zip(texts, model.text.encode_prompts(texts), strict=True)
        prompts = [Prompt(text, ids, "") for text, ids in encoded]
        groups = Generation(model, lazy, prompts, runtime, batch_size=work.sequences).run("sample")
        return sum(len(output.tokens) for group in groups for output in group)

    return _timed(work, sample)


def sample_prompt_by_prompt(work: Workload, folder: Path) -> dict[str, float]:
    transformers.set_seed(0)
    tokenizer, model = _plain(work)
    end = tokenizer.eos_token_id
    options = {"num_return_sequences": SAMPLES, "max_new_tokens": work.new_tokens} | SAMPLING

    def sample(texts: list[str]) -> int:
        rows = []
        for text in texts:
            prompt = tokenizer(text, return_tensors="pt").to(work.device)
            made = model.generate(**prompt, do_sample=True, pad_token_id=end, **options)
            rows += made[:, prompt["input_ids"].shape[1] :].tolist()
        tokenizer.batch_decode(rows)
        return sum(row.index(end) + 1 if end in row else len(row) for row in rows)

    return _timed(work, sample)


def step_with_fw(work: Workload, folder: Path) -> dict[str, float]:
    @fw.register("dataset", "labelled_rows")
    class LabelledRows:
        def examples(self, model: fw.Model) -> list[fw.Example]:
            rows = _rows(work)
            examples = model.text.encode([r["prompt"] for r in rows], [r["target"] for r in rows])
            return [attrs.evolve(e, extra={"label": _label(e.target_text)}) for e in examples]

    trainer = loops.trainer(work, objective="dinado")
    trainer["optimizer"]["lr"] = RATE
    config = {
        "device": work.device,
        "precision": "fp32",
        "model": {"name": "causal_lm", "pretrained": work.model},
        "data": {"train": "labelled_rows"},
        "stages": [{"id": "prepare", "name": "steer"}, trainer],
    }
    return loops.figures(work, fw.Experiment(config).train(folder))


def step_with_full_logits(work: Workload, folder: Path) -> dict[str, float]:
    """The same loss, from both networks' logits at every position of a padded batch."""
    tokenizer, base = _plain(work)
    steering, width = copy.deepcopy(base), base.config.hidden_size
    last = torch.nn.Linear(4 * width, 1, bias=False)
    torch.nn.init.zeros_(last.weight)
    norm = torch.nn.Sequential(torch.nn.Linear(width, 4 * width), torch.nn.ReLU(), last)
    norm.to(work.device)

    def loss(rows: Sequence[dict[str, str]]) -> torch.Tensor:
        texts = [tokenizer([row["prompt"], row["target"]])["input_ids"] for row in rows]
        pairs = [(prompt, [*target, tokenizer.eos_token_id]) for prompt, target in texts]
        inputs, targets = loops.padded(pairs, work.device)
        with torch.no_grad():
            frozen = base(**inputs, output_hidden_states=True)
            log_p = frozen.logits.log_softmax(-1)
        direction = steering(**inputs).logits.log_softmax(-1).clamp(min=-70) - log_p.clamp(min=-70)
        log_norm = torch.nn.functional.logsigmoid(norm(frozen.hidden_states[-1]))
        log_r = direction - direction.max(-1, keepdim=True).values + log_norm
        a = log_r.gather(-1, targets.clamp(min=0)[..., None])[..., 0]
        b = (log_p + log_r).logsumexp(-1).roll(-1, 1)
        ends = targets == tokenizer.eos_token_id
        labels = torch.tensor([_label(row["target"]) for row in rows], device=work.device)
        classes = -torch.where(labels, a[ends], log_complement(a[ends]))
        terms = b.exp() * (b - a) - b.expm1() * (log_complement(b) - log_complement(a))
        return (classes.sum() + terms[(targets >= 0) & ~ends].sum()) / len(rows)

    parameters = [*steering.parameters(), *norm.parameters()]
    return loops.bare_loop(
        work, parameters, loops.in_steps(_rows(work), work.batch_size), loss, RATE
    )


def _plain(work: Workload) -> tuple[Any, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype="float32")
    return transformers.AutoTokenizer.from_pretrained(work.model), model.to(work.device)
