import json
from pathlib import Path

import pytest

import fw
from tests.support.helpers import GPT2


def test_a_plugins_rows_give_the_examples_of_a_table():
    requests = [["pay it", "bill"], ["what now", "oos"], ["wake me", "alarm"]]
    Path("data.json").write_text(json.dumps({"train": requests}))
    Path("domains.json").write_text(json.dumps({"bank": ["bill"], "home": ["alarm"]}))
    Path("x.csv").write_text("text,intent,domain\npay it,bill,bank\nwake me,alarm,home\n")
    clinc = {"name": "clinc150", "path": "data.json", "domains_path": "domains.json"}
    templates = {"prompt": "{text}", "label": "{intent}", "domain": "{domain}"}
    model = fw.build("model", {"name": "classifier", "config": GPT2, "labels": ["alarm", "bill"]})
    ours, table = (
        [(e.prompt, e.labels, e.domain) for e in fw.build("dataset", config).examples(model)]
        for config in (clinc, {"name": "table", "path": "x.csv", **templates})
    )
    assert ours == table and len(ours) == 2
    with pytest.raises(fw.UserError, match='Did you mean "bank"'):
        fw.build("dataset", clinc | {"domains": ["bnak"]})
