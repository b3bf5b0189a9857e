import json
from pathlib import Path

import pytest

import fw
from tests.support.helpers import model_config, train


@pytest.mark.parametrize(
    ("letters", "data", "decoder", "limit"),
    [
        (20, {}, {}, 128),
        (159, {}, {}, 200),
        (159, {"max_length": 40}, {}, 200),
        (159, {}, {"max_new_tokens": 128}, 128),
    ],
)
def test_the_default_limit_covers_the_references(letters, data, decoder, limit):
    Path("rows.jsonl").write_text(json.dumps({"q": "go", "a": "x" * letters}))
    model = model_config()
    model["config"] = model["config"] | {"n_positions": 256}
    table = {"name": "table", "path": "rows.jsonl", "prompt": "{q}", "target": "{a}", **data}
    endless = {"min_new_tokens": 256, **decoder}
    stage = {"id": "score", "name": "evaluate"}
    stage["evaluators"] = [{"name": "reward", "reward": "length", "decoder": endless}]
    run = train({"device": "cpu", "model": model, "data": {"val": table}, "stages": [stage]})
    assert run.results["score"]["val/length"] == fw.evaluate(run)["val/length"] == limit
