import json
import string
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import fw
import fw.models
from fw.models.backbone.characters import missing_characters
from tests.support import toys  # noqa: F401
from tests.support.helpers import T5, assert_same_run, interrupt, train, trainer

TARGETS = ["if a<b:\n    c < 3\n\td", "{x}  <= y"]
NEW = ["\t", "\n", "<", "{", "}"]


def t5_experiment(stages, **model):
    pieces = [("<pad>", 0), ("</s>", 0), ("<unk>", 0), ("\u2581", -2), ("\u2581if", -2)]
    pieces += [(each, -3) for each in string.ascii_lowercase + string.digits + ":=()"]
    tokenizer = transformers.T5Tokenizer(vocab=pieces, extra_ids=0)
    sizes = T5 | {"vocab_size": len(tokenizer), "decoder_start_token_id": 0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**sizes)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained("base")
    tokenizer.save_pretrained("base")
    rows = [json.dumps({"q": "code [1]", "a": target}) for target in TARGETS]
    Path("code.jsonl").write_text("\n".join(rows))
    return {
        "device": "cpu",
        "model": {"name": "seq2seq_lm", "pretrained": "base", **model},
        "data": {
            "train": {"name": "table", "path": "code.jsonl", "prompt": "{q}", "target": "{a}"}
        },
        "stages": stages,
    }


def added(model):
    return [token for group in model.added_tokens.shape() for token in group["tokens"]]


def test_targets_come_back_whole_after_a_resume_and_from_each_export():
    config = t5_experiment([trainer(id="train", max_steps=4, batch_size=2)], adapter="lora")
    run = train(config)
    interrupt(config, 4, name="resumed")
    assert_same_run(train(config, "resumed"), run)
    model, untrained = run.load_model(), fw.load_model("base")
    assert added(model) == NEW
    plain = ["if a (b)\u00a0 = c", " if"]
    assert model.text.tokenize(plain) == untrained.text.tokenize(plain)
    untrained.add_characters(NEW)
    assert not untrained.added_tokens.rows("input").equal(model.added_tokens.rows("input"))
    examples = model.text.encode(["a", "b"], TARGETS)
    assert [model.text.decode(each.target[:-1]) for each in examples] == TARGETS
    for format in ("transformers", "peft"):
        folder = fw.export(run, format, format=format)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert tokenizer(TARGETS).input_ids == [list(each.target) for each in examples]
        assert fw.load_model(folder).text.encode(["a", "b"], TARGETS) == examples


def test_only_a_trainer_adds_them_and_it_must_train_them():
    scoring = {
        "id": "before",
        "name": "evaluate",
        "evaluators": [{"name": "loss", "data": "train"}],
    }
    run = train(t5_experiment([scoring, trainer(max_steps=1)]))
    assert added(run.load_model("before")) == [] and added(run.load_model()) == NEW
    with pytest.raises(fw.UserError, match=r"trainable: .* added_tokens"):
        train(t5_experiment([trainer(trainable=["decoder"])]), "frozen")


def test_an_unknown_token_that_the_model_wrote_needs_no_characters():
    decoder = {"name": "sample", "num_samples": 16, "max_new_tokens": 12}
    sampling = {"id": "sample", "name": "generate", "data": "train", "decoder": decoder}
    config = t5_experiment([sampling, trainer(data="sample", max_steps=1, trainable=["decoder"])])
    run = train(config)
    assert "<unk>" in (run.path / "stages/sample/outputs.jsonl").read_text()
    assert added(run.load_model()) == []
    text = fw.load_model("base").text
    typed = text.encode(["a"], [text.spellings.escape("a <unk> b")])
    assert missing_characters(text, typed) == ["<", ">"]


def test_a_student_takes_its_teachers_characters():
    train(t5_experiment([trainer(max_steps=1)]), "teacher")
    for teacher, expected in (
        ({"name": "seq2seq_lm", "pretrained": "base"}, []),
        ({"name": "saved", "run": "runs/teacher"}, NEW),
    ):
        stage = trainer(max_steps=1, objective={"name": "distill", "teacher": teacher})
        assert added(train(t5_experiment([stage]), teacher["name"]).load_model()) == expected


def test_the_letters_of_an_unknown_word_do_not_become_tokens():
    words = tokenizers.models.WordLevel({"?": 0, "</s>": 1, "cat": 2}, unk_token="?")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    marks = {"unk_token": "?", "eos_token": "</s>"}
    text = fw.core.TextFormat(
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **marks)
    )
    assert missing_characters(text, text.encode(["cat"], [" act <"])) == ["<"]


def test_a_text_format_takes_berts_tokenizer():
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat"]
    transformers.BertTokenizer(vocab={w: n for n, w in enumerate(vocabulary)}).save_pretrained(
        "bert"
    )
    [example] = fw.models.text_format("bert").encode(["a"], [" cat"])
    assert example.tokens == (2, 5, 6, 3)
