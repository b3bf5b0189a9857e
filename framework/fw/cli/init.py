"""Write a starter experiment with sample data."""

import argparse
import shlex
import shutil
from pathlib import Path

from fw.config import UserError

_STARTER = Path(__file__).with_name("starter")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")


def run(arguments: argparse.Namespace) -> None:
    folder: Path = arguments.folder
    files = sorted(_STARTER.iterdir())
    if folder.is_file():
        raise UserError(f"{folder} is a file. Name a folder.")
    if taken := [file.name for file in files if (folder / file.name).exists()]:
        raise UserError(f"{folder} already has {', '.join(taken)}. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copyfile(file, folder / file.name)
    config = shlex.quote(str(folder / "experiment.jsonnet"))
    print(f"Wrote {', '.join(file.name for file in files)} to {folder}. Next:")
    print(f"  fw check --config {config}\n  fw train --config {config} --logdir runs/")
