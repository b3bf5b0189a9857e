"""Keeping tokens and keys out of whatever fw stores, prints or sends.

A stored config is read back, so only declared secrets and the credentials in an address are
hidden in it. A message is only shown, so it is also searched for whatever looks like a key.
"""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

log = logging.getLogger(__name__)

HIDDEN = "<hidden>"

_SURE_NAME = re.compile(
    r"(.*_)?(api_?key|secret|password|passwd|credential|authorization)s?"
    r"|(.*_)?(auth|access|api|hf|hub|bearer|secret|private|github|gitlab|openai|wandb|anthropic)"
    r"_(token|key)s?"
)
_DOUBTFUL_NAME = re.compile(r"(.*_)?(token|key)s?")
"""Mostly a token of a vocabulary, or the key to a table."""
_ADDRESS_NAME = re.compile(r"(.*_)?(url|uri|address|endpoint|host|server|proxy|webhook|dsn)(e?s)?")
_TEXT_NAME = re.compile(r"(.*_)?(prompt|target|prefix|suffix|template|text|question|domain)s?")
_LIKE_A_KEY = re.compile(r"(?=.*\d)(?![/.])[\w.=+/-]{20,}")
_LIKE_A_TOKEN = re.compile(r"(?![/.])[\w.=+/-]{12,}")
_ADDRESS = re.compile(r"[A-Za-z][\w+.-]*://\S+")
_IN_A_QUERY = re.compile(r"(?<=[?&])([\w-]+)=([^&\s\"'{}]+)")
_USER_AND_PASSWORD = re.compile(r"(?<=://)[^/\s{}]+(?=@)")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")

_MIN_SEARCHED_LENGTH = 6
"""A shorter secret is hidden in its own place only, since it may be part of any text."""

_seen: set[str] = set()
_declared: set[tuple[str, str]] = set()
_live_config: ContextVar[Any] = ContextVar("live_config", default=None)


def declare(name: str, value: str) -> None:
    """An argument of this name, annotated `Secret`, was given this value."""
    _declared.add((name, value))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()


def _is_secret(name: str, value: str) -> bool:
    if (name, value) in _declared or _SURE_NAME.fullmatch(name := _snake_case(name)):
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


def _without_credentials(text: str, any_key: bool) -> str:
    """With `any_key`, even a short `key=` or `token=` counts."""

    def hide(found: re.Match[str]) -> str:
        name = found[1].lower()
        signs = (
            name == "sig" or name.endswith("signature") or (any_key and name in ("token", "key"))
        )
        return f"{found[1]}={HIDDEN}" if signs or _is_secret(found[1], found[2]) else found[0]

    return _USER_AND_PASSWORD.sub(HIDDEN, _IN_A_QUERY.sub(hide, text))


def scrub(message: str) -> str:
    """Also hides the environment's keys, and any that `redact` has met in a config."""
    for secret in [*_seen, *_from_environment()]:
        message = message.replace(secret, HIDDEN)
    return _HUB_TOKEN.sub(HIDDEN, _without_credentials(message, any_key=True))


def map_texts(change: Callable[[str, str], str], value: Any, name: str = "") -> Any:
    """A config in which each string has gone through `change`, with the name of its key."""
    if isinstance(value, dict):
        # The keys of a table's `defaults` name columns, and a column may be called "password".
        return {
            key: map_texts(change, each, "text" if name == "defaults" else key)
            for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [map_texts(change, each, name) for each in value]
    return change(name, value) if isinstance(value, str) else value


def redact(config: Any, name: str = "") -> Any:
    """A config as it may be stored."""

    def hide(name: str, value: str) -> str:
        if _is_secret(name, value):
            if len(value) >= _MIN_SEARCHED_LENGTH:
                _seen.add(value)
            return HIDDEN
        if _ADDRESS.fullmatch(value) and not _TEXT_NAME.fullmatch(name := _snake_case(name)):
            return _without_credentials(value, any_key=bool(_ADDRESS_NAME.fullmatch(name)))
        return value

    return map_texts(hide, config, name)


def stands_for(stored: Any, value: Any) -> bool:
    """Whether they are equal, but for what was hidden in `stored`."""
    if isinstance(stored, dict) and isinstance(value, dict):
        same_keys = stored.keys() == value.keys()
        return same_keys and all(stands_for(stored[key], value[key]) for key in stored)
    if isinstance(stored, list) and isinstance(value, list):
        return len(stored) == len(value) and all(map(stands_for, stored, value))
    if isinstance(stored, str) and isinstance(value, str) and HIDDEN in stored:
        return bool(re.fullmatch(".*".join(map(re.escape, stored.split(HIDDEN))), value, re.DOTALL))
    return bool(stored == value)


@contextmanager
def restoring_from(config: Any) -> Iterator[None]:
    """Inside, `restore` takes hidden values from this config."""
    token = _live_config.set(config)
    try:
        yield
    finally:
        _live_config.reset(token)


def restore(stored: Any, place: str) -> Any:
    """A stored config that is about to be built. A value that stays hidden gets a warning."""
    known: set[tuple[str, str]] = set()

    def note(name: str, value: str) -> str:
        known.add((name, value))
        return value

    def reveal(name: str, value: str) -> str:
        if HIDDEN not in value:
            return value
        fitting = [live for key, live in known if key == name and stands_for(value, live)]
        if len(fitting) == 1:
            return fitting[0]
        log.warning(
            '%s: "%s" was stored without its secret, and so is "%s" here. '
            "A component that needs the secret should read it from the environment.",
            place,
            name,
            value,
        )
        return value

    map_texts(note, _live_config.get())
    return map_texts(reveal, stored)
