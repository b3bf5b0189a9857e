"""The comparisons that the methods' pages show."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs


@attrs.frozen(kw_only=True)
class Study:
    experiment: str
    """Its file in experiments/results/, without the extension."""
    page: str
    methods: Sequence[str]
    baselines: Sequence[str]
    """Each gets a table of differences."""
    scores: Mapping[str, str]
    """By their headings."""
    needs: Sequence[str] = ()
    arguments: str = "{}"
    seeds: str = "0,1,2"
    searches: Mapping[str, str] = attrs.field(factory=dict)
    """For some methods, separated by commas, the axis that is tried on the validation data."""


_STEERED = "end,prefixes,positives,grpo"
_STEERING: dict[str, Any] = {
    "experiment": "dinado",
    "page": "dinado",
    "methods": ["unsteered", "end", "prefixes", "positives", "grpo"],
    "baselines": ["unsteered", "positives"],
    "scores": {
        "success": "after:val/success",
        "BLEU": "after:val/bleu",
        "held-out loss": "after:val/accepted_loss",
    },
    "needs": ["backbone"],
}

STUDIES = {
    "dinado_words": Study(
        **_STEERING,
        arguments="{oracle: 'words'}",
        searches={_STEERED: "args.rate=3e-5,1e-4,3e-4,1e-3"},
    ),
    "dinado_concepts": Study(
        **_STEERING,
        arguments="{oracle: 'concepts'}",
        searches={_STEERED: "args.rate=1e-4,3e-4"},
    ),
    "continual": Study(
        experiment="continual",
        page="continual",
        methods=["finetune", "adapter_lamol", "adapter_cl", "compositional"],
        baselines=["compositional"],
        scores={
            "mean": "hotel_score:mean",
            "backward transfer": "hotel_score:backward_transfer",
            "restaurant": "hotel_score:restaurant_test/rouge",
            "WOZ joint goal": "hotel_score:woz_test/joint_goal",
            "WOZ turn": "hotel_score:woz_test/turn",
            "hotel": "hotel_score:hotel_test/rouge",
            "adapter parameters": "hotel_score:adapter_parameters",
        },
        needs=["copying_backbone", "text_backbone"],
        searches={
            "adapter_lamol,adapter_cl,compositional": "args.rate=3e-3,8e-3",
            "finetune": "args.rate=5e-4,2e-3",
        },
    ),
    "persona": Study(
        experiment="persona",
        page="persona",
        methods=["sequential", "rehearsal"],
        baselines=["sequential"],
        scores={
            "perplexity before": "after_persona:val/perplexity",
            "perplexity": "after_action:val/perplexity",
            "F1": "after_action:replies/f1",
            "action followed": "after_action:requests/stand_in_followed",
        },
        needs=["backbone"],
        searches={"sequential,rehearsal": "args.rate=3e-4,1e-3,3e-3"},
    ),
    "gan": Study(
        experiment="gan",
        page="gan",
        methods=["start", "lower_temperature", "untrained_discriminator", "adversarial"],
        baselines=["start", "lower_temperature"],
        scores={
            "judge's accuracy": "last:scored/classifier_accuracy",
            "judge's log-likelihood": "last:scored/pseudo_log_likelihood",
            "self-BLEU-3": "last:scored/self_bleu_3",
            "loss": "last:scored/loss",
            "accuracy at best": "best:scored/classifier_accuracy",
            "log-likelihood at best": "best:scored/pseudo_log_likelihood",
        },
        needs=["judge"],
        searches={
            "untrained_discriminator,adversarial": "args.rate=3e-4,1e-3",
            "lower_temperature": "args.temperature=0.7,0.9",
        },
    ),
    "cogs": Study(
        experiment="cogs",
        page="meta-learning",
        methods=["no_inner_step", "second_order"],
        baselines=["no_inner_step"],
        scores={"test": "test:test/exact_match", "generalisation": "test:gen_sample/exact_match"},
        seeds="0,1,2,3,4",
    ),
    "spider": Study(
        experiment="spider",
        page="meta-learning",
        methods=["no_inner_step", "second_order"],
        baselines=["no_inner_step"],
        scores={"exact match": "test:dev/exact_match", "held-out loss": "train:val/loss"},
    ),
}
