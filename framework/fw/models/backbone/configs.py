"""Making and changing the config of a `transformers` network, and reading its kind and limits."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import transformers

from fw.base.errors import suggest
from fw.config import UserError
from fw.core.building import conditions


def fresh_config(settings: Mapping[str, Any], tokenizer: Any) -> Any:
    known = transformers.CONFIG_MAPPING
    model_type = settings.get("model_type")
    if model_type is None:
        raise UserError(
            "give pretrained: 'NAME', or for a fresh model config: { model_type: 'gpt2', ... }."
        )
    if not isinstance(model_type, str) or model_type not in known:
        problem = f'unknown model type "{model_type}". {suggest(str(model_type), known.keys())}'
        raise UserError(problem, ".config.model_type")
    defaults = known[model_type]()
    end = tokenizer.eos_token_id
    begin = end if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    from_tokenizer = {
        "vocab_size": len(tokenizer),
        "bos_token_id": begin,
        "eos_token_id": end,
        "pad_token_id": tokenizer.pad_token_id,
    }
    if defaults.is_encoder_decoder:
        start = end if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        from_tokenizer |= {"pad_token_id": start, "decoder_start_token_id": start}
    chosen = _checked_settings(defaults, {k: v for k, v in settings.items() if k != "model_type"})
    with rejecting_settings():
        return known[model_type](**from_tokenizer | chosen)


def change_config(config: Any, settings: Mapping[str, Any]) -> None:
    with rejecting_settings():
        config.update(_checked_settings(config, settings))


def _checked_settings(config: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """`transformers` accepts any key, so a misspelt one would pass unnoticed."""
    known = {*config.to_dict(), *config.attribute_map, "tie_word_embeddings"}
    for key in settings:
        if key not in known:
            problem = f'{config.model_type} has no setting "{key}". {suggest(key, known)}'
            raise UserError(problem, ".config")
    # Jsonnet writes 0.0 as 0.
    return {
        key: float(value)
        if type(value) is int and type(getattr(config, key, 0)) is float
        else value
        for key, value in settings.items()
    }


@contextmanager
def rejecting_settings() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each config class validates in its own way
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise UserError(f"transformers rejects these settings. {cause}", ".config") from error


def is_encoder(config: Any) -> bool:
    """transformers gives BERT and its kin a causal head too, but they would see the answer."""
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not (
        config.is_encoder_decoder or getattr(config, "is_decoder", False)
    )


def position_count(network: Any) -> int | None:
    """How many tokens it can read."""
    config = network.config.get_text_config()
    names = ["max_position_embeddings"]
    if is_current := conditions().conventions.position_limit == "usable":
        names += ["max_encoder_position_embeddings", "max_seq_len"]
    count = next(filter(None, (getattr(config, name, None) for name in names)), None)
    if not count or count < 0:
        return None
    embeddings = getattr(network.base_model, "embeddings", None)
    if is_current and hasattr(embeddings, "position_embeddings"):
        count -= first_position(network)
    return int(count)


def first_position(network: Any) -> int:
    """RoBERTa and its kin count positions from just after their padding id."""
    padding = getattr(getattr(network.base_model, "embeddings", None), "padding_idx", None)
    return 0 if padding is None else int(padding) + 1
