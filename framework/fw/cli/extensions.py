"""The modules by which plugins extend a command."""

import functools
import sys
from importlib import metadata
from types import ModuleType

from fw.base.errors import summarize


@functools.cache
def extensions(group: str) -> list[ModuleType]:
    modules = []
    for point in metadata.entry_points(group=group):
        try:
            modules.append(point.load())
        except Exception as error:  # a broken plugin must not stop a command that does not need it
            print(f"{point.value} failed to load: {summarize(error)}", file=sys.stderr)
    return modules
