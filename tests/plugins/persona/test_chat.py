import io
import json
import os
import pty
import select
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch

import fw
from fw.cli import main
from fw.core import wrap_model
from fw.models import StreamingDecoder
from fw_persona.conversation import Conversation
from fw_persona.formatter import CONTROL_TOKENS
from tests.plugins.persona.dialogues import END, PARLAI, persona_model, read, smoke
from tests.support.helpers import FW

SAMPLE = {"name": "sample", "max_new_tokens": 8}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return str(smoke().train(tmp_path_factory.mktemp("runs")).path)


@pytest.fixture
def chat(run, monkeypatch, capsys):
    def talk(*lines, flags=("--persona", "i bake."), status=0):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        assert main(["chat", run, *flags]) == status
        return capsys.readouterr()[bool(status)]

    return talk


@pytest.mark.parametrize("limit", [None, 34])
def test_the_chat_prompt_is_the_training_context(limit):
    model, history = persona_model(), ["hi", "hello", "any pets ?", "no , a job", "so"]
    chat = Conversation(model, ["i bake."], SAMPLE, limit)
    example = read(PARLAI, model=model, joined=False, max_length=limit)[-1]
    assert chat.prompt(history)[0] == example.prompt
    if limit is None:
        example = read(PARLAI, model=model, name="stand_in_actions")[0]
        assert chat.prompt(history[:2], "ask about pets.")[0] == example.prompt


@pytest.mark.parametrize(
    "make",
    [
        persona_model,
        lambda: persona_model("llama"),
        lambda: persona_model("llama", model_type="mistral", sliding_window=6),
        lambda: wrap_model(persona_model(), {"name": "dinado", "adapter": "lora"}),
        lambda: wrap_model(persona_model(), {"name": "dinado", "variant": "soft"}),
    ],
    ids=["gpt2", "llama", "sliding", "merge", "soft"],
)
def test_a_kept_cache_and_streaming_change_no_output(make):
    model, decoder = make(), fw.build("decoder", SAMPLE)
    streaming = StreamingDecoder(model, decoder)
    texts = ["one prompt", "one prompt and more", "one prompt and more", "one other", "z"]
    for seed, prompt in enumerate(model.text.encode_prompts(texts)):
        pieces = []
        text = streaming(prompt, seed, pieces.append)
        with torch.no_grad():
            [[expected]] = decoder(model, [prompt], [seed])
        assert "".join(pieces) == text == model.text.decode(expected).removesuffix(END)
        assert len(pieces) == len(expected)


def test_a_turn_reads_only_what_is_new():
    model, read_lengths = persona_model(), []
    model.network.register_forward_pre_hook(
        lambda _, __, inputs: read_lengths.append(inputs["input_ids"].shape[1]), with_kwargs=True
    )
    letters = set(model.text.tokenize(["abcdefgh"])[0])
    banned = [token for token in range(257) if token not in letters]
    chat = Conversation(model, ["i bake."], SAMPLE | {"banned_tokens": banned})
    chat.reply("hi", len)
    read_lengths.clear()
    chat.reply("so", len)
    assert read_lengths == [len("hEsoE")] + [1] * 7


def test_the_bot_writes_no_control_token_and_no_empty_turn():
    model = persona_model()
    liked = torch.tensor([model.text.end, *model.added_tokens.ids])
    model.network.lm_head.register_forward_hook(lambda *call: call[-1].index_fill(-1, liked, 99))
    reply = Conversation(model, ["a"], SAMPLE).reply("hi", len)
    assert len(reply) == 1
    assert not any(token in reply for token in CONTROL_TOKENS)


def test_a_saved_conversation_reads_back_as_training_data(chat):
    Path("facts.txt").write_text("i bake.\n\ni ski.\n")
    lines = ["forget me", "/reset", f"<|act|> {END}", "/save c.jsonl", "//x", "/save c.jsonl"]
    chat(*lines, flags=["--persona-file", "facts.txt"])
    saved = [each["content"] for each in json.loads(Path("c.jsonl").read_text())["messages"]]
    assert (saved[0], saved[1::2]) == ("i bake.\ni ski.", [f"<|act|> {END}", "/x"])
    assert len(read(Path("c.jsonl").read_text(), "c.jsonl", joined=False)) == 2
    assert "c.jsonl exists" in chat("hi", "/save c.jsonl")
    assert json.loads(Path("c.jsonl").read_text())["messages"][1]["content"] == saved[1]


def test_action_mode_asks_again_and_shares_the_history(chat):
    said = chat("hi", "/action", "99", "Talk about work", "2", "/persona", "so", "/save c.jsonl")
    assert "keyword stand-in" in said
    assert (said.count("That is no action"), said.count("bot> ")) == (1, 4)
    assert "Saved 8 turns" in said


def test_a_full_context_drops_old_turns_and_an_overlong_turn_is_refused(chat):
    said = chat(
        "x" * 200, *["hello there"] * 8, "/sav", "/save no/such/file.jsonl", "/save c.jsonl"
    )
    assert "too long for the model" in said
    assert said.count("The context is full") == 1
    assert 'Did you mean "/save"' in said
    assert "Cannot write no/such/file" in said
    assert "Saved 16 turns" in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs a persona"),
        (["--persona-file", "gone"], "--persona-file: there is no file"),
        (["--persona", "x" * 90], "over the limit"),
        (["--persona", "a", "--decoder", "beam"], "no beams"),
        (["--persona", "a", "--decoder", "{top_kk: 1}"], 'Did you mean "top_k"'),
        (["--persona", "a", "--mode", "action", "--stage", "persona"], "no actions are listed"),
    ],
)
def test_a_mistake_in_the_command_is_told_before_the_chat(chat, flags, message):
    assert message in chat(flags=flags, status=2)


@pytest.mark.slow
@pytest.mark.parametrize(("key", "status"), [(b"\x04", 0), (b"\x03", 128 + signal.SIGINT)])
def test_through_a_real_terminal(run, key, status):
    ours, theirs = pty.openpty()

    def take_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.login_tty(theirs)

    command = [*FW, "chat", run, "--persona", "i bake."]
    process = subprocess.Popen(command, preexec_fn=take_terminal, pass_fds=[theirs])

    def until(end):
        screen = b""
        while end not in screen:
            assert select.select([ours], [], [], 120)[0], screen
            screen += os.read(ours, 4096)
        return screen

    try:
        until(b"you> ")
        os.write(ours, "héllo <|act|>\n".encode())
        assert b"bot> " in until(b"you> ")
        os.write(ours, b"/save c.jsonl\n")
        until(b"you> ")
        # Python's input() misses a signal that comes after its prompt and before it waits.
        while psutil.Process(process.pid).status() == psutil.STATUS_RUNNING:
            time.sleep(0.01)
        os.write(ours, key)
        assert process.wait(60) == status
        assert b"Traceback" not in os.read(ours, 4096)
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
    assert json.loads(Path("c.jsonl").read_text())["messages"][1]["content"] == "héllo <|act|>"


def test_odd_file_names_lose_no_conversation(chat):
    said = chat("hi", "/save c.txt", "/save ~chat.jsonl", '/save "my chat.jsonl"')
    assert "end the name with .jsonl" in said
    assert Path("~chat.jsonl").read_text() == Path("my chat.jsonl").read_text() != ""


def test_the_persona_and_the_actions_are_read_in_the_given_encoding(chat):
    Path("facts.txt").write_text("soğuk güneş", encoding="cp1254")
    flags = ["--persona-file", "facts.txt", "--actions", "facts.txt", "--encoding", "cp1254"]
    assert "soğuk güneş" in chat("hi", "/save talk.jsonl", "/action", flags=flags)
    [persona, *_] = json.loads(Path("talk.jsonl").read_bytes())["messages"]
    assert persona["content"] == "soğuk güneş"
    assert "--encoding: unknown" in chat(flags=[*flags[:-1], "cp0"], status=2)


def corrections(path="corrections.jsonl"):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def test_a_corrected_turn_becomes_an_action_example_and_the_chat_goes_on_from_it(chat, run):
    Path("actions.txt").write_text("ask about pets.\ntalk about work.\n")
    flags = ["--persona", "i bake.", "--actions", "actions.txt"]
    lines = ["/correct early", "hi", "/correct i bake é", "talk about tea.", "/action", "1"]
    lines += ["/correct any pest ?", "/correct any pets ?", "/correct", "/save talk.jsonl"]
    shown = chat(*lines, flags=flags)
    assert "nothing to correct" in shown and "/correct takes a text" in shown
    assert corrections() == [
        {"action": "talk about tea.", "history": ["hi"], "response": "i bake é"},
        {"action": "ask about pets.", "history": ["hi", "i bake é"], "response": "any pets ?"},
    ]
    turns = [each["content"] for each in corrections("talk.jsonl")[0]["messages"][1:]]
    assert turns[:3] == ["hi", "i bake é", "any pets ?"] and len(turns) == 4
    chat("hello", "/correct no", "", "/correct yes", "2", flags=flags)
    assert [each["action"] for each in corrections()[2:]] == ["talk about work."]
    config = {"name": "actions", "path": "corrections.jsonl"}
    assert len(fw.build("dataset", config).examples(fw.load_model(run))) == 3


def test_only_a_correction_of_the_very_same_turn_replaces_one(chat):
    lines = ["hi", "/correct a", "grete.", "/correct a", "greet.", "/reset"]
    lines += ["hi", "/correct b", "greet.", "hi", "/correct c", "x" * 300]
    assert "over the limit" in chat(*lines)
    assert [(each["action"], each["response"]) for each in corrections()] == [
        ("greet.", "a"),
        ("greet.", "b"),
    ]


def test_a_correction_is_not_added_to_another_kind_of_file(chat):
    Path("other.jsonl").write_text('{"text": "mine"}')
    flags = ["--persona", "i bake.", "--corrections", "other.jsonl"]
    assert "something else" in chat("hi", "/correct no", "greet.", flags=flags)
    assert Path("other.jsonl").read_text() == '{"text": "mine"}'
