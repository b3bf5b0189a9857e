"""What a model is being built for, which its config does not say."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import attrs

RULES = 2
"""Raised when a config comes to give another model. A saved model is rebuilt by its own rules."""


@attrs.frozen(kw_only=True)
class Conditions:
    half_precision: bool = False
    """Whether it will compute in bf16 or fp16."""
    as_stored: bool = False
    """Whether weights that are stored in a half type stay so for now, whatever the precision."""
    is_dry_run: bool = False
    """Whether nothing will train, so that no weight need become fp32."""
    takes_step: bool = False
    """Whether a dry run takes one real step, and makes one evaluation."""
    weightless: bool = False
    """Whether only the shapes of its weights are wanted, on the device `meta`.

    Work then costs nothing, so a dry run tries the largest piece of it, for `fw estimate`.
    """
    profiles: bool = False
    """Whether a trainer profiles a few of its steps."""
    rules: int = RULES


_conditions = ContextVar("conditions", default=Conditions())  # noqa: B039 (it is frozen)


def conditions() -> Conditions:
    return _conditions.get()


@contextmanager
def building(**changes: Any) -> Iterator[None]:
    token = _conditions.set(attrs.evolve(conditions(), **changes))
    try:
        yield
    finally:
        _conditions.reset(token)
