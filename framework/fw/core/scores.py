"""Whether a score should rise or fall."""

from typing import Literal

from fw.config import UserError

Mode = Literal["min", "max"]


def cost_sign(metric: str, mode: Mode | None, advice: str = "add mode: 'max' or 'min'") -> int:
    """What to multiply a score by so that lower is better. Only a loss may leave `mode` out."""
    if mode is None and not metric.endswith(("loss", "perplexity")):
        raise UserError(f'say whether "{metric}" should rise or fall: {advice}.')
    return -1 if mode == "max" else 1
