"""What the arguments mean that several built-in components of one kind share.

A component's own docstring goes first, if it describes the argument.
"""

SHARED: dict[str, dict[str, str]] = {
    "data_scheduler": {
        "outer_batches": "The number of outer batches in an episode.",
        "top_k": "A neighbour is drawn from among this many of the nearest examples.",
        "temperature": "The higher it is, the more evenly those neighbours are drawn.",
        "uniform": "The chance that an example gets a random partner in the place of a neighbour.",
        "normalize": "Whether K(x, y) is divided by the root of K(x, x) K(y, y).",
    },
    "dataset": {
        "path": "A file, a folder, a glob, or a list of those.",
        "prompt": "The template of what the model reads, such as `{question} =`.",
        "target": "The template of what the model learns to write, such as ` {answer}`.",
        "label": "The template of the class, the number or the tags, for a classifier or a tagger.",
        "pair": "The template of a second text, for a classifier of pairs.",
        "domain": "The template of the name that groups rows for meta-learning.",
        "weight": "A template or a number. An example of weight 2 counts as two copies would.",
        "keep": "The columns that go into each example's `extra`.",
        "defaults": "By column, the text for a row in which that column is absent or null.",
        "max_length": (
            "An example with more tokens is cut, with a warning. By default it is the model's "
            "limit."
        ),
        "max_turns": "Only this many of each dialogue's first turns are kept.",
        "limit": "Only this many of the first rows are kept, after any shuffling and skipping.",
        "skip": "This many of the first rows are left out, after any shuffling.",
        "shuffle_seed": "If it is given, the rows are shuffled with this seed first.",
        "format": "The files' format. By default their content and their names tell.",
        "quotes": "Whether double quotes enclose cells, or are text. By default the file tells.",
        "encoding": (
            "The files' text encoding, such as `cp1250`, if it is neither Unicode nor Windows-1252."
        ),
        "hub": "The name of a data set that the `datasets` library loads, in the place of files.",
        "split": "The split of that data set. By default it is `train`.",
        "subset": "The configuration of that data set, if it has several.",
        "revision": "The branch, tag or commit of that data set.",
        "stage": "The id of the stage that wrote the examples.",
        "run": "The run that has that stage. By default it is this one.",
    },
    "decoder": {
        "max_new_tokens": "An output is cut off after this many tokens.",
        "min_new_tokens": "End-of-text is banned until an output has this many tokens.",
        "banned_tokens": "Ids, or texts of one token each, that are never written.",
        "guide": "A component whose logits are added to the model's at each step.",
        "stop": "Texts that end an output, and are no part of it.",
        "repetition_penalty": (
            "Above 1, it lowers the tokens that the text already has, as in `transformers`."
        ),
        "log_probs": "Whether each output also gets the log-probabilities of its tokens.",
    },
    "evaluator": {
        "data": "The key of the data set to score.",
        "label": "What the scores' names begin with. By default it is the key of the data set.",
        "decoder": "How the outputs are found.",
        "batch_size": (
            "The number of sequences that are decoded together. Each beam and each sample is one."
        ),
        "metrics": "What compares the outputs with the targets.",
    },
    "lr_scheduler": {
        "warmup_steps": "The number of steps in which the rate rises from 0 to its peak.",
        "min_lr": "The floor of the decay, unless the peak itself is lower.",
        "max_lr": "The highest rate. By default it is the optimizer's.",
        "gamma": "The factor by which the rate is multiplied.",
        "power": "The exponent. With 1, the rate falls in a straight line.",
        "cycle_momentum": (
            "Whether the optimizer's momentum falls as the rate rises, and rises as it falls."
        ),
        "base_momentum": "The momentum at the highest rate.",
        "max_momentum": "The momentum at the lowest rate.",
        "metric": "The score to follow, which an evaluator must report.",
        "mode": "Whether a lower or a higher score is better. A loss or a perplexity needs none.",
        "factor": "Each cut multiplies the rate by this.",
        "patience": (
            "The rate is cut when more than this many evaluations in a row fail to improve."
        ),
    },
    "meta_learner": {
        "inner_lr": "The rate of the inner steps, which are plain SGD.",
        "inner_optimizer": "Another rule for the inner steps, in the place of `inner_lr`.",
        "inner_steps": "The number of inner steps on a batch.",
    },
    "model": {
        "pretrained": "The hub name or the folder of the model to start from.",
        "revision": "The branch, tag or commit of that model.",
        "config": (
            "Settings of `transformers` to change. Without `pretrained`, those of a fresh model."
        ),
        "tokenizer": (
            "The hub name or the folder of a tokenizer. By default it is the pretrained model's, "
            "or else bytes."
        ),
        "tokenizer_config": "Settings of the tokenizer, such as its languages.",
        "adapter": "If it is given, this adapter trains and the rest is frozen.",
        "fast_path": (
            "Whether a batch's examples may be joined into one row, which saves their padding."
        ),
        "prompt_prefix": "A text to put before every prompt that is not empty.",
        "dtype": "The type that frozen weights are held in.",
        "chat_template": "A Jinja file, or another tokenizer, that gives it a chat template.",
        "layers": "The number of layers of a fresh network.",
        "decoder_layers": "The number of the decoder's layers.",
        "width": "The size of the states in its fresh layers.",
        "heads": "The number of attention heads in each fresh layer.",
        "feed_forward": "The size of the hidden layer in each fresh feed-forward block.",
        "dropout": "The rate of dropout in its fresh layers.",
        "init_std": "The standard deviation of its first weights.",
    },
    "optimizer": {
        "lr": "The learning rate, which is the peak of any schedule.",
        "betas": "The decays of the running means of the gradient and of its square.",
        "eps": "It is added to a denominator, to keep an update finite.",
        "weight_decay": "How strongly the weights are pulled towards zero.",
        "decoupled_weight_decay": "Whether the decay shrinks the weights directly, as in AdamW.",
        "amsgrad": "Whether to divide by the largest mean of squares so far, as AMSGrad does.",
        "momentum": "The decay of the running sum or mean of the gradient.",
        "nesterov": "Whether the update looks one step ahead along the momentum.",
    },
}
