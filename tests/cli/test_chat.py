import io
import json
from pathlib import Path

import pytest
import torch
import transformers

import fw
from fw.api.chatting import Conversation
from fw.cli import main
from fw.core import Runtime
from tests.data.datasets.chats import chat_model, experiment, read, said, write
from tests.support.helpers import load_plain, model_config, train

GREEDY = {"name": "greedy", "max_new_tokens": 6}
ASKED = said("q1", system="Be brief.")


@pytest.fixture
def run():
    return train(experiment(max_steps=40))


def test_an_export_has_the_masked_loss_and_the_greedy_reply_of_its_run(run):
    folder = fw.export(run, "out")
    network, tokenizer = load_plain(folder), transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, return_tensors="pt")
    reply = network.generate(**inputs, do_sample=False, max_new_tokens=6)[
        0, inputs["input_ids"].shape[1] :
    ]
    [ours] = fw.generate(run, ["q1"], GREEDY, system="Be brief.")
    assert ours["finished"] and tokenizer.decode(reply) == ours["output"] + "<|im_end|>"
    assert fw.generate(folder, [{"messages": ASKED}], GREEDY)[0]["output"] == ours["output"]

    ids = tokenizer.apply_chat_template(
        [*ASKED, {"role": "assistant", "content": "ab"}], return_tensors="pt"
    )["input_ids"]
    labels = torch.full_like(ids, -100)
    labels[0, -4:-1] = ids[0, -4:-1]
    file = write([[*ASKED, {"role": "assistant", "content": "ab"}]], "new.jsonl")
    for scored in (run, folder, fw.export(run, "own", format="fw")):
        assert fw.evaluate(scored, file)["val/loss"] == pytest.approx(
            network(ids, labels=labels).loss.item(), rel=1e-4
        )


def test_the_template_is_the_default_for_a_chat_run_and_is_never_skipped_silently(run, messages):
    folder = fw.export(run, "out")
    templated = fw.generate(run, ["q1"], GREEDY)
    assert fw.generate(folder, ["q1"], GREEDY) == templated
    [alpaca] = fw.generate(run, [{"instruction": "q1", "output": "old"}], GREEDY)
    assert (alpaca["original_output"], alpaca["output"]) == ("old", templated[0]["output"])
    assert "--chat applies it" not in messages.text
    load_plain(folder).save_pretrained("foreign")
    run.load_model().text.tokenizer.save_pretrained("foreign")
    assert fw.generate("foreign", ["q1"], GREEDY) == fw.generate(run, ["q1"], GREEDY, chat=False)
    assert "--chat applies it" in messages.text


def test_a_base_model_takes_another_tokenizers_template_and_an_export_carries_it():
    chat_model("gemma3").export(Path("instruct"))
    fw.build("model", model_config("llama")).export(Path("base"))
    model = {
        "name": "causal_lm",
        "pretrained": "base",
        "chat_template": "instruct",
        "adapter": "lora",
    }
    config = experiment() | {"model": model}
    run = train(config)
    Path("instruct").rename("gone")
    folder = fw.export(run, "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(said("a", "b"), return_tensors="pt")
    assert tokenizer.convert_ids_to_tokens(inputs["input_ids"][0, -2].item()) == "<end_of_turn>"
    [example] = read([said("a", "b")], ours := run.load_model())
    logits = load_plain(folder)(**inputs).logits[0, -4:-2]
    torch.testing.assert_close(ours(fw.Batch([example])), logits)


def test_a_chat_is_saved_as_training_data_and_drops_old_turns(run, monkeypatch, capsys):
    lines = ["forget", "/reset", *["q1"] * 4, "x" * 200, "/save talk.jsonl", "/help"]
    monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
    assert (
        main(
            [
                "chat",
                str(run.path),
                "--system",
                "Be brief.",
                "--max-length",
                "100",
                "--decoder",
                "greedy",
            ]
        )
        == 0
    )
    shown = capsys.readouterr().out
    assert (
        shown.count("The context is full") == 1 and "too long" in shown and "/persona" not in shown
    )
    saved = json.loads(Path("talk.jsonl").read_text())["messages"]
    assert saved[:2] == ASKED and len(saved) == 9
    assert saved[2]["content"] == fw.generate(run, [{"messages": ASKED}])[0]["output"]


def test_a_turn_reads_only_what_is_new():
    model, lengths = chat_model(), []
    model.network.register_forward_pre_hook(
        lambda _, __, inputs: lengths.append(inputs["input_ids"].shape[1]), with_kwargs=True
    )
    letters = set(model.text.tokenize(["abcdefgh"])[0])
    decoder = GREEDY | {"banned_tokens": [token for token in range(259) if token not in letters]}
    chat = Conversation(model, "Be brief.", decoder, None, 0, Runtime())
    chat.reply("hi", len)
    lengths.clear()
    chat.reply("so", len)
    assert lengths == [len("aE\nSuser\nsoE\nSassistant\n")] + [1] * 5


def test_mistakes(capsys):
    fw.build("model", model_config()).export(Path("plain"))
    for words, message in [
        (["chat", "plain"], "no chat template"),
        (["generate", "plain", "--prompt", "a", "--chat"], "no chat template"),
        (["eval", "plain"], "Give --data a file"),
        (["eval", "plain", "--data", "val.csv"], "has the columns question, answer"),
    ]:
        assert main(words) == 2 and message in capsys.readouterr().err
    table = "{name: 'table', path: 'val.csv', prompt: '{question}', target: '{answer}'}"
    assert main(["eval", "plain", "--data", table]) == 0 and "val/loss" in capsys.readouterr().out


def test_the_chat_starter_is_valid():
    assert main(["init", "--chat", "mine"]) == 0
    fw.Experiment.load("mine/experiment.jsonnet")
    assert (
        len(fw.build("dataset", {"name": "chat", "path": "mine/val.jsonl"}).examples(chat_model()))
        == 32
    )
