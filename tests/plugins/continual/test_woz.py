import json
from pathlib import Path

import pytest
import torch

import fw
from fw.core import Context
from fw_continual.woz import WozAccuracy
from tests.plugins.continual.sequences import begin, fresh_model, learn, run_stage
from tests.support.helpers import tiny_model


def turn(system, user, labels, goal):
    state = [{"slots": [[slot, value]], "act": "inform"} for slot, value in goal.items()]
    return {
        "system_transcript": system,
        "transcript": user,
        "turn_label": labels,
        "belief_state": [*state, {"slots": [["slot", "phone"]], "act": "request"}],
    }


DIALOGUES = [
    [
        turn(
            "",
            "thai, south",
            [["food", "thai"], ["area", "south"]],
            {"food": "thai", "area": "south"},
        ),
        turn("None.", "greek", [["food", "greek"]], {"food": "greek", "area": "south"}),
        turn("Yes.", "phone?", [["request", "phone"]], {"food": "greek", "area": "south"}),
    ],
    [turn("", "hello", [], {})],
]


def scores_for(outputs, path, monkeypatch, model):
    examples = fw.build("dataset", {"name": "woz", "path": str(path)}).examples(model)
    answers = list(zip(examples, outputs or [each.target_text for each in examples], strict=True))
    monkeypatch.setattr(WozAccuracy, "predict", lambda *_: answers)
    context = Context(model=model, examples=lambda key: examples, folder=Path())
    return examples, list(fw.build("evaluator", "woz")(context).values())


def test_the_joint_goal_carries_a_mistake_until_it_is_put_right(monkeypatch):
    Path("woz.json").write_text(json.dumps([{"dialogue": each} for each in DIALOGUES]))
    outputs = ["area: south; food: indian", "Food:  greek", "none", "none"]
    examples, scores = scores_for(outputs, "woz.json", monkeypatch, tiny_model())
    assert [each.prompt_text for each in examples[:2]] == [
        "user: thai, south",
        "system: None. user: greek",
    ]
    assert [each.target_text for each in examples[::3]] == [" area: south; food: thai", " none"]
    assert scores == pytest.approx([75, 50, 75])
    outputs = ["food: thai", "food: greek", "request: phone", "nonsense"]
    assert scores_for(outputs, "woz.json", monkeypatch, tiny_model())[1] == pytest.approx(
        [25, 50, 100]
    )


def test_a_fragment_that_informs_nothing_costs_only_its_own_turn(monkeypatch):
    Path("woz.json").write_text(json.dumps([{"dialogue": DIALOGUES[0]}]))
    outputs = ["area: south; food: thai; well", "food: greek;", "request: phone"]
    scores = scores_for(outputs, "woz.json", monkeypatch, tiny_model())[1]
    assert scores == pytest.approx([100, 200 / 3, 100])


def test_the_real_labels_add_up_to_the_real_belief_states(real_data, monkeypatch):
    model = tiny_model(config={"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 1})
    examples, scores = scores_for(None, real_data / "woz/woz_test_en.json", monkeypatch, model)
    assert len(examples) == 1646 and scores == pytest.approx([100, 100, 100])


def test_another_file_and_broken_dialogues_are_refused():
    Path("other.json").write_text(json.dumps([{"dialogue": DIALOGUES[1]}, {"dialogue": [{}]}]))
    with pytest.raises(fw.UserError, match=r"other.json.*2.* is no WOZ dialogue"):
        fw.build("dataset", {"name": "woz", "path": "other.json"})
    Path("woz.json").write_text(json.dumps([{"dialogue": each} for each in DIALOGUES]))
    model = tiny_model()
    examples = fw.build("dataset", {"name": "woz", "path": "woz.json"}).examples(model)
    context = Context(model=model, examples=lambda key: examples[::2], folder=Path())
    with pytest.raises(fw.UserError, match="whole dialogues"):
        fw.build("evaluator", "woz").dry_run(context)


def test_choosing_a_path_reports_the_mixing_weights():
    model = fresh_model()
    learn(model, "up", [])
    begin(model, "back", reuse_bias=0.15)
    model.choices["1"].data = torch.tensor([1.0, 3.0]).log()
    results = run_stage(model, "choose_path")
    expected = {"0/up": 0.57444, "0/back": 0.42556, "1/up": 0.25, "1/back": 0.75}
    found = {name: results[f"mixing/layer_{name}"] for name in expected}
    assert found == pytest.approx(expected, abs=1e-5)
