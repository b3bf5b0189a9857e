"""What the backbones are made from besides public files: a vocabulary, and unpaired texts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import transformers

import fw
from fw.config.jsonnet import evaluate_file
from fw.core.runs.storage import atomic_folder, write_text

_LIBRARIES = Path(__file__).parents[2] / "experiments" / "lib"
_SIZE = 4096
_END = "<|endoftext|>"


def _files(name: str) -> dict[str, Any]:
    return evaluate_file(_LIBRARIES / f"{name}.libsonnet")


def _reader() -> fw.Model:
    """A data set gives its examples to a model. This one reads bytes, and only lends its format."""
    shape = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 1, "n_positions": 4096}
    reader = fw.build("model", {"name": "causal_lm", "config": shape})
    reader.add_tokens(["<|sep|>", "<|start|>", "<|p1|>", "<|p2|>", "<|act|>"])
    return reader


def _training_texts() -> Iterator[str]:
    commongen, e2e, rnnlg, woz, personachat = map(
        _files, ("commongen", "e2e", "rnnlg", "woz", "personachat")
    )
    data_sets = [
        {
            "name": "commongen",
            "concepts": commongen["train_concepts"],
            "sentences": commongen["train_sentences"],
        },
        {
            "name": "table",
            "path": e2e["train"],
            "prompt": "{mr}",
            "target": " {ref}",
            "limit": 2500,
        },
        *({"name": "rnnlg", "path": each["train"], "limit": 2000} for each in rnnlg.values()),
        {"name": "woz", "path": woz["train"]},
        {"name": "dialogues", "path": personachat["train"]},
    ]
    reader: Any = _reader()
    for config in data_sets:
        for example in fw.build("dataset", config).examples(reader):
            yield reader.text.tokenizer.decode(example.tokens, skip_special_tokens=True)


def train_tokenizer(folder: Path) -> None:
    level = tokenizers.pre_tokenizers.ByteLevel
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=_SIZE, special_tokens=[_END], initial_alphabet=level.alphabet()
    )
    backend.train_from_iterator(list(_training_texts()), trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END)
    with atomic_folder(folder, replace=False) as partial:
        tokenizer.save_pretrained(partial)


def write_unpaired_texts(file: Path) -> None:
    """The continual tasks' prompts and targets, each on a line of its own and in sorted order.

    They teach a model those tasks' words, and not which target answers which prompt.
    """
    rnnlg, reader = _files("rnnlg"), _reader()
    data_sets = [
        {"name": "rnnlg", "path": rnnlg[name]["train"]} for name in ("restaurant", "hotel")
    ]
    data_sets.append({"name": "woz", "path": _files("woz")["train"]})
    examples = [
        each for config in data_sets for each in fw.build("dataset", config).examples(reader)
    ]
    texts = {text for each in examples for text in (each.prompt_text, each.target_text)}
    write_text(file, "".join(f"{line}\n" for line in sorted(texts)))
