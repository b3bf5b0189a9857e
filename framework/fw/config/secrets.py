"""Keeping tokens and keys out of whatever fw stores, prints or sends.

A stored config is read back, so only what is surely a secret is hidden in it: a pattern that
matched a prompt would change results. A message is only shown, so it is searched for more.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fw.base.errors import UserError

HIDDEN = "<hidden>"

_SURE_NAME = re.compile(
    r"(.*_)?(api_?key|secret|password|passwd|passphrase|credential|authorization|cookie)s?"
    r"|(.*_)?(auth|bearer|pwd|webhook(_url)?)"
    r"|(.*_)?(auth|access|api|hf|hub|bearer|secret|private|github|gitlab|openai|wandb|anthropic)"
    r"_(token|key)s?"
)
_DOUBTFUL_NAME = re.compile(r"(.*_)?(token|key)s?")
"""Mostly a token of a vocabulary, or the key to a table."""
_ADDRESS_NAME = re.compile(r"(.*_)?(url|uri|address|endpoint|host|server|proxy|webhook|dsn)(e?s)?")
_TEXT_NAME = re.compile(r"(.*_)?(prompt|target|prefix|suffix|template|text|question|domain)s?")
_TOKENS_NAME = re.compile(r"(.*_)?(tokens|stop|labels|pattern|marker)")
_MAPS_OF_NAMES = ("add", "data", "defaults", "load", "metrics")
"""Their keys are the user's own names, and a column or a data set may be called "password"."""
_LIKE_A_KEY = re.compile(r"(?=.*\d)(?![/.])[\w.=+/-]{20,}")
_LIKE_A_TOKEN = re.compile(r"(?![/.])[\w.=+/-]{12,}")
_ADDRESS = re.compile(r"[A-Za-z][\w+.-]*://\S+")
_IN_A_QUERY = re.compile(r"(?<=[?&])([\w-]+)=([^&\s\"'{}]+)")
_USER_AND_PASSWORD = re.compile(r"(?<=://)[^/\s{}]+(?=@)")
_WELL_KNOWN_TOKEN = re.compile(
    r"\b(hf_|gh[pousr]_|github_pat_|glpat-|gsk_|r8_|xai-|xox[a-z]-|wandb_v1_|sk[-_]|AIza)"
    r"(?=[\w-]{20})(?=[\w-]*[A-Z0-9])(?=[\w-]*[A-Za-z0-9]{16})[\w-]+"
    r"|\b(AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|\beyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]{10,}"  # a JSON Web Token
    r"|(?<=Bearer )(?=\S*\d)[\w.=+/-]{16,}"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=/api/webhooks/)[\w/-]+"
    r"|(?i:(?<=;password=)|(?<=;pwd=)|(?<=;accountkey=))[^;\s\"'{}]+"  # in a connection string
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]+-----END [A-Z ]*PRIVATE KEY-----",
    re.ASCII,
)
_ASSIGNMENT = re.compile(r"""([\w-]+)["']?\]?\s*(?::[\w .|]+=|[:=])\s*[bf]?(["'])([^"'\n]+)\2""")
_DEFAULT = re.compile(
    r"""(?:getenv|environ\.\w+)\(\s*["'](\w+)["'],\s*(?:default=)?(["'])([^"'\n]+)\2"""
)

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


def _names_secret(name: str) -> bool:
    return bool(_SURE_NAME.fullmatch(_snake_case(name).partition(".")[0]))


def _is_secret(name: str, value: str) -> bool:
    if (name, value) in _declared or _names_secret(name):
        return True
    name = _snake_case(name)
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
    return _WELL_KNOWN_TOKEN.sub(HIDDEN, _without_credentials(message, any_key=True))


def scrub_code(source: str) -> str:
    """As a message. Also hides each text that a secret's name is assigned, or has as a default."""

    def hide(found: re.Match[str]) -> str:
        name, quote, value = found.groups()
        hidden = found[0].removesuffix(value + quote) + HIDDEN + quote
        return hidden if _is_secret(name, value) else found[0]

    return scrub(_DEFAULT.sub(hide, _ASSIGNMENT.sub(hide, source)))


def map_texts(change: Callable[[str, Any], Any], value: Any, name: str = "") -> Any:
    """A config in which each string has gone through `change`, with the name of its key.

    Below a secret's key, that is the dotted path from there, and a long number counts as a string.
    """
    if isinstance(value, dict):
        return {key: map_texts(change, each, _name_of(key, name)) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(change, each, name) for each in value]
    is_pin = isinstance(value, int) and value >= 1000 and _names_secret(name)
    return change(name, value) if isinstance(value, str) or is_pin else value


def _name_of(key: str, parent: str) -> str:
    if _names_secret(parent):
        return f"{parent}.{key}"
    return (
        "text" if (parent in _MAPS_OF_NAMES and _names_secret(key)) or parent == "defaults" else key
    )


def redact(config: Any, name: str = "") -> Any:
    """A config as it may be stored."""

    def hide(name: str, given: object) -> str:
        if _is_secret(name, value := str(given)):
            if len(value) >= _MIN_SEARCHED_LENGTH:
                _seen.add(value)
            return HIDDEN
        if _ADDRESS.fullmatch(value) and not _TEXT_NAME.fullmatch(name := _snake_case(name)):
            value = _without_credentials(value, any_key=bool(_ADDRESS_NAME.fullmatch(name)))
        return _WELL_KNOWN_TOKEN.sub(HIDDEN, value)

    return map_texts(hide, config, name)


def stands_for(stored: Any, value: Any) -> bool:
    """Whether they are equal, but for what was hidden in either."""
    if isinstance(stored, dict) and isinstance(value, dict):
        same_keys = stored.keys() == value.keys()
        return same_keys and all(stands_for(stored[key], value[key]) for key in stored)
    if isinstance(stored, list) and isinstance(value, list):
        return len(stored) == len(value) and all(map(stands_for, stored, value))
    for hidden, other in ((stored, value), (value, stored)):
        if isinstance(hidden, str) and HIDDEN in hidden and isinstance(other, str | int):
            pattern = ".*".join(map(re.escape, hidden.split(HIDDEN)))
            if re.fullmatch(pattern, str(other), re.DOTALL):
                return True
    return bool(stored == value)


@contextmanager
def restoring_from(config: Any) -> Iterator[None]:
    """Inside, `restore` takes hidden values from this config."""
    token = _live_config.set(config)
    try:
        yield
    finally:
        _live_config.reset(token)


class _Missing(str):
    """A value that was stored without its secret. No component may be built with it."""


def restore(stored: Any) -> Any:
    """A stored config, with the secrets that the running experiment or the environment has."""
    known: set[tuple[str, Any]] = set()
    map_texts(lambda name, value: known.add((name, value)), _live_config.get())

    def reveal(name: str, value: Any) -> Any:
        if HIDDEN not in str(value):
            return value
        fitting = [live for key, live in known if key == name and stands_for(value, live)]
        if len(fitting) == 1:
            return fitting[0]
        if _TEXT_NAME.fullmatch(name) or (_TOKENS_NAME.fullmatch(name) and not _names_secret(name)):
            return value  # the user wrote it so
        return os.environ.get(_variable(name), _Missing(value))

    return map_texts(reveal, stored)


def refuse_missing(arguments: dict[str, Any]) -> None:
    def check(name: str, value: Any) -> None:
        if isinstance(value, _Missing):
            raise UserError(
                f'"{name}" was stored without its secret. Give its value in the environment '
                f"variable {_variable(name)}."
            )

    map_texts(check, arguments)


def _variable(name: str) -> str:
    return "FW_SECRET_" + re.sub(r"\W", "_", _snake_case(name)).upper()
