"""The `fw` command. Each command is a module with `add_arguments(parser)` and `run(arguments)`."""

from fw.cli.main import main

__all__ = ["main"]
