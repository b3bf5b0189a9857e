"""Label a file's rows with a run's classifier or tagger."""

import argparse
from pathlib import Path

import fw
from fw.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_saved_run(parser)
    parser.add_argument(
        "--input",
        type=Path,
        required=True,
        metavar="FILE",
        help="rows with the columns that training read, or a text a line",
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help='JSON Lines, with "label" and "score" added'
    )
    parser.add_argument("--prompt", metavar="TEMPLATE", help="for other columns, such as '{body}'")
    parser.add_argument("--pair", metavar="TEMPLATE", help="likewise, for the second text")
    parser.add_argument("--max-length", type=int, metavar="N", help="cut texts to this many tokens")
    parser.add_argument("--encoding", metavar="NAME", help="of the input, such as cp1252")
    parser.add_argument("--batch-size", type=int, default=64, metavar="N", help="rows at once")
    options.add_device(parser)
    options.add_precision(parser)


def run(arguments: argparse.Namespace) -> None:
    options.load_plugins(arguments)
    from fw.data.readers.values import as_json

    rows = fw.predict(
        arguments.folder,
        arguments.input,
        output=arguments.output,
        prompt=arguments.prompt,
        pair=arguments.pair,
        max_length=arguments.max_length,
        batch_size=arguments.batch_size,
        stage=arguments.stage,
        checkpoint=arguments.checkpoint,
        device=arguments.device,
        encoding=arguments.encoding,
        precision=arguments.precision,
    )
    if arguments.output:
        print(f"Wrote {len(rows)} rows to {arguments.output}")
    else:
        print(*map(as_json, rows), sep="\n")
