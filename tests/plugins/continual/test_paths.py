import math

import pytest
import torch
import transformers

import fw
from fw.data import Feed
from tests.plugins.continual.sequences import (
    begin,
    examples_of,
    fresh_model,
    learn,
    logits_of,
    run_stage,
    task,
)
from tests.support.helpers import gradients, load_plain, plain_logits, randomize


def test_a_gpt2_small_module_has_the_published_size():
    model = fresh_model(config={"model_type": "gpt2", "n_layer": 1, "n_positions": 16})
    assert begin(model, "a")["adapter_parameters"] == 149_088


def test_a_module_that_adds_nothing_leaves_plain_gpt2(tmp_path):
    plain, model = fresh_model(), fresh_model()
    begin(plain, "a", adapter=None)
    plain.export(tmp_path / "plain")
    begin(model, "a")
    for module in model.adapters.modules("task_a").values():
        torch.nn.init.zeros_(module.up.weight)
    expected = plain_logits(load_plain(tmp_path / "plain"), fw.Batch(examples_of(model, "a")))
    torch.testing.assert_close(logits_of(model, "a"), expected, atol=1e-4, rtol=1e-4)


def test_the_first_mix_and_its_entropy_count_modules_and_not_tasks():
    model = fresh_model()
    for name, choices in {"a": [], "b": [0, -1], "c": [0, 0]}.items():
        learn(model, name, choices)
    begin(model, "d")
    one_old, two_old = (logits.softmax(0).tolist() for logits in model.choices.values())
    assert one_old == pytest.approx([0.57444, 0.42556], abs=1e-5)
    assert two_old == pytest.approx([0.36485, 0.36485, 0.27029], abs=1e-5)
    assert model.entropy().item() == pytest.approx(0.68202 + 1.08934, abs=1e-5)


def test_the_newest_candidate_stays_last_past_ten_tasks():
    model = fresh_model()
    for number in range(11):
        learn(model, str(number), [-1, -1])
    begin(model, "11")
    assert model.candidates(0) == [str(number) for number in range(12)]
    assert model.choices["0"].tolist() == pytest.approx([0.15] * 11 + [-0.15])


def test_a_one_hot_mix_is_the_chosen_path_and_the_losers_go():
    model = fresh_model()
    learn(model, "a", [])
    begin(model, "b")
    randomize(model)
    model.choices["0"].data, model.choices["1"].data = 1e3 * torch.eye(2)
    mixed = logits_of(model, "b")
    assert run_stage(model, "choose_path")["new_modules"] == 1
    torch.testing.assert_close(logits_of(model, "b"), mixed)
    assert not torch.allclose(logits_of(model, "a"), mixed)
    assert model.task("b").path == ["a", "b"] and model.adapters.layers("task_b") == [1]
    assert not [name for name in model.state_dict() if "choices" in name]


def test_identical_candidates_make_the_choice_irrelevant_and_a_tie_goes_to_the_oldest():
    model = fresh_model()
    learn(model, "a", [])
    begin(randomize(model), "b", reuse_bias=0)
    for site, module in model.adapters.modules("task_b").items():
        module.load_state_dict(model.adapters.modules("task_a")[site].state_dict())
    model.choices["0"].data = torch.tensor([2.0, -1])
    torch.testing.assert_close(logits_of(model, "b"), logits_of(model, "a"), atol=1e-4, rtol=1e-4)
    run_stage(model, "choose_path")
    assert model.task("b").path == ["a", "a"] and model.adapters.names == ["task_a"]


@pytest.mark.parametrize(
    ("update", "expected"),
    [("all", {"0a", "1a", "1b"}), ("path", {"0a", "1b"}), ("new", {"1b"})],
)
def test_what_each_kind_of_update_trains(update, expected):
    model = fresh_model()
    learn(model, "a", [])
    learn(model, "b", [0, -1])
    model.update = update
    parts = [name.split(".") for name in model.default_trainable()]
    assert {each[3] + each[6].removeprefix("task_") for each in parts} == expected


def test_layers_before_the_first_never_get_a_module():
    model = fresh_model()
    for name in "ab":
        begin(model, name, first_layer=1, reuse_bias=-1)
        run_stage(model, "choose_path")
    assert [each.path for each in model.tasks] == [[None, "a"], [None, "b"]]
    assert {slot.layer for slot in model.adapters.slots.values()} == {1}


def test_the_loss_is_that_of_two_padded_passes(tmp_path):
    model = fresh_model()
    for name in "ab":
        begin(model, name, adapter=None)
    model.export(tmp_path / "plain")
    network = load_plain(tmp_path / "plain")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "plain")
    weights = torch.ones(len(tokenizer))
    weights[tokenizer.convert_tokens_to_ids("[ANS]")] = 5

    def cross_entropy(texts, unscored):
        ids = [[*tokenizer(text)["input_ids"], tokenizer.eos_token_id] for text in texts]
        labels = [[-100] * count + row[count:] for count, row in zip(unscored, ids, strict=True)]
        inputs = torch.tensor([row + [0] * (20 - len(row)) for row in ids])
        targets = torch.tensor([row + [-100] * (20 - len(row)) for row in labels])
        logits = network(inputs).logits[:, :-1].flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, targets[:, 1:].flatten(), weights)

    solving = cross_entropy(["ab?[ANS]x", "c?[ANS]long"], [4, 3])
    writing = cross_entropy(["[GEN_1]ab?[ANS]x", "[GEN_1]c?[ANS]long"], [1, 1])
    (tmp_path / "two.csv").write_text("c,a\nab,x\nc,long\n")
    table = {"name": "table", "path": "two.csv", "prompt": "{c}", "target": "{a}"}
    dataset = fw.build("dataset", {"name": "task", "task": "b", "data": table, "question": "?"})
    values = fw.build("objective", "task_likelihood")(model, fw.Batch(dataset.examples(model)))
    assert values["task_loss"].item() == pytest.approx(solving.item(), rel=1e-5)
    assert values["loss"].item() == pytest.approx((solving + 0.25 * writing).item(), rel=1e-5)


def test_uniform_logits_give_the_closed_form():
    model = fresh_model()
    begin(model, "a")
    for parameter in model.network.transformer.ln_f.parameters():
        torch.nn.init.zeros_(parameter)
    values = fw.build("objective", "task_likelihood")(model, fw.Batch(examples_of(model, "a")))
    assert values["loss"].item() == pytest.approx(1.25 * math.log(len(model.text.tokenizer)))


def test_splitting_a_batch_keeps_both_denominators():
    model, objective = fresh_model(), fw.build("objective", "task_likelihood")
    learn(model, "a", [])
    begin(model, "b")
    uneven = model.text.encode(["a long long context", "b", "cc"], ["x", "a long answer", "yz"])
    examples = [fw.Example(each.prompt, each.target, task="b") for each in uneven]

    def gradient(size):
        model.zero_grad()
        feed = Feed(examples=(), batch_size=3, micro_batch_size=size, weight=objective.weight)
        for batch in feed.split(examples):
            (objective(model, batch)["loss"] * batch.share).backward()
        return gradients(model)

    torch.testing.assert_close(gradient(1), gradient(3), atol=1e-4, rtol=1e-4)


def test_an_overlong_example_loses_the_end_of_its_context(tmp_path):
    model = fresh_model()
    rows = "".join(f"{'0123456789' * 7},{'y' * length}\n" for length in (3, 40, 70))
    (tmp_path / "long.csv").write_text(f"word,answer\n{rows}")
    data = task("up")["train"] | {"path": "long.csv"}
    config = {"name": "task", "task": "a", "data": data, "question": " ok?"}
    short, long, too_long = fw.build("dataset", config).examples(model)
    assert model.text.decode(short.prompt) == "0123456789" * 5 + "0 ok?[ANS]"
    assert (len(short), short.cut) == (60, 19)
    assert (len(long.prompt), len(long.target)) == (22, 41)  # the 64th position is for [GEN]
    assert (len(too_long.prompt), len(too_long.target)) == (31, 32)
    assert long.uncut_prompt == too_long.uncut_prompt == short.prompt


def test_data_of_an_unknown_task_or_of_none():
    model = fresh_model()
    learn(model, "hotel", [])
    learn(model, "tv", [-1, -1])
    with pytest.raises(fw.UserError, match=r'no task "hotle". Did you mean "hotel"'):
        logits_of(model, "hotle")
    with pytest.raises(fw.UserError, match=r"has the tasks hotel, tv\. Choose one"):
        model(fw.Batch(model.text.encode(["a"], ["b"])))
    with pytest.raises(fw.UserError, match="whose paths differ"):
        model(fw.Batch(examples_of(model, "hotel") + examples_of(model, "tv")))
    with pytest.raises(fw.UserError, match='a task "tv" already'):
        begin(model, "tv")


def test_batches_alternate_and_the_replayed_tasks_take_turns():
    sizes = {"new": 10, "a": 7, "b": 3}
    examples = [
        fw.Example([number], [0], task=name, extra={"replayed": name != "new"})
        for name, size in sizes.items()
        for number in range(size)
    ]
    feed = Feed(examples=examples, batch_size=4)
    scheduler = fw.build("data_scheduler", "alternate", feed)
    assert scheduler.steps_per_epoch == 6
    batches = [next(scheduler)[0].examples for _ in range(60)]
    assert all(len({each.task for each in batch}) == 1 for batch in batches)
    new, replayed = batches[::2], batches[1::2]
    assert list(map(len, new)) == list(map(len, replayed)) == [4, 4, 2] * 10
    turns = [batch[0].task for batch in replayed]
    assert {tuple(turns[n : n + 2]) for n in range(0, 30, 2)} == {("a", "b"), ("b", "a")}
    for name, size in sizes.items():
        drawn = [each.prompt[0] for batch in batches for each in batch if each.task == name]
        cycles = [drawn[start : start + size] for start in range(0, len(drawn) - size + 1, size)]
        assert all(sorted(cycle) == list(range(size)) for cycle in cycles)
        assert len(set(map(tuple, cycles))) > 1
