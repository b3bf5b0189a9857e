from pathlib import Path

import fw
from fw_persona.formatter import CONTROL_TOKENS
from tests.support.helpers import FAMILIES, NO_DROPOUT, ROOT, tiny_model

SMOKE = ROOT / "experiments/persona/smoke.jsonnet"
END = "<|endoftext|>"
PARLAI = """\
1 your persona: i bake.
2 partner's persona: i sing.
3 hi\thello
4 any pets ?\tno , a job
5 so\tbye now
"""


def persona_model(family="gpt2", **settings):
    longer = {"max_position_embeddings": 256, "initializer_range": 0.2}
    config = FAMILIES[family] | NO_DROPOUT[family] | longer | settings
    config.pop("n_positions", None)
    model = tiny_model(family, config=config)
    model.add_tokens(CONTROL_TOKENS, std=0.5)
    return model


def read(content, file="d.txt", model=None, name="dialogues", **options):
    Path(file).write_text(content)
    dataset = fw.build("dataset", {"name": name, "path": file, **options})
    return dataset.examples(model or persona_model())


def shown(examples):
    """Each turn as its context and its target, with E for end-of-text."""
    text = persona_model().text
    return [
        tuple(text.decode(ids).replace(END, "E") for ids in (turn.prompt, turn.target))
        for example in examples
        for turn in text.turns(example)
    ]


def smoke(overrides=(), name=None, **args):
    return fw.Experiment.load(SMOKE, args or None, overrides, name)
