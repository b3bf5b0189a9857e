import json
import re
from pathlib import Path

import pytest
import torch

import fw
import fw.testing
from fw_parsing.layers import Layout
from fw_parsing.parser import merge_scores
from fw_parsing.recurrent import LSTMDecoder
from tests.meta.learners import SENTENCES, parser_config, tiny_parser
from tests.support.helpers import ROOT, experiment, model_config, tiny_model, train
from tests.support.matrix import exhaustive

ENCODERS = ["transformer", "lstm", "bert"]
SMOKE = ROOT / "experiments" / "meta" / "smoke.jsonnet"


def examples_for(parser):
    return parser.text.encode(*zip(*SENTENCES, strict=True))


def test_a_words_probability_is_the_sum_over_the_ways_to_write_it():
    torch.manual_seed(0)
    generate, copy = 5 * torch.randn(1, 3), 5 * torch.randn(1, 4)
    ways = torch.cat([generate, copy], 1).softmax(1)[0]
    merged = merge_scores(generate, copy, torch.tensor([[3, 2, 3, 6]])).softmax(1)[0]
    expected = [ways[0], ways[1], ways[2] + ways[4], ways[3] + ways[5], 0, 0, ways[6]]
    torch.testing.assert_close(merged, torch.tensor(expected))


@pytest.mark.parametrize("encoder", ENCODERS)
def test_targets_decode_to_their_text_even_with_unseen_words(encoder):
    parser = tiny_parser(encoder)
    for each in examples_for(parser):
        assert parser.text.decode(each.target[:-1], each.prompt_text) == each.target_text
        assert parser.text.decode(each.prompt[:-1], each.prompt_text) == each.prompt_text


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("decoder", ["transformer", "lstm"])
@pytest.mark.parametrize("encoder", ENCODERS)
def test_a_batch_and_cached_decoding_give_what_each_example_gives_alone(encoder, decoder, copy):
    parser = tiny_parser(encoder, decoder=decoder, copy=copy).double().eval()
    examples = examples_for(parser)
    alone = [fw.Batch([each]) for each in examples]
    expected = [batch.token_losses(parser(batch)) for batch in alone]
    together = fw.Batch(examples)
    torch.testing.assert_close(together.token_losses(parser(together)), torch.cat(expected))

    continuation, rows = parser.begin([each.prompt for each in examples]), list(range(5))
    for position in range(10):
        for logits, row in zip(continuation.logits, rows, strict=True):
            loss = -logits.log_softmax(0)[examples[row].target[position]]
            torch.testing.assert_close(loss, expected[row][position])
        kept = [n for n, row in enumerate(rows) if len(examples[row].target) > position + 1][::-1]
        rows = [rows[n] for n in kept]
        tokens = [examples[row].target[position] for row in rows]
        continuation.advance(torch.tensor(tokens), torch.tensor(kept))


def test_the_lstm_decoder_is_torchs_lstm_with_attention_and_input_feeding():
    torch.manual_seed(0)
    decoder, cell = LSTMDecoder(4, 1, 0), torch.nn.LSTMCell(8, 4)
    words, memory = torch.randn(5, 4), torch.randn(3, 4)
    gates = torch.arange(16).view(4, 4)[[0, 1, 3, 2]].flatten()  # torch has the candidate third
    fed, recurrent = decoder.gates[0].weight[gates].chunk(2, 1)
    cell.load_state_dict(
        {
            "weight_ih": torch.cat([decoder.word_gates.weight[gates], fed], 1),
            "weight_hh": recurrent,
            "bias_ih": decoder.gates[0].bias[gates],
            "bias_hh": torch.zeros(16),
        }
    )
    start = decoder.start(memory.mean(0))
    state, outputs = (start.tanh(), start), [torch.zeros(4)]
    for word in words:
        state = cell(torch.cat([word, outputs[-1]]), state)
        scores = decoder.score((decoder.key(memory) + decoder.query(state[0])).tanh())[:, 0]
        outputs.append(decoder.output(torch.cat([scores.softmax(0) @ memory, state[0]])).tanh())
    found = decoder(words, Layout([5], words.device), memory[None], torch.ones(1, 3, dtype=bool))
    torch.testing.assert_close(found, torch.stack(outputs[1:]))


def test_a_parser_that_cannot_copy_writes_only_the_words_of_its_training_targets():
    Path("scan.txt").write_text("IN: say a OUT: a !\n\nIN: say b twice OUT: b b\n")
    data = {"name": "scan", "path": "scan.txt"}
    config = parsing_experiment({"train": data, "val": data}, "cogs", max_steps=40)
    config["model"] = parser_config("lstm", decoder="lstm", copy=False)
    run = train(config)
    assert run.results["train"]["val/exact_match"] == 100
    parser = run.load_model()
    [unseen] = parser.text.encode(["say c"], ["c a"])
    assert parser.text.unwritable(unseen) == ["c"]
    words = range(parser.begin([unseen.prompt]).logits.shape[1])
    assert parser.text.decode(words, "say c") == "<end> <unknown> ! a b"


def test_a_file_of_scan_is_not_scored_as_plain_text():
    Path("scan.txt").write_text("IN: jump OUT: I_JUMP\nIN: walk OUT: I_WALK\n")
    scan = {"name": "scan", "path": "scan.txt"}
    run = train(experiment(top={"data": {"train": scan, "val": scan}}, max_steps=1))
    for model in (run, fw.export(run, "exported")):
        with pytest.raises(fw.UserError, match='trained on the data set "scan"') as error:
            fw.evaluate(model, "scan.txt")
        offered = json.loads(error.value.message.split("'")[1])
        expected = fw.evaluate(run)["val/loss"]
        assert fw.evaluate(model, offered)["val/loss"] == pytest.approx(expected)


@pytest.mark.parametrize("line", ["IN: walk OUT:", "IN: walk OUT: I_WALKIN: run OUT: I_RUN"])
def test_a_line_that_is_not_scans_is_named(line):
    Path("scan.txt").write_text(f"IN: jump OUT: I_JUMP\n{line}\n")
    with pytest.raises(fw.UserError, match=r"scan.txt:2 is not of the form"):
        fw.build("dataset", {"name": "scan", "path": "scan.txt"})


@pytest.mark.parametrize(("task", "sizes"), [("scan", [655, 1045]), ("cogs", [1050, 1050])])
def test_settings_are_chosen_on_rows_that_are_not_reported(task, sizes, real_data):
    def prompts(split):
        config = fw.Experiment.load(SMOKE.with_stem("cpu"), args={"task": task, "split": split})
        data = fw.build("dataset", config.config["data"]["generalisation"])
        return [pair.prompt for pair in data.pairs]

    tuning, reported = prompts("tuning"), prompts("reported")
    assert [len(tuning), len(reported)] == sizes and set(tuning).isdisjoint(reported)


def test_a_word_that_cannot_be_written_is_reported(messages):
    report = fw.Experiment.load(SMOKE).check()
    assert "<unknown>" not in report and "cannot write" not in messages.text
    fw.Experiment.load(SMOKE, overrides={"stages.vocabulary.min_count": 1000}).check()
    assert re.search(r"data.val: the model cannot write \d+ of .* such as '\('", messages.text)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_other_models_are_asked_for_the_form_itself(family):
    model, path = tiny_model(family), write_tsv("one.tsv", ("Go .", "go ( x )", "primitive"))
    (example,) = fw.build("dataset", {"name": "cogs", "path": path}).examples(model)
    assert model.text.decode(example.target[:-1]).strip() == "go ( x )"
    assert model.text.decode(example.prompt).endswith(" =>") == (family == "gpt2")


@pytest.mark.slow
def test_t5s_missing_characters_become_tokens(messages):
    forms = ["( size ( string < ) 3 )", "( size ( string <= ) 3 )"]
    path = write_tsv("train.tsv", *(("small", form, "blocks") for form in forms))
    data = {"name": "overnight", "paths": [path]}
    model = model_config("t5", tokenizer="google-t5/t5-small")
    config = parsing_experiment({"train": data, "val": data}, "overnight", model)
    assert "string <= )" in fw.Experiment(config).check()
    assert "cannot write" not in messages.text

    model = fw.build("model", model)
    model.add_tokens([" <", " <="], special=False)
    examples = fw.build("dataset", data).examples(model)
    assert [model.text.decode(each.target[:-1]).split() for each in examples] == [
        form.split() for form in forms
    ]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_lstm_trains_in_mixed_precision(precision):
    def loss(precision):
        overrides = {"model.encoder": "lstm", "precision": precision, "stages.train.max_steps": 1}
        overrides["model.decoder"] = "lstm"
        run = fw.Experiment.load(SMOKE, overrides=overrides, name=precision).train("runs")
        return run.metrics[0]["train/loss"]

    assert loss(precision) == pytest.approx(loss("fp32"), rel=0.02)


def test_it_copies_words_that_it_has_never_seen():
    overrides = {"model.width": 32, "model.dropout": 0, "stages.train.max_steps": 150}
    overrides |= {f"stages.train.{key}_every_n": 150 for key in ("report", "eval", "save")}
    overrides |= {"stages.train.batch_size": 12, "stages.vocabulary.min_count": 5}
    run = fw.Experiment.load(SMOKE, args={"method": "supervised"}, overrides=overrides).train(".")
    (row,) = fw.generate(run, ["stop the zither and then start the oboe"])
    assert row["output"] == "then ( stop ( zither ) , start ( oboe ) )"


def parsing_experiment(dataset, evaluator, model=None, max_steps=60):
    stage = {
        "id": "train",
        "max_steps": max_steps,
        "optimizer": {"name": "adam", "lr": 0.02},
        "evaluators": [{"name": evaluator, "decoder": {"max_new_tokens": 12}}],
    }
    return {
        "device": "cpu",
        "model": model or parser_config(),
        "data": dataset,
        "stages": [*([] if model else [{"id": "vocabulary", "name": "parser_vocabulary"}]), stage],
    }


def write_tsv(name, *rows):
    Path(name).write_text("".join("\t".join(row) + "\n" for row in rows))
    return name


def test_a_header_on_a_cogs_file_is_no_example(messages):
    rows = [("shark", "LAMBDA", "primitive"), ("A cat ran .", "run ( cat )", "in_distribution")]
    plain, headed = write_tsv("a.tsv", *rows), write_tsv("b.tsv", ("in", "out", "type"), *rows)
    read = [fw.build("dataset", {"name": "cogs", "path": path}).pairs for path in (plain, headed)]
    assert len(read[0]) == len(read[1]) == 2 and "b.tsv:1 looks like a header" in messages.text


def test_cogs_is_scored_by_case():
    ran, ate = ("A cat ran .", "run ( cat )"), ("A dog ate .", "eat ( dog )")
    seen = write_tsv("train.tsv", (*ran, "in_distribution"), (*ate, "primitive"))
    other = write_tsv(
        "gen.tsv",
        (*ran, "in_distribution"),
        (*ran, "pp_recursion"),
        (*ate, "active_to_passive"),
        (ate[0], "eat ( dog ) ;", "subj_to_obj_common"),
    )
    data = {"train": {"name": "cogs", "path": seen}, "val": {"name": "cogs", "path": other}}
    assert train(parsing_experiment(data, "cogs")).results["train"] == {
        "step": 60,
        "val/exact_match": 75,
        "val/exact_match/structural": 100,
        "val/exact_match/lexical": 50,
        "val/exact_match/case/pp_recursion": 100,
        "val/exact_match/case/active_to_passive": 100,
        "val/exact_match/case/subj_to_obj_common": 0,
    }


def test_overnight_is_scored_by_domain():
    blocks = write_tsv(
        "blocks.tsv",
        ("a block ", "( ! type block )", "overnight-blocks"),
        ("a block", "( !type block )", "overnight-blocks"),
    )
    housing = write_tsv(
        "housing.tsv", ("a flat", "( flat )", "overnight-housing"), ("a flat", "(", "housing")
    )
    both = {"name": "overnight", "paths": [blocks, housing]}
    data = {"train": both | {"limit": 1}, "val": both | {"skip": 1}}
    scores = train(parsing_experiment(data, "overnight")).results["train"]
    assert [scores[f"val/exact_match{d}"] for d in ("", "/blocks", "/housing")] == [50, 100, 0]


def test_the_published_files_are_read_whole(real_data):
    def pairs(**config):
        return fw.build("dataset", config).pairs

    assert len(pairs(name="cogs", path=real_data / "cogs/train.tsv")) == 24155
    sample = pairs(name="cogs", path=real_data / "cogs/gen_samples.tsv")
    assert (len(sample), len({pair.extra["case"] for pair in sample})) == (2100, 21)
    scan = pairs(name="scan", path=real_data / "scan/tasks_train_mcd1.txt")
    assert (len(scan), len({word for pair in scan for word in pair.target.split()})) == (8365, 6)
    overnight = pairs(name="overnight", paths=list(real_data.glob("overnight/*_train.tsv")))
    assert (len(overnight), len({pair.domain for pair in overnight})) == (10942, 8)


def test_a_missing_or_misplaced_vocabulary_stage():
    data = {"train": {"name": "cogs", "path": write_tsv("train.tsv", ("a", "b", "primitive"))}}
    config = parsing_experiment(data | {"val": data["train"]}, "cogs")
    with pytest.raises(fw.UserError, match="no vocabulary yet"):
        train(config | {"stages": config["stages"][1:]})
    with pytest.raises(fw.UserError, match="this stage is for the model 'parser'"):
        train(config | {"model": model_config("t5")}, "t5")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoder", "decoder"), [("lstm", "lstm"), exhaustive("bert", "transformer")]
)
def test_the_other_layers_pass_every_check(encoder, decoder):
    model = parser_config(encoder, decoder=decoder)
    fw.testing.check(fw.Experiment.load(SMOKE, overrides={"model": model}))
