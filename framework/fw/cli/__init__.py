"""The `fw` command. Each command is a module with `add_arguments(parser)` and `run(arguments)`."""

from fw.cli.main import main
from fw.cli.options import (
    add_decoder,
    add_device,
    add_precision,
    add_saved_run,
    chosen_decoder,
    chosen_model,
    load_plugins,
)
from fw.cli.terminal import Terminal

__all__ = [
    "Terminal",
    "add_decoder",
    "add_device",
    "add_precision",
    "add_saved_run",
    "chosen_decoder",
    "chosen_model",
    "load_plugins",
    "main",
]
