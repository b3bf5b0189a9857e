"""What follows from GRPO's settings: its decoder, its evaluator, and what it refuses."""

from fw import Lazy, UserError
from fw.core import Algorithm, Decoder, Evaluator
from fw.train import Trainer


def check_trainer(trainer: Trainer) -> None:
    if trainer.objective.config != {"name": "likelihood"}:
        raise UserError("this algorithm has a loss of its own. Remove the objective.", ".objective")


def group_decoder(decoder: Lazy[Decoder], group_size: int) -> Lazy[Decoder]:
    if "num_samples" not in decoder.call.defaults:
        raise UserError(
            "a group needs a decoder that draws several samples. Use 'sample'.", ".decoder"
        )
    if decoder.config.get("num_samples", group_size) != group_size:
        raise UserError("group_size says how many. Remove it.", ".decoder.num_samples")
    return decoder.replace(num_samples=group_size)


def reward_evaluators(algorithm: Lazy[Algorithm], data: str) -> list[Evaluator]:
    """The training reward, on one sample of the training decoder for each prompt."""
    arguments = algorithm.call.arguments
    if not {"reward", "decoder"} <= arguments.keys():  # a subclass may fix them itself
        return []
    config = {
        "name": "reward",
        "data": data,
        "reward": arguments["reward"].config,
        "decoder": {k: v for k, v in arguments["decoder"].config.items() if k != "num_samples"},
        "cut_off_reward": arguments.get("cut_off_reward"),
    }
    return [Lazy[Evaluator]("evaluator", config, algorithm.place, algorithm.search).build()]
