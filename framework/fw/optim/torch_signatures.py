"""Giving a function the signature of one of torch's classes, so that it can be registered."""

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

Arguments = Mapping[str, tuple[Any, str]]
"""By name, the annotation and the meaning of each argument that a config may give.

torch's annotations have no bounds, and its docstrings speak of epochs and tensors. A key such as
`rprop.lr` holds for one component alone.
"""


def with_signature(
    build: Callable[..., Any],
    torch_class: Callable[..., Any],
    name: str,
    summary: str,
    arguments: Arguments,
) -> Callable[..., Any]:
    """`build` is given the class, the kind's run-time argument, and a dict of all the settings."""
    first, *rest = inspect.signature(torch_class).parameters.values()
    kept, lines = [], [summary, "", "Args:"]
    for each in rest:
        if entry := arguments.get(f"{name}.{each.name}") or arguments.get(each.name):
            annotation, meaning = entry
            # `build` works out what may be null, even if torch requires it.
            default = None if type(None) in typing.get_args(annotation) else each.default
            kept.append(
                each.replace(kind=each.KEYWORD_ONLY, annotation=annotation, default=default)
            )
            lines.append(f"    {each.name}: {meaning}")

    def factory(runtime_argument: Any, **given: Any) -> Any:
        return build(torch_class, runtime_argument, {p.name: p.default for p in kept} | given)

    factory.__signature__ = inspect.Signature([first, *kept])  # type: ignore[attr-defined]
    factory.__module__, factory.__qualname__ = build.__module__, name
    factory.__doc__ = "\n".join(lines)
    return factory
