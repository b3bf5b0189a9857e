"""Continue prompts, or answer messages, with a model."""

import argparse
from pathlib import Path

import fw
from fw.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_saved_run(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", action="append", metavar="TEXT", help="may be repeated")
    source.add_argument(
        "--input", type=Path, metavar="FILE", help='rows with "prompt" or "messages"; or lines'
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help='JSON Lines, with "output" added'
    )
    parser.add_argument("--encoding", metavar="NAME", help="of the input, such as cp1250")
    options.add_chat(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system prompt; implies --chat")
    options.add_decoder(parser, {"name": "greedy"})
    parser.add_argument("--batch-size", type=int, default=64, metavar="N", help="sequences at once")
    options.add_task(parser)
    options.add_device(parser)
    options.add_precision(parser)


def run(arguments: argparse.Namespace) -> None:
    decoder = options.chosen_decoder(arguments)
    options.load_plugins(arguments)
    from fw.data.readers.values import as_json

    rows = fw.generate(
        arguments.folder,
        arguments.input or arguments.prompt,
        decoder,
        output=arguments.output,
        seed=arguments.seed,
        batch_size=arguments.batch_size,
        stage=arguments.stage,
        checkpoint=arguments.checkpoint,
        device=arguments.device,
        task=arguments.task,
        precision=arguments.precision,
        encoding=arguments.encoding,
        chat=arguments.chat,
        system=arguments.system,
    )
    if arguments.output:
        print(f"Wrote {len(rows)} outputs to {arguments.output}")
    else:
        print(
            *(
                as_json(row) if arguments.input or "log_probs" in row else row["output"]
                for row in rows
            ),
            sep="\n",
        )
