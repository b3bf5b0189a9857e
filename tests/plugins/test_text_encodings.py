import json
from pathlib import Path

import pytest

import fw
from fw_music.midi import Note, midi_bytes

TEXT = "soğuk güneş"  # in cp1254, these bytes are also valid cp1252
SCHEMA = {
    "db_id": "d",
    "table_names_original": ["t"],
    "table_names": ["t"],
    "column_names_original": [[0, "c"]],
    "column_names": [[0, TEXT]],
    "foreign_keys": [],
}
QUESTION = {"db_id": "d", "question": TEXT, "query": "select c from t"}
PARLAI = f"1 your persona: i bake.\n2 hi\tmy job is {TEXT}\n"


def as_json(row):
    return json.dumps([row], ensure_ascii=False)


@pytest.mark.parametrize(
    ("config", "content"),
    [
        ({"name": "rnnlg", "path": "f"}, as_json(["inform()", TEXT, "b"])),
        ({"name": "commongen", "concepts": "f", "sentences": "f"}, TEXT),
        ({"name": "commongen", "concepts": "f", "references": "f"}, TEXT),
        ({"name": "commongen", "table": "f"}, f"concepts,target\na b,{TEXT}\n"),
        ({"name": "cogs", "path": "f"}, f"{TEXT}\tx ( y )\tin_distribution\n"),
        ({"name": "overnight", "paths": ["f"]}, f"{TEXT}\tx ( y )\tblocks\n"),
        ({"name": "spider", "path": "f", "tables": "tables.json"}, as_json(QUESTION)),
        ({"name": "dialogues", "path": "f"}, PARLAI),
        ({"name": "dialogues", "path": "f"}, as_json({"persona": TEXT, "dialogue": [["a", "b"]]})),
        ({"name": "stand_in_actions", "path": "f"}, PARLAI),
        ({"name": "actions", "path": "f"}, f"action,history,response\nask,hi,{TEXT}\n"),
    ],
)
def test_a_data_set_asks_for_an_encoding_and_reads_it(config, content, caplog):
    Path("f").write_text(content, encoding="cp1254")
    Path("tables.json").write_text(as_json(SCHEMA), encoding="cp1254")
    with pytest.raises(fw.UserError, match=r":\d is not utf-8: .*encoding: 'cp1252'"):
        fw.build("dataset", config)
    dataset = fw.build("dataset", config | {"encoding": "cp1254"})
    assert TEXT in repr(vars(dataset))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_midi_index_has_an_encoding_and_a_midi_file_has_none():
    Path(f"{TEXT}.mid").write_bytes(midi_bytes([Note(0, 1, 60, 80)]))
    Path("index.csv").write_text(f"split,midi_filename\ntrain,{TEXT}.mid\n", encoding="cp1254")
    config = {"name": "midi", "encoding": "cp1254"}
    assert len(fw.build("dataset", config | {"path": "index.csv", "split": "train"}).pieces) == 1
    with pytest.raises(fw.UserError, match="only MAESTRO's CSV index"):
        fw.build("dataset", config | {"path": f"{TEXT}.mid"})
