import json
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fw
from fw.train.objectives.likelihood import Likelihood
from fw_persona.formatter import CONTROL_TOKENS, Formatter
from fw_persona.readers import read_dialogues
from fw_persona.rules import RULES, action_of
from tests.plugins.persona.dialogues import END, PARLAI, persona_model, read, shown
from tests.support.helpers import gradients, plain_logits, tiny_model

FIRST, SECOND = "<|p1|>i sing.E<|sep|><|start|>", "<|p2|>i bake.E<|sep|><|start|>"
EXPECTED = [
    (FIRST, "hiE"),
    (FIRST + "hiEhelloE", "any pets ?E"),
    (FIRST + "hiEhelloEany pets ?Eno , a jobE", "soE"),
    (SECOND + "hiE", "helloE"),
    (SECOND + "hiEhelloEany pets ?E", "no , a jobE"),
    (SECOND + "hiEhelloEany pets ?Eno , a jobEsoE", "bye nowE"),
]
PAIRS = [["hi", "hello"], ["any pets ?", "no , a job"], ["so", "bye now"]]


def messages(*pairs):
    return json.dumps({"messages": [{"role": role, "content": text} for role, text in pairs]})


@pytest.mark.parametrize("joined", [True, False])
def test_each_turn_sees_its_own_persona_and_the_turns_before_it(joined):
    examples = read(PARLAI, joined=joined)
    assert shown(examples) == EXPECTED
    assert len(examples) == (2 if joined else 6)


def test_every_format_gives_the_same_examples():
    candidates = PARLAI.replace("hello\n", "hello\t\tno|hello|yes\n").replace("\n", "\r\n")
    assert shown(read("\ufeff" + candidates)) == EXPECTED
    row = {"persona": ["i bake."], "dialogue": PAIRS}
    assert shown(read(json.dumps([row]), "d.json")) == EXPECTED[3:]
    assert shown(read(json.dumps(row | {"partner_persona": "i sing."}), "d.jsonl")) == EXPECTED
    turns = [turn for a, b in PAIRS for turn in (("user", a), ("assistant", b))]
    assert shown(read(messages(("system", "i bake."), *turns), "d.jsonl")) == EXPECTED[3:]


def test_after_silence_the_owner_speaks_first_and_can_also_be_second():
    row = {"persona": ["i sing."], "dialogue": [["__SILENCE__", "hi"], ["hello", "any pets ?"]]}
    assert shown(read(json.dumps([row]), "d.json", also_second=False)) == EXPECTED[:2]
    assert shown(read(json.dumps([row]), "d.json"))[2:] == [
        ("<|p2|>i sing.E<|sep|><|start|>helloE", "any pets ?E")
    ]
    opening = messages(("system", "i sing."), ("assistant", "hi"))
    assert shown(read(opening, "d.jsonl")) == EXPECTED[:1]


def test_too_long_a_context_loses_whole_old_turns_and_never_the_persona():
    assert shown(read(PARLAI, max_length=34))[-1] == (SECOND + "no , a jobEsoE", "bye nowE")
    assert shown(read(PARLAI, max_turns=3)) == [*EXPECTED[:2], EXPECTED[3]]
    with pytest.raises(fw.UserError, match=r"d\.txt:1: the persona .* over the limit of 20"):
        read(PARLAI, max_length=20)


def test_a_shuffled_persona_is_someone_elses():
    swapped = shown(read(PARLAI, shuffle_personas=True))
    assert swapped[0] == ("<|p1|>i bake.E<|sep|><|start|>", "hiE")
    assert [target for _, target in swapped] == [target for _, target in EXPECTED]


@pytest.mark.parametrize(
    ("content", "file", "message"),
    [
        ("1 your persona: a\nhi\tthere", "d.txt", "d.txt:2 does not start with a number"),
        ("1 your persona: a\n3 hi\tthere", "d.txt", "d.txt:2 is numbered 3, not 2"),
        ("1 your persona: a\n\n2 hi there", "d.txt", "d.txt:3 is neither"),
        ("1 your persona: a\n2 \tthere", "d.txt", "d.txt:2 has an empty turn"),
        ("1 a\tb\n2 your persona: a", "d.txt", "d.txt:2: a persona line"),
        ("1 a\tb\n2 __SILENCE__\tc", "d.txt", "d.txt:2 has __SILENCE__"),
        ("1 a\tb\n1 your persona: a", "d.txt", "d.txt:2 begins a dialogue that has no turns"),
        ("1 a\tb\n2 your persona:\ta", "d.txt", "d.txt:2: a persona line"),
        ("1 your persona: a\n2 a\tb\tc\td", "d.txt", "d.txt:2 has too many tabs"),
        ("1 a\tb", "d.txt", "no speaker in .* has a persona"),
        ('[{"dialogue": [["a", "b"], ["c"]]}]', "d.json", "d.json:1, row 1, pair 2 must be two"),
        ("\n" + messages(("user", "a"), ("user", "b")), "d.jsonl", "d.jsonl:2, message 2 has the"),
        ('{"messages": ["a"]}', "d.jsonl", "d.jsonl:1, message 1 must be"),
        ('{"turns": []}', "d.jsonl", "d.jsonl:1 needs one list"),
    ],
)
def test_a_malformed_dialogue_is_an_error_with_its_place(content, file, message):
    with pytest.raises(fw.UserError, match=message):
        read(content, file)


def test_the_name_of_a_control_token_in_a_file_is_ordinary_text():
    typed, model = " ".join([END, *CONTROL_TOKENS]), persona_model()
    [example] = read(f"1 your persona: <|act|>\n2 {END}\t{typed}", model=model)
    assert model.text.decode(example.target) == typed + END
    special = [token for token in example.prompt + example.target if token >= model.text.end]
    assert model.text.decode(special) == f"<|p2|>{END}<|sep|><|start|>{END}{END}"
    # Templates can still name them.
    assert len(model.text.tokenize(["<|act|>"])[0]) == 1


def test_a_model_without_the_tokens_is_told_how_to_get_them():
    with pytest.raises(fw.UserError, match="add_tokens"):
        read(PARLAI, model=tiny_model())


def test_tables_of_actions():
    expected = [
        ("<|act|> ask.<|p1|><|sep|><|start|>hiE[so]E", "why ?E"),
        ("<|act|> talk.<|p1|><|sep|><|start|>", "wellE"),
    ]
    for history in ("hi\n[so]", '[""hi"", ""[so]""]', "['hi', '[so]']"):
        table = f'action,history,response\nask.,"{history}",why ?\ntalk.,,well\n'
        assert shown(read(table, "a.csv", name="actions")) == expected
    with pytest.raises(fw.UserError, match=r"a\.csv:2 needs a text as its response"):
        read("action,history,response\nask.,hi,\n", "a.csv", name="actions")


def test_the_stand_in_takes_turns_that_one_rule_matches():
    assert shown(read(PARLAI, name="stand_in_actions")) == [
        ("<|act|> ask about pets.<|p1|><|sep|><|start|>hiEhelloE", "any pets ?E"),
        ("<|act|> talk about work.<|p1|><|sep|><|start|>hiEhelloEany pets ?E", "no , a jobE"),
    ]
    unmatched = ["i have a dog", "a category ?", "my job is music"]
    assert [action_of(turn, RULES) for turn in unmatched] == [None] * 3


def test_the_real_files_have_their_known_counts(real_data):
    valid = real_data / "personachat/valid_both_original_no_cands.txt"
    train = real_data / "personachat/En_persona_valid.json"
    dialogues = read_dialogues(valid)
    assert (len(dialogues), sum(len(each.turns) for each in dialogues)) == (1000, 15602)
    model = persona_model(max_position_embeddings=4096)
    for path, turns in [(valid, 15592), (train, 7307)]:
        config = {"name": "dialogues", "path": path, "also_second": False}
        examples = fw.build("dataset", config).examples(model)
        assert sum(1 + len(each.between) for each in examples) == turns
    found = Counter(action_of(t, RULES) for each in read_dialogues(train) for t in each.turns)
    counts = [60, 155, 938, 66, 126, 27, 179, 76, 132, 425, 11]
    assert [found[rule.action] for rule in RULES] == counts


@pytest.mark.parametrize("per", ["example", "token", "sequence"])
@pytest.mark.parametrize(("family", "limit"), [("gpt2", None), ("llama", 40)])
def test_one_sequence_for_a_speaker_has_exactly_the_loss_of_one_for_each_turn(per, family, limit):
    model = persona_model(family).double()
    content = PARLAI + "1 your persona: i ski.\n2 a\tthe only reply\n"
    joined, apart = (read(content, model=model, joined=j, max_length=limit) for j in (True, False))
    assert len(joined) < len(apart) == 7
    batch = fw.Batch(apart)
    nats = batch.token_losses(plain_logits(model.network, batch))
    turns = nats.split([len(each.target) for each in apart])
    means = [turn.mean() if per == "example" else turn.sum() for turn in turns]
    expected = nats.mean() if per == "token" else torch.stack(means).mean()
    expected.backward()
    wanted = gradients(model)
    for model.packed in (True, False):
        model.zero_grad()
        loss = Likelihood(per)(model, fw.Batch(joined))["loss"]
        loss.backward()
        torch.testing.assert_close(loss, expected, atol=1e-9, rtol=0)
        torch.testing.assert_close(gradients(model), wanted, atol=1e-6, rtol=0)


def test_joined_examples_stand_for_the_same_turns_at_any_limit():
    formatter = Formatter(persona_model())

    @given(st.lists(st.text("ab é", min_size=1, max_size=6), max_size=9), st.integers(20, 70))
    def holds(texts, limit):
        formatter.limit, turns = limit, formatter.turns(texts)
        arguments = formatter.persona_prefix(1, ["a"]), turns, range(1, len(turns), 2)
        joined = formatter.examples(*arguments, joined=True)
        expanded = [turn for each in joined for turn in formatter.text.turns(each)]
        assert expanded == formatter.examples(*arguments)
        assert all(len(each) <= limit for each in joined)

    holds()


def test_the_context_for_generating_does_not_depend_on_the_real_reply():
    model, prompts = persona_model(max_position_embeddings=64), set()
    for reply in ("a", "a reply that is much longer than that"):
        text = f"1 your persona: i\n2 one two three\tfour five six\n3 seven eight nine\t{reply}"
        last = read(text, model=model)[-1]
        prompts.add(last.uncut_prompt or model.text.turns(last)[-1].prompt)
    [prompt] = prompts
    assert 32 < len(prompt) <= 48
