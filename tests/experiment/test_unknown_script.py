import json
from pathlib import Path

import pytest

import fw
from tests.models import encoders
from tests.plugins.parsing.databases import QUESTIONS, parser_config
from tests.support.helpers import train

CHINESE = "有多少宠物的体重比它大"


def rows_for(model, text, file):
    if model == "sql_parser":
        first = json.loads(Path(QUESTIONS["path"]).read_text())[0]
        Path(f"{file}.json").write_text(json.dumps([first | {"question": text}]))
        return QUESTIONS | {"path": f"{file}.json"}
    Path(f"{file}.csv").write_text(f"q,a\n{text},x\n{text} a,y\n", encoding="utf-8")
    answer = "label" if model == "classifier" else "target"
    return {"name": "table", "path": f"{file}.csv", "prompt": "{q}", answer: "{a}"}


@pytest.mark.parametrize("model", ["classifier", "parser", "sql_parser"])
def test_a_script_that_the_tokenizer_lacks_is_scored_but_not_trained_on(model):
    config = parser_config() if model == "sql_parser" else {"name": model}
    known, unknown = rows_for(model, "how many", "known"), rows_for(model, CHINESE, "unknown")
    vocabulary = [{"id": "words", "name": "parser_vocabulary"}] if model == "parser" else []
    experiment = {
        "model": config | {"pretrained": encoders.pretrained("bert")},
        "stages": [*vocabulary, {"id": "train", "name": "trainer", "max_steps": 1}],
    }
    assert train(experiment | {"data": {"train": known, "val": unknown}}).results["train"]
    with pytest.raises(fw.UserError, match=f"data.train: .*% of its tokens are unknown.*{CHINESE}"):
        train(experiment | {"data": {"train": unknown}}, "other")
