"""The names that fw had in its first release. Any later one gives way to a user's own."""

from typing import Any

_PACKAGES = "fw fw_continual fw_dinado fw_gan fw_music fw_parsing fw_persona fw_posttrain"
_NAMES = {
    "adapter": "houlsby lora parallel pfeiffer",
    "algorithm": "adversarial decide_path meta supervised",
    "data_scheduler": (
        "alternate domain edit_distance length masked_blocks mix random sequential shuffle streams"
    ),
    "dataset": (
        "actions cogs commongen concat dialogues generated hub labelled midi overnight "
        "replayed rnnlg spider stand_in_actions table task text"
    ),
    "decoder": "beam greedy sample",
    "discriminator": "bert cnn",
    "evaluator": (
        "cogs generation loss oracle overnight replies samples spider stand_in_following"
    ),
    "guide": "model",
    "inner_optimizer": "adam sgd",
    "logger": "tensorboard wandb",
    "lr_scheduler": "constant cosine inverse_sqrt linear plateau polynomial",
    "meta_learner": "maml reptile",
    "metric": "bleu cider exact_match rouge self_bleu token_f1",
    "model": "causal_lm continual_lm dinado masked_lm parser saved seq2seq_lm transformer_xl",
    "objective": "dinado likelihood task_likelihood",
    "optimizer": "adafactor adam adamw lamb sgd",
    "oracle": "all_of any_of classifier concepts length not regex words",
    "stage": (
        "adapters add_tokens anchor begin_task choose_path evaluate generate label "
        "list_actions meta_trainer parser_vocabulary replay score_tasks steer store "
        "task_trainer trainer"
    ),
}

NAMES = {kind: frozenset(names.split()) for kind, names in _NAMES.items()}


def is_built_in(definition: Any) -> bool:
    return definition.__module__.partition(".")[0] in _PACKAGES.split()
