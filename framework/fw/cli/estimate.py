"""Tell how much memory each stage needs, without loading any weights."""

import argparse
import json
import math

from fw.cli import options
from fw.config import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_experiment(parser, device="cpu is the same as --gpus 0")
    parser.add_argument(
        "--gpus", type=int, metavar="N", help="0 for the CPU; default: as fw train would use here"
    )
    parser.add_argument(
        "--memory", type=float, metavar="GB", help="of one GPU, or of the machine for the CPU"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    gpus = arguments.gpus
    if gpus is not None and gpus < 0:
        raise UserError(f"expected 0 or more; got {gpus}.", "--gpus")
    if arguments.memory is not None and not 0 < arguments.memory < math.inf:
        raise UserError(f"expected a number above 0; got {arguments.memory}.", "--memory")
    if gpus and arguments.device == "cpu":
        raise UserError("it contradicts --device cpu. Remove one of them.", "--gpus")
    plan = options.load_experiment(arguments).plan
    from fw.core.runtime.devices import choose_device
    from fw.experiment.check.estimate import describe, estimate

    if gpus is None:
        gpus = int(plan.device.startswith("cuda") or choose_device(plan.device).type == "cuda")
    estimates = estimate(plan, gpus)
    sizes = {
        stage: {"device_bytes": each.device_bytes, "host_bytes": each.host_bytes}
        | ({"lower_bound": True} if each.is_lower_bound else {})
        for stage, each in estimates.items()
    }
    print(
        json.dumps(sizes) if arguments.json else describe(plan, estimates, gpus, arguments.memory)
    )
