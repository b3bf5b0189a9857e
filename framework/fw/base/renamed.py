"""A method that has a plain name, and still answers to the one that it was released with."""

import inspect
from collections.abc import Callable
from typing import Any


def link_method_names(cls: type, name: str, old_name: str) -> None:
    """For `__init_subclass__`. A subclass may override either name, and so overrides both."""
    nearest = next(base for base in cls.__mro__ if {name, old_name} & vars(base).keys())
    for defined, other in [(name, old_name), (old_name, name)]:
        method = vars(nearest).get(defined)
        # A class from before the new name may use that for something else, such as an argument.
        is_free = other not in vars(nearest) and other not in inspect.get_annotations(cls)
        if not is_free or not inspect.isfunction(method):
            continue
        if defined == old_name or _takes_same_arguments(method, getattr(cls, old_name)):
            setattr(cls, other, method)


def _takes_same_arguments(first: Callable[..., Any], second: Callable[..., Any]) -> bool:
    return len(inspect.signature(first).parameters) == len(inspect.signature(second).parameters)
