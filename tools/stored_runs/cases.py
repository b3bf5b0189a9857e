"""The experiments that each release stores. None has dropout, which differs between processors."""

from typing import Any

Config = dict[str, Any]

FIRST, SECOND = "08a8f54", "08b3b96"
STEPS = 4

_WORDS = {"name": "table", "path": "data/words.csv", "prompt": "{word}=", "target": "{reversed}"}
_FORMS = {"name": "cogs", "path": "data/forms.tsv"}
_LINES = {"name": "text", "path": "data/lines.txt"}
_CLASSES = {"name": "table", "path": "data/classes.parquet", "prompt": "{word}="}
_LORA = {"name": "lora", "rank": 2}
_SHORT = {"max_new_tokens": 4}


def _trainer(**changes: Any) -> Config:
    # With Adam's usual eps, the rounding of a gradient near zero would decide a whole step.
    optimizer = {"name": "adamw", "lr": 0.03, "eps": 1e-3}
    settings = {"max_steps": STEPS, "batch_size": 5, "report_every_n": 1, "keep_last": 1}
    return {"id": "train", "optimizer": optimizer, **settings, **changes}


def _experiment(model: Config, *stages: Config, data: Config = _WORDS) -> Config:
    return {
        "device": "cpu",
        "model": model,
        "data": {"train": data, "val": data | {"limit": 4}},
        "stages": list(stages or [_trainer()]),
    }


def _model(name: str, family: str, **more: Any) -> Config:
    return {"name": name, "pretrained": f"bases/{family}", **more}


def _parser(**more: Any) -> Config:
    sizes = {"width": 8, "heads": 2, "feed_forward": 8, "encoder_layers": 1, "decoder_layers": 1}
    model = {"name": "parser", "dropout": 0, **sizes, **more}
    vocabulary = {"id": "vocabulary", "name": "parser_vocabulary"}
    # Adam's moments of so many small weights would take twice the room.
    trainer = _trainer(optimizer={"name": "sgd", "lr": 0.1, "momentum": 0.9})
    return _experiment(model, vocabulary, trainer, data=_FORMS)


_LLAMA = _model("causal_lm", "llama")
_MASKED_LM = {"name": "masked_lm", "tokenizer": "bases/llama", "layers": 1, "width": 8, "heads": 2}
_MASKED_LM |= {"feed_forward": 8, "positions": 32, "dropout": 0, "init_std": 0.3}

_OF_BOTH = {
    "sentencepiece": _experiment(_LLAMA, _trainer(best={})),
    "added-tokens": _experiment(
        _LLAMA | {"adapter": _LORA},
        {"id": "tokens", "name": "add_tokens", "tokens": ["<|sep|>"]},
        _trainer(),
        data=_WORDS | {"prompt": "{word}<|sep|>"},
    ),
    "bart": _experiment(_model("seq2seq_lm", "bart")),
    "mbart": _experiment(_model("seq2seq_lm", "mbart", adapter=_LORA)),
    "marian": _experiment(_model("seq2seq_lm", "marian")),
    "lora-with-vision": _experiment(_model("causal_lm", "gemma3", adapter=_LORA)),
    "bottleneck-on-experts": _experiment(
        _model("causal_lm", "glm4_moe", adapter={"name": "pfeiffer", "reduction": 4})
    ),
    "parser": _parser(),
    "parser-on-bert": _parser(pretrained="bases/bert", encoder_layers=0),
    "masked-lm": _experiment(
        _MASKED_LM,
        _trainer(data_scheduler={"name": "masked_blocks", "length": 16, "rate": 0.3}),
        data=_LINES,
    ),
    "own-objective": _experiment(
        _LLAMA | {"adapter": _LORA}, _trainer(objective="stored_tempered", evaluators=["loss"])
    ),
}

_OF_FIRST = {
    # The second stage has not begun in the half-finished run, and builds a model of its own.
    "stages": _experiment(
        _LLAMA | {"adapter": _LORA},
        _trainer(),
        _trainer(id="again", model=_LLAMA, max_steps=1),
    ),
    "ignored-dtype": _experiment(_LLAMA | {"adapter": _LORA, "config": {"dtype": "bfloat16"}}),
    "reads-ahead": _experiment(_model("causal_lm", "gemma3_text", adapter=_LORA)),
    "roberta": _experiment(_model("causal_lm", "roberta", adapter=_LORA)),
    # Its targets are longer than the encoder's positions.
    "led": _experiment(
        _model("seq2seq_lm", "led", adapter=_LORA),
        data=_WORDS | {"target": "{reversed} {word} {kind}"},
    ),
    "steered": _experiment(
        _LLAMA | {"adapter": _LORA},
        {"id": "steer", "name": "steer", "adapter": _LORA},
        _trainer(),
    ),
}

_OF_SECOND = {
    "classifier": _experiment(
        _model("classifier", "bert", labels=["short", "long"]),
        data=_CLASSES | {"label": "{kind}"},
    ),
    "chat": _experiment(
        _LLAMA | {"adapter": _LORA}, data={"name": "chat", "path": "data/conversations.jsonl"}
    ),
    "dpo": _experiment(
        _LLAMA,
        _trainer(objective={"name": "dpo", "beta": 0.5}),
        data={"name": "preferences", "path": "data/preferences.jsonl"},
    ),
    # A resume checks the reference's bits, and a fresh adapter's differ between processors.
    "grpo": _experiment(
        _LLAMA,
        {"id": "adapters", "name": "adapters", "add": {"default": _LORA}},
        _trainer(
            algorithm={
                "name": "grpo",
                "reward": {"name": "regex", "pattern": "[a-h]"},
                "group_size": 4,
                "beta": 0.1,
                "decoder": _SHORT,
            },
            evaluators=["loss"],
        ),
    ),
    "from-first-release": _experiment({"name": "saved", "run": f"{FIRST}/sentencepiece/whole"}),
}

CASES = {FIRST: _OF_BOTH | _OF_FIRST, SECOND: _OF_BOTH | _OF_SECOND}

CONTINUED = {"continued-stages": "stages", "continued-parser": "parser-on-bert"}
"""Cases of the second release, and the half-finished runs of the first that they go on with."""

KEPT_WHOLE = {
    FIRST: ("sentencepiece", "bart", "lora-with-vision", "parser-on-bert"),
    SECOND: ("added-tokens", "mbart", "parser", "classifier", "chat", "dpo", "grpo"),
}
"""These also keep their unbroken run, and its export in fw's format. Others keep its figures."""

MISREAD = _experiment(_LLAMA, _trainer(batch_size=12), data=_CLASSES | {"target": "{kind}"})
"""The first release read each class's number in place of its name. A step takes every row."""
MISREAD["data"]["names"] = _WORDS | {"target": "{kind}"}

MISDECODED = f"{FIRST}/roberta"
"""The first release decoded RoBERTa at other positions than it trained, so no output is kept."""

SWEPT = _experiment(
    _LLAMA | {"adapter": _LORA}, _trainer(id="shared", max_steps=1), _trainer(max_steps=2)
)
