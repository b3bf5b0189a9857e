"""Tiny real encoders, saved as pretrained models with a WordPiece tokenizer."""

import string
from pathlib import Path

import torch
import transformers

import fw
from fw.core.labels import Labelled
from fw.core.runs.stored_models import build_model

SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2}
BERT = SIZES | {"intermediate_size": 48, "max_position_embeddings": 72}
FAMILIES = {
    "bert": BERT,
    "roberta": BERT | {"type_vocab_size": 2},
    "electra": BERT | {"embedding_size": 16},
    "distilbert": {"n_layers": 2, "dim": 32, "n_heads": 2, "hidden_dim": 48},
    "modernbert": BERT | {"local_attention": 16, "global_attn_every_n_layers": 2},
    "albert": BERT | {"embedding_size": 16},
    "mpnet": BERT,
    "deberta-v2": BERT | {"pooler_hidden_size": 32, "relative_attention": True},
    "gpt2": {"n_layer": 2, "n_embd": 32, "n_head": 2},
    "llama": BERT,
    "xlnet": {"n_layer": 2, "d_model": 32, "n_head": 2, "d_inner": 48, "d_head": 16},
}
TEXTS = ["a cat", "the dog sat on a mat", "b", "Oslo is far"]


def pretrained(family="bert", auto=transformers.AutoModel, folder="base", **settings):
    pieces = [*string.ascii_lowercase, *string.digits, *".,"]
    specials = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]
    words = [*specials, "the", "cat", *pieces, *(f"##{each}" for each in pieces)]
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    if family not in ("bert", "roberta", "electra", "albert"):
        tokenizer = transformers.DistilBertTokenizer(vocab=tokenizer.get_vocab())
    own = {"vocab_size": len(words), "pad_token_id": 1, "initializer_range": 0.2}
    if family in ("gpt2", "llama", "modernbert"):
        own |= {"bos_token_id": 2, "eos_token_id": 3}
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | own | settings)
    torch.manual_seed(0)
    auto.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(Path(folder).resolve())


def built(name, folder, **more):
    torch.manual_seed(0)
    return build_model(fw.Lazy("model", {"name": name, "pretrained": folder, **more}))


def labelled(model, labels, texts=TEXTS, pairs=None):
    rows = zip(texts, pairs or [None] * len(texts), labels, strict=True)
    return model.encode_labelled([Labelled(*row, "a row") for row in rows], None)


def write_labelled(name="train.csv", labels=("pet", "city", "food"), count=12):
    words = {"pet": "the cat", "city": "oslo", "food": "a bun"}
    rows = [(labels[n % len(labels)], n) for n in range(count)]
    lines = [
        f"{words.get(label, 'x')} {n},{'b ' * (n % 3)}a,{label},{n / 4}\n" for label, n in rows
    ]
    Path(name).write_text("text,other,kind,size\n" + "".join(lines))


def experiment(model, data=None, **train):
    write_labelled("train.csv")
    write_labelled("val.csv", count=7)
    table = {"name": "table", "prompt": "{text}", "label": "{kind}"} | (data or {})
    steps = {"max_steps": 6, "batch_size": 5, "save_every_n": 3, "optimizer": {"lr": 1e-2}}
    return {
        "device": "cpu",
        "model": {"name": "classifier", **model},
        "data": {key: table | {"path": f"{key}.csv"} for key in ("train", "val")},
        "train": steps | train,
    }
