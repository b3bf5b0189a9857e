"""Write a checkpoint as a folder that plain transformers loads."""

import argparse
from pathlib import Path

import fw
from fw.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_saved_run(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--format",
        choices=["transformers", "peft", "fw"],
        default="transformers",
        help="transformers (default) merges LoRA; peft holds a LoRA alone; fw holds any model",
    )
    parser.add_argument(
        "--dtype",
        choices=["fp32", "bf16", "fp16"],
        help="default: fp32; a half type rounds what an adapter has learned",
    )


def run(arguments: argparse.Namespace) -> None:
    options.load_plugins(arguments)
    fw.export(
        arguments.folder,
        arguments.out,
        stage=arguments.stage,
        checkpoint=arguments.checkpoint,
        format=arguments.format,
        dtype=arguments.dtype,
    )
    print(f"Exported to {arguments.out}")
