"""Keeping tokens and keys out of whatever fw stores, prints or sends."""

import os
import re
from typing import Any

HIDDEN = "<hidden>"

_SECRET_NAME = re.compile(
    r"(.*[_-])?(api[_-]?key|secret|password|credentials?|authorization)"
    r"|(.*[_-])?(auth|access|api|hf|hub|bearer|secret|private)[_-](token|key)",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(r"(.*_)?(TOKEN|KEY|SECRET|PASSWORD)")
_SECRET_TEXT = re.compile(
    r"(?P<user>://)[^/\s@]+(?=@)"
    r"|(?P<query>[?&][\w-]*(?i:token|key|sig|signature|credential|password|secret)=)[^&\s\"']+"
    r"|\bhf_[A-Za-z0-9]{30,}"
)
_SHORTEST = 12
"""Of a value that only may be secret, such as a `token`, which is mostly one of a vocabulary."""

_seen: set[str] = set()


def scrub(text: str) -> str:
    """Also hides the environment's keys, and any that `redact` has met in a config."""
    variables = (value for name, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(name))
    for secret in [*_seen, *(v for v in variables if len(v) >= _SHORTEST and v[0] not in "/~")]:
        text = text.replace(secret, HIDDEN)
    return _SECRET_TEXT.sub(lambda found: (found["user"] or found["query"] or "") + HIDDEN, text)


def redact(value: Any, name: str = "") -> Any:
    """A config as it may be stored."""
    if isinstance(value, dict):
        return {key: redact(each, key) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [redact(each) for each in value]
    if not isinstance(value, str):
        return value
    maybe = name in ("token", "key") and re.fullmatch(rf"[\w.=+/-]{{{_SHORTEST},}}", value)
    if not (maybe or _SECRET_NAME.fullmatch(name)):
        return scrub(value)
    if len(value) >= _SHORTEST // 2:
        _seen.add(value)
    return HIDDEN
