"""Keyword rules that stand in for people's judgement of what a turn does."""

import re
from collections.abc import Sequence

import attrs

from fw import UserError


@attrs.frozen
class Rule:
    """A turn matches if it has a keyword as whole words; for an "ask" action, also a "?"."""

    action: str
    """The action, as the model is asked for it."""
    keywords: Sequence[str]
    """The words or phrases, of which a turn must have one."""

    def __attrs_post_init__(self) -> None:
        if not all(text.strip() for text in (self.action, *self.keywords)) or not self.keywords:
            raise UserError("a rule needs an action and at least one keyword, none of them blank.")

    def matches(self, turn: str) -> bool:
        if self.action.lower().split()[0] == "ask" and "?" not in turn:
            return False
        choices = "|".join(map(re.escape, self.keywords))
        return re.search(rf"(?<!\w)({choices})(?!\w)", turn, re.IGNORECASE) is not None


RULES = (
    Rule("ask about kids.", ("kids", "children")),
    Rule("ask about pets.", ("pet", "pets", "dog", "dogs", "cat", "cats")),
    Rule("talk about work.", ("work", "job", "for a living")),
    Rule("ask about marital status.", ("married", "single", "wife", "husband")),
    Rule("talk about travel.", ("travel", "traveling", "vacation")),
    Rule("ask about age and gender.", ("how old", "your age")),
    Rule("ask about hobbies.", ("hobby", "hobbies", "for fun")),
    Rule("ask about favorite food.", ("food", "eat")),
    Rule("talk about movies.", ("movie", "movies", "film", "films")),
    Rule("talk about music.", ("music", "band", "bands", "song", "songs")),
    Rule("talk about politics.", ("politics", "president", "vote", "democrat", "republican")),
)
"""The published actions, with our keywords."""


def chosen_rules(rules: Sequence[Rule] | None) -> Sequence[Rule]:
    if rules is not None and (not rules or len({rule.action for rule in rules}) < len(rules)):
        raise UserError("give one or more, each for an action of its own.", ".rules")
    return rules or RULES


def action_of(turn: str, rules: Sequence[Rule]) -> str | None:
    """If exactly one rule matches."""
    found = [rule.action for rule in rules if rule.matches(turn)]
    return found[0] if len(found) == 1 else None
