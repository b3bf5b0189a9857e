"""The mean reward on held-out prompts."""

from collections.abc import Sequence
from itertools import chain
from statistics import fmean

import attrs

from fw.config import Lazy, register
from fw.core import Context, Example, Reward, write_lines
from fw.core.scores.example_scores import mean_score
from fw.data import micro_batches
from fw.evaluation.batch_decoding import Output, covering
from fw.evaluation.decoding_evaluators import DecodingEvaluator
from fw.evaluation.rewards.calling import CheckedReward


@register("evaluator", "reward")
@attrs.frozen(kw_only=True)
class RewardEvaluator(DecodingEvaluator):
    """Decodes each distinct prompt, and reports the outputs' mean `reward` and `length` in tokens.

    If several examples have one prompt, an output gets the mean of its rewards for them.
    An output that the length limit cuts off gets `cut_off_reward`, if that is given.
    """

    reward: Lazy[Reward]
    """What judges each output."""
    cut_off_reward: float | None = None
    """The reward of an output that the length limit cuts off. By default it is judged."""

    @property
    def scores(self) -> list[str]:
        return [f"{self.prefix}/reward", f"{self.prefix}/length"]

    def dry_run(self, context: Context) -> None:
        super().dry_run(context)
        if context.purpose != "estimate":
            model, examples = context.model, context.examples(self.data)
            reward = CheckedReward(self.reward, context.runtime.device)
            reward.check(examples)
            reward.check_room(examples, model, covering(self.decoder, model, examples))

    def __call__(self, context: Context) -> dict[str, float]:
        outputs, runtime = self.outputs(context), context.runtime
        reward = CheckedReward(self.reward, runtime.device, self.cut_off_reward)

        def rewards_of(some: Sequence[Output]) -> list[float]:
            answered = [self._answered(context, output) for output in some]
            repeated = [o for o, examples in zip(some, answered, strict=True) for _ in examples]
            texts, finished = [o.text for o in repeated], [o.finished for o in repeated]
            values = iter(reward(list(chain(*answered)), texts, finished))
            return [fmean([next(values) for _ in examples]) for examples in answered]

        rewards = list(
            chain(*runtime.share_out(rewards_of, micro_batches(outputs, self.batch_size)))
        )
        rows = [
            output.row() | {"references": output.prompt.references, "reward": value}
            for output, value in zip(outputs, rewards, strict=True)
        ]
        runtime.ranks.on_main(lambda: write_lines(self.file(context), rows))
        means = mean_score(rewards), mean_score([len(output.tokens) for output in outputs])
        return dict(zip(self.scores, means, strict=True))

    def _answered(self, context: Context, output: Output) -> list[Example]:
        examples, text = context.examples(self.data), context.model.text
        turns = (turn for row in output.prompt.rows for turn in text.turns(examples[row]))
        return [turn for turn in turns if turn.prompt_text == output.prompt.text]
