"""Scoring generated turns: against the real reply, and against the action that was asked for."""

from collections.abc import Sequence

import attrs

import fw
from fw import UserError, register
from fw.config import suggest
from fw.core import Context
from fw.evaluation import DecodingEvaluator, mean_score
from fw_persona.actions import actions_in
from fw_persona.rules import Rule, chosen_rules


@register("evaluator", "replies")
class Replies(DecodingEvaluator):
    """ConvAI2's F1 of a generated reply, 0-100, averaged over the turns."""

    @property
    def scores(self) -> list[str]:
        return [f"{self.prefix}/f1"]

    def __call__(self, context: Context) -> dict[str, float]:
        # Turns that happen to share their context are still scored one by one.
        pairs = [(o.text, [real]) for o in self.outputs(context) for real in o.prompt.references]
        return {self.scores[0]: fw.build("metric", "token_f1")(*zip(*pairs, strict=True))}


@register("evaluator", "stand_in_following")
@attrs.frozen(kw_only=True)
class StandInFollowing(DecodingEvaluator):
    """The percentage of generated turns that match their action's keyword rule: a stand-in."""

    rules: Sequence[Rule] | None = None
    """The actions, each with the keywords that show it. By default they are the paper's eleven."""

    @property
    def scores(self) -> list[str]:
        return [f"{self.prefix}/stand_in_followed"]

    def dry_run(self, context: Context) -> None:
        super().dry_run(context)
        self._rules(context)

    def __call__(self, context: Context) -> dict[str, float]:
        rules, turns = self._rules(context), self.predict(context)
        followed = [rules[example.extra["action"]].matches(text) for example, text in turns]
        return {self.scores[0]: mean_score([100 * each for each in followed])}

    def _rules(self, context: Context) -> dict[str, Rule]:
        rules = {rule.action: rule for rule in chosen_rules(self.rules)}
        for action in actions_in(context.examples(self.data)):
            if action not in rules:
                raise UserError(f'no rule is for "{action}". {suggest(action, rules)}', ".rules")
        return rules
