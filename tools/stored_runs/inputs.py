"""Tiny random base models and generated data, made without `fw`."""

import json
import string
from itertools import pairwise
from pathlib import Path
from typing import Any

import datasets
import tokenizers
import torch
import transformers

START, PAD, END, UNKNOWN, TURN_END, LANGUAGE = range(6)
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<|end|>", "<lang>"]
_LETTERS = string.ascii_lowercase
_PIECES = [*_SPECIAL, "▁", "=", ":", *string.digits, *_LETTERS, *(f"▁{c}" for c in _LETTERS)]
_WORD_PIECES = [
    *["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", "="],
    *_LETTERS,
    *(f"##{c}" for c in _LETTERS),
]
# Its turns end in another token than end-of-text, and it writes the date.
_CHAT_TEMPLATE = (
    "<s>{{ strftime_now('%y%m%d') }}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)

_IDS = {"bos_token_id": START, "pad_token_id": PAD, "eos_token_id": END}
_ENCODER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_DECODER = _ENCODER | {"num_key_value_heads": 2, "head_dim": 4, "max_position_embeddings": 48}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_BOTH: dict[str, Any] = {"d_model": 8, "dropout": 0.0, "forced_eos_token_id": None} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 8}.items()
}
_TEXT = _DECODER | _IDS | {"vocab_size": len(_PIECES), "query_pre_attn_scalar": 4}
_BASES: dict[str, dict[str, Any]] = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "gemma3": {
        "text_config": _TEXT,
        "vision_config": _ENCODER | {"image_size": 4, "patch_size": 2},
        "mm_tokens_per_image": 4,
    },
    "gemma3_text": _TEXT | {"use_bidirectional_attention": True},
    "glm4_moe": _DECODER
    | {"moe_intermediate_size": 8, "n_routed_experts": 2, "num_experts_per_tok": 2}
    | {"first_k_dense_replace": 0, "partial_rotary_factor": 1.0},
    "roberta": _ENCODER | _NO_DROPOUT | {"is_decoder": True, "max_position_embeddings": 32},
    "bart": _BOTH | {"max_position_embeddings": 32, "decoder_start_token_id": END},
    "mbart": _BOTH | {"max_position_embeddings": 32, "decoder_start_token_id": LANGUAGE},
    "marian": _BOTH | {"max_position_embeddings": 32, "decoder_start_token_id": PAD},
    "led": _BOTH
    | {"max_encoder_position_embeddings": 8, "max_decoder_position_embeddings": 32}
    | {"attention_window": 4, "decoder_start_token_id": END},
    "bert": _ENCODER | _NO_DROPOUT | {"max_position_embeddings": 32},
}

WORDS = ["cat", "ox", "bee", "heron", "newt", "yak", "mole", "crab", "wasp", "eel", "toad", "gnu"]
KINDS = ["short", "long"]


def write_bases(folder: Path) -> None:
    for family, settings in _BASES.items():
        if not (folder / family).exists():
            _write_base(folder / family, family, settings)


def _write_base(folder: Path, family: str, settings: dict[str, Any]) -> None:
    size = len(_WORD_PIECES if family == "bert" else _PIECES)
    shared = {} if family == "gemma3" else _IDS | {"vocab_size": size}
    config = transformers.AutoConfig.for_model(family, **shared | settings)
    if family == "bert":
        auto, tokenizer = transformers.AutoModelForPreTraining, _word_pieces()
    elif config.is_encoder_decoder:
        auto, tokenizer = transformers.AutoModelForSeq2SeqLM, _sentence_pieces("<s> $A </s>")
    else:
        auto, tokenizer = transformers.AutoModelForCausalLM, _sentence_pieces("<s> $A")
    torch.manual_seed(0)
    network = auto.from_config(config)
    with torch.no_grad():  # fresh weights are so small that a mistake would hardly show
        for parameter in network.parameters():
            if parameter.requires_grad:
                parameter += 0.3 * torch.randn_like(parameter)
    if family == "bart":
        network.generation_config.forced_bos_token_id = START
    if family == "llama":
        tokenizer.chat_template = _CHAT_TEMPLATE
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _sentence_pieces(marks: str) -> Any:
    """Like Llama's, it puts a space before every text."""
    ids = {piece: number for number, piece in enumerate(_PIECES)}
    merges = [("▁", letter) for letter in _LETTERS]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        single=marks, special_tokens=[("<s>", START), ("</s>", END)]
    )
    inner.add_special_tokens(_SPECIAL)
    names = dict(zip(["bos_token", "pad_token", "eos_token", "unk_token"], _SPECIAL, strict=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **names)


def _word_pieces() -> Any:
    return transformers.BertTokenizer({piece: n for n, piece in enumerate(_WORD_PIECES)})


def write_data(folder: Path) -> None:
    if folder.exists():
        return
    folder.mkdir(parents=True)
    kinds = [int(len(word) > 3) for word in WORDS]
    rows = [f"{w},{w[::-1]},{KINDS[kind]}" for w, kind in zip(WORDS, kinds, strict=True)]
    _write_lines(folder / "words.csv", ["word,reversed,kind", *rows])

    features = datasets.Features(
        {"word": datasets.Value("string"), "kind": datasets.ClassLabel(names=KINDS)}
    )
    table = datasets.Dataset.from_dict({"word": WORDS, "kind": kinds}, features)
    table.to_parquet(folder / "classes.parquet")

    pairs = list(pairwise(WORDS))
    _write_lines(
        folder / "forms.tsv", [f"{a} saw {b}\tsee ( {a} , {b} )\tin_distribution" for a, b in pairs]
    )
    _write_lines(folder / "lines.txt", [f"the {a} saw the {b}" for a, b in pairs])
    conversations = [
        {"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]}
        for a, b in pairs
    ]
    _write_lines(folder / "conversations.jsonl", list(map(json.dumps, conversations)))
    preferences = [{"prompt": f"{a}=", "chosen": a[::-1], "rejected": b} for a, b in pairs]
    _write_lines(folder / "preferences.jsonl", list(map(json.dumps, preferences)))


def _write_lines(path: Path, lines: list[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
