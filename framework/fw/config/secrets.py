"""Keeping tokens and keys out of whatever fw stores, prints or sends."""

import os
import re
from typing import Any

HIDDEN = "<hidden>"

_SURE_NAME = re.compile(
    r"(.*_)?(api_?key|secret|password|passwd|credential|authorization)s?"
    r"|(.*_)?(auth|access|api|hf|hub|bearer|secret|private|github|gitlab|openai|wandb|anthropic)"
    r"_(token|key)s?"
)
_DOUBTFUL_NAME = re.compile(r"(.*_)?(token|key)s?")
"""Mostly a token of a vocabulary, or the key to a table."""
_LIKE_A_KEY = re.compile(r"(?=.*\d)(?![/.])[\w.=+/-]{20,}")
_LIKE_A_TOKEN = re.compile(r"(?![/.])[\w.=+/-]{12,}")
_IN_A_QUERY = re.compile(r"(?<=[?&])([\w-]+)=([^&\s\"'{}]+)")
_IN_TEXT = re.compile(r"(?<=://)[^/\s@{}]+(?=@)|\bhf_[A-Za-z0-9]{30,}")
_MIN_SEARCHED_LENGTH = 6
"""A shorter secret is hidden in its own place only, since it may be part of any text."""

_seen: set[str] = set()


def _is_secret(name: str, value: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    if _SURE_NAME.fullmatch(name):
        return True
    shape = _LIKE_A_TOKEN if name in ("token", "key") else _LIKE_A_KEY
    return bool(_DOUBTFUL_NAME.fullmatch(name) and shape.fullmatch(value))


def _from_environment() -> list[str]:
    return [
        value
        for name, value in os.environ.items()
        if len(value) >= 2 * _MIN_SEARCHED_LENGTH and value[0] not in "/~"
        if name.endswith("TOKEN") or _is_secret(name, value)
    ]


def _query(found: re.Match[str]) -> str:
    name = found[1].lower()
    signs = name in ("token", "key", "sig") or name.endswith("signature")
    return f"{found[1]}={HIDDEN}" if signs or _is_secret(found[1], found[2]) else found[0]


def scrub(text: str) -> str:
    """Also hides the environment's keys, and any that `redact` has met in a config."""
    for secret in [*_seen, *_from_environment()]:
        text = text.replace(secret, HIDDEN)
    return _IN_TEXT.sub(HIDDEN, _IN_A_QUERY.sub(_query, text))


def redact(value: Any, name: str = "") -> Any:
    """A config as it may be stored."""
    if isinstance(value, dict):
        return {key: redact(each, key) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [redact(each, name) for each in value]
    if not isinstance(value, str):
        return value
    if not _is_secret(name, value):
        return scrub(value)
    if len(value) >= _MIN_SEARCHED_LENGTH:
        _seen.add(value)
    return HIDDEN
