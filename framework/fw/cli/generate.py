"""Continue prompts with a run's model."""

import argparse
from pathlib import Path

import fw
from fw.cli import options
from fw.config.jsonnet import evaluate_value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_saved_run(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", action="append", metavar="TEXT", help="may be repeated")
    source.add_argument("--input", type=Path, metavar="FILE", help='JSON Lines with a "prompt"')
    parser.add_argument("--output", type=Path, metavar="FILE", help='the same, with "output" added')
    parser.add_argument(
        "--decoder",
        default="greedy",
        metavar="CODE",
        help="a name, or Jsonnet such as \"{name: 'sample', top_p: 0.9}\"; default: greedy",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch-size", type=int, default=64, metavar="N", help="sequences at once")
    options.add_task(parser)
    options.add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    decoder = evaluate_value(arguments.decoder, "--decoder")
    if not isinstance(decoder, str | dict):
        raise fw.UserError("expected a name or an object.", "--decoder")
    options.load_plugins(arguments)
    from fw.core.storage import to_json

    rows = fw.generate(
        arguments.folder,
        arguments.input or arguments.prompt,
        {"name": "greedy", **decoder} if isinstance(decoder, dict) else decoder,
        output=arguments.output,
        seed=arguments.seed,
        batch_size=arguments.batch_size,
        stage=arguments.stage,
        checkpoint=arguments.checkpoint,
        device=arguments.device,
        task=arguments.task,
    )
    if arguments.output:
        print(f"Wrote {len(rows)} outputs to {arguments.output}")
    else:
        print(*(to_json(row) if arguments.input else row["output"] for row in rows), sep="\n")
