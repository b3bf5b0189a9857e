import json
from pathlib import Path

import pytest

import fw
from fw.data.datasets import token_cache
from tests.data.datasets.chats import chat_model, said
from tests.models import encoders
from tests.support.helpers import tiny_model

ASKED = said("Hi", "Hello", "A colour?")
RED, NO = ({"role": "assistant", "content": text} for text in ("Red", "No"))


def read(rows, model, **options):
    Path("pairs.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    config = {"name": "preferences", "path": "pairs.jsonl", **options}
    return fw.build("dataset", config).examples(model)


def sides(example):
    return [example.variants[side] for side in ("chosen", "rejected")]


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize("in_memory", [0, 100])
def test_templates_give_two_variants_with_one_prompt(family, in_memory, monkeypatch):
    monkeypatch.setattr(token_cache, "IN_MEMORY", in_memory)
    model, row = tiny_model(family), {"q": "2+2", "a": {"good": "4"}, "bad": 5, "w": 2, "id": 7}
    templates = {"prompt": "{q} =", "chosen": " {a.good}", "rejected": " {bad}"}
    [pair] = read([row], model, **templates, weight="{w}", keep=["id"], shuffle_seed=0)
    assert sides(pair) == model.text.encode(["2+2 ="] * 2, [" 4", " 5"])
    assert (pair.target_text, pair.weight, pair.extra) == (" 4", 2, {"id": 7})


def share_gpt(message):
    return {
        "from": {"user": "human", "assistant": "gpt"}[message["role"]],
        "value": message["content"],
    }


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "chosen": [RED], "rejected": [NO]},
        {"chosen": [*ASKED, RED], "rejected": [*ASKED, NO]},
        {"prompt": "A colour?", "chosen": [*ASKED, RED], "rejected": [*ASKED, NO]},
        {"prompt": ASKED, "chosen": "Red", "rejected": "No"},
        {
            "conversations": list(map(share_gpt, ASKED)),
            "chosen": share_gpt(RED),
            "rejected": share_gpt(NO),
        },
        {
            "instruction": "A colour?",
            "history": [["Hi", "Hello"]],
            "chosen": "Red",
            "rejected": "No",
        },
    ],
)
def test_conversations_get_the_tokens_of_the_chat_template(row):
    model = chat_model()
    render = model.text.tokenizer.apply_chat_template
    for side, reply in zip(sides(read([row], model)[0]), (RED, NO), strict=True):
        assert list(side.prompt) == render(ASKED, add_generation_prompt=True)["input_ids"]
        assert list(side.tokens) == render([*ASKED, reply])["input_ids"][:-1]  # a line break


def test_chat_makes_a_conversation_of_plain_texts():
    model, listed = chat_model(), {"prompt": said("Hi"), "chosen": [RED], "rejected": [NO]}
    listed["system"] = "Be brief."
    plain = {"system": "Be brief.", "question": "Hi", "chosen": "Red", "rejected": "No"}
    assert read([plain], model, prompt="{question}", chat=True) == read([listed], model)


def test_what_two_answers_begin_with_is_their_prompt_if_there_is_no_other():
    model = tiny_model()
    [pair] = read([{"chosen": "Q: a? yes", "rejected": "Q: a? no"}], model, prompt="")
    assert [model.text.decode(side.target[:-1]) for side in sides(pair)] == ["yes", "no"]


def test_cut_pairs_keep_one_prompt_and_identical_ones_are_counted(messages):
    rows = [
        {"prompt": "p" * 9, "chosen": "a", "rejected": "b" * 9},
        {"prompt": "p", "chosen": "same", "rejected": "same"},
        {"prompt": "p", "chosen": "x" * 20 + "a", "rejected": "x" * 20 + "b"},
    ]
    with pytest.raises(fw.UserError, match=r"1 of 3 pairs .* only beyond max_length.*jsonl:3"):
        read(rows, tiny_model(), max_length=12)
    cut, *_ = pairs = read(rows[:2], tiny_model(), max_length=12)
    assert len(pairs) == 2 and all(len(side) <= 12 for pair in pairs for side in sides(pair))
    assert sides(cut)[0].prompt == sides(cut)[1].prompt and cut.cut == 3 + 7
    assert "1 of 2 pairs have two identical answers" in messages.text


def test_a_long_conversation_loses_its_oldest_exchange():
    model = chat_model()
    [short] = read([{"prompt": ASKED[2:], "chosen": [RED], "rejected": [NO]}], model)
    [cut] = read(
        [{"prompt": ASKED, "chosen": [RED], "rejected": [NO]}], model, max_length=len(short)
    )
    assert [each.tokens for each in sides(cut)] == [each.tokens for each in sides(short)]
    assert cut.cut


def test_an_encoder_reads_a_pair_and_a_causal_classifier_one_text():
    row = {"prompt": "the cat", "chosen": " sat", "rejected": " ran"}
    for family, texts in (("bert", ["the cat", "sat"]), ("llama", ["the cat sat"])):
        model = encoders.built(
            "classifier", encoders.pretrained(family, folder=family), regression=True
        )
        chosen, _ = sides(read([row], model)[0])
        assert list(chosen.prompt) == model.text.tokenizer(*texts)["input_ids"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": " "}, "has an empty rejected answer"),
        ({"prompt": "a", "chosen": "b", "rejectd": "c"}, 'Did you mean "rejectd"'),
        ({"question": "a", "chosen": "b", "rejected": "c"}, 'has no column "prompt"'),
        ({"chosen": [*ASKED, RED], "rejected": [*ASKED[2:], NO]}, "differ before their last"),
        ({"chosen": ASKED, "rejected": [*ASKED, NO]}, "must end in the assistant's reply"),
        ({"chosen": [RED], "rejected": [NO]}, "A conversation needs messages"),
    ],
)
def test_a_faulty_row_is_named(row, message):
    with pytest.raises(fw.UserError, match=rf"pairs.jsonl:1.*{message}"):
        read([row], tiny_model())


def test_the_real_sharegpt_file_is_read_whole(real_data):
    config = {"name": "preferences", "path": str(real_data / "chat/dpo_en_demo.json")}
    pairs = fw.build("dataset", config).source.first
    assert (len(pairs), sum(pair.prompt[0]["role"] == "system" for pair in pairs)) == (300, 80)
