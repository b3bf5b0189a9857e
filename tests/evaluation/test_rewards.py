import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers

import fw
from fw.core.text.prompting import Prompting
from fw.evaluation import CheckedReward
from tests.models import encoders
from tests.support.helpers import FW, experiment, tiny_model, train, write_config


def example(target="", prompt="q", **extra):
    return fw.Example([0], [0], prompt, target, extra=extra, origin="rows.csv:2")


def rewards(config, texts, answered=None):
    reward = CheckedReward(fw.Lazy("reward", config), torch.device("cpu"))
    return reward([answered or example()] * len(texts), texts)


@fw.register("reward", "toy_mentions")
def mentions(examples, texts, bonus: float = 1.0):
    return [
        bonus * (each.extra["word"] in text) for each, text in zip(examples, texts, strict=True)
    ]


@fw.register("reward", "toy_inverse")
def inverse(examples, texts):
    return [1 / float(text) if text else None for text in texts]


def test_rules_and_their_weighted_sum():
    texts, regex = (
        [" Yes", "oh yes it is"],
        {"name": "regex", "pattern": "yes", "ignore_case": True},
    )
    assert rewards(regex, texts) == [1, 1] and rewards(regex | {"whole": True}, texts) == [1, 0]
    assert rewards("length", [*texts, "很好 ok"]) == [1, 4, 3]
    assert rewards({"name": "length", "target": 3}, texts) == [-2, -1]
    total = {"name": "sum", "rewards": [regex, "length"], "weights": [2, -0.5]}
    assert rewards(total, texts) == [1.5, 0]
    assert rewards({"name": "metric", "metric": "token_f1"}, texts, example(" yes")) == [100, 40]
    oracle = {"name": "oracle", "oracle": {"name": "words", "banned": ["oh"]}}
    assert rewards(oracle, texts) == [1, 0]


def test_a_function_is_a_reward_that_sees_kept_columns():
    config = {"name": "toy_mentions", "bonus": 3}
    assert rewards(config, ["a cat", "a dog"], example(word="cat")) == [3, 0]
    with pytest.raises(fw.UserError, match='Did you mean "bonus"'):
        fw.build("reward", {"name": "toy_mentions", "bonu": 3})


@pytest.mark.parametrize(
    ("text", "answer", "marker", "expected"),
    [
        ("So 3 + 4 = $1,200.00.", "#### 1200", None, 1),
        ("10-3", "3", None, 1),
        ("It is -3", "3", None, 0),
        ("A half: 1/2", "0.5", None, 1),
        ("It is 3", "1e3", None, 0),
        ("It is 1000", "1e3", None, 1),
        ("At 45", "3:45", None, 0),
        ("At 3:45", "3:45", None, 1),
        ("#### 7 of the 9", "so 2\n#### 7", "####", 1),
        ("7", "#### 7", "####", 0),
        ("none, 1/0", "7", None, 0),
        (r"It is $\frac{1}{2}$.", "2", None, 0),
        (r"It is $\frac{1}{2}$.", "0.5", None, 1),
        (r"#### \frac{1}{7}", "1", "####", 0),
        (r"It is 3\sqrt{5}", "5", None, 0),
        (r"\boxed{x + 1}", "1", None, 0),
        (r"So \boxed{1{,}200 \text{ cm}^2}, in 2 steps", "1200", None, 1),
        (r"So \(3 \times 4 = \textbf{12}\).", r"Thus $\boxed{12}$ of 20.", None, 1),
        (r"\boxed{90^\circ}", r"3 \times 30 #### 90", "\\boxed", 1),
        (r"It is $\boxed{\dfrac12}$.", r"\frac{1}{2}", "\\boxed{", 1),
        (r"It is $\frac{1}{2}$.", r"\frac{1}{2}", "\\boxed{", 0),
        ("It is 0.5.", r"\frac{1}{2}", None, 1),
        ("2", r"\frac{1}{2}", None, 0),
        (r"#### \sqrt{45} and so on", r"The answer is 3\sqrt{5}.", "####", 1),
        ("3", r"The answer is 3\sqrt{5}.", None, 0),
        (r"We get \[\pi \cdot 2\]", r"2\pi", None, 1),
        (r"\boxed{1 + x}", "x+1", None, 1),
        ("1", "x+1", None, 0),
        ("2", "(1, 2)", None, 0),
        ("no idea", r"\pi", None, 0),
    ],
)
def test_final_answers(text, answer, marker, expected):
    assert rewards({"name": "final_answer", "marker": marker}, [text], example(answer)) == [
        expected
    ]


def test_formulas_are_compared_outside_the_main_thread_too():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(rewards, "final_answer", ["0.5"], example(r"\frac12")).result() == [1]


def test_without_its_extra_a_formula_is_refused_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    reward = CheckedReward(fw.Lazy("reward", "final_answer"), torch.device("cpu"))
    reward.check([example(r"\boxed{5}"), example("1/2"), example("$1,200"), example("5 km")])
    with pytest.raises(fw.UserError, match=r"rows.csv:2.*extra \[math\]"):
        reward.check([example(r"\frac{1}{2}")])


def test_the_final_answer_check_gives_the_official_verdicts_on_gsm8k(real_data):
    lines = (real_data / "gsm8k/example_model_solutions.jsonl").read_text("utf-8").splitlines()
    rows, check = (
        list(map(json.loads, lines)),
        fw.build("reward", {"name": "final_answer", "marker": "A:"}),
    )
    counts = {
        "6b_finetuning": 286,
        "6b_verification": 515,
        "175b_finetuning": 458,
        "175b_verification": 742,
    }
    for name, count in counts.items():
        verdicts = check(
            [example(r["ground_truth"]) for r in rows], [r[name]["solution"] for r in rows]
        )
        assert verdicts == [row[name]["is_correct"] for row in rows] and sum(verdicts) == count


def test_a_reward_model_gives_the_outputs_of_transformers():
    auto = transformers.AutoModelForSequenceClassification
    for labels, options in ((1, {}), (2, {"label": "LABEL_1", "with_prompt": False})):
        folder = encoders.pretrained(auto=auto, folder=f"of-{labels}", num_labels=labels)
        config = {"name": "model", "model": {"name": "classifier", "pretrained": folder}, **options}
        texts = ["sat"] if options else ["the cat", "sat"]
        inputs = transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
        logits = auto.from_pretrained(folder)(**inputs).logits[0].detach()
        expected = float(logits.softmax(0)[1] if options else logits[0])
        assert rewards(config, [" sat"], example(prompt="the cat")) == [
            pytest.approx(expected, abs=1e-5)
        ]


def judge(**more):
    """The config of a reward whose model has 32 positions and a chat template."""
    auto = transformers.AutoModelForSequenceClassification
    folder = encoders.pretrained(auto=auto, num_labels=1, max_position_embeddings=32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = (
        "{{ tools | length if tools }} {% for m in messages %}{{ m.role[0] }} {{ m.content }} . "
        "{% endfor %}"
    )
    tokenizer.save_pretrained(folder)
    return {"name": "model", "model": {"name": "classifier", "pretrained": folder}, **more}


def plain_score(folder, *texts, **options):
    network = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    score = network(**tokenizer(*texts, return_tensors="pt", **options)).logits.item()
    return pytest.approx(score, abs=1e-6)


@pytest.mark.parametrize(
    ("trained", "is_chat", "texts"),
    [
        (Prompting(), True, "u cat . a sat ."),
        (Prompting(chat=True, data={"name": "preferences"}), False, "u cat . a sat ."),
        (Prompting(data={"name": "preferences"}), True, ["cat", "sat"]),
        (Prompting(data={"name": "table", "pair": "{b}"}), False, ["cat", "sat"]),
        (Prompting(data={"name": "table"}), False, ["cat sat"]),
    ],
)
def test_a_reward_model_reads_the_form_that_it_was_trained_on(trained, is_chat, texts):
    config = judge()
    reward, folder = fw.build("reward", config), config["model"]["pretrained"]
    reward.model.remember(trained)
    asked = {"prompt_messages": [{"role": "user", "content": "cat"}]} if is_chat else {}
    if isinstance(texts, str):
        expected = plain_score(folder, texts, add_special_tokens=False)
    else:
        expected = plain_score(folder, *texts)
    assert reward([example(prompt="cat", **asked)], [" sat"]) == [expected]


def test_each_turn_is_judged_as_a_conversation_with_its_tools():
    config = judge()
    folder = config["model"]["pretrained"]
    policy = tiny_model()
    policy.text.tokenizer.chat_template = (
        "{{ tools | length if tools }}"
        "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    )
    messages = [{"role": role, "content": "b"} for role in ["user", "assistant"] * 2]
    row = {"messages": messages, "tools": [{"type": "function", "function": {"name": "f"}}]}
    Path("chat.jsonl").write_text(json.dumps(row))
    [whole] = fw.build("dataset", {"name": "chat", "path": "chat.jsonl"}).examples(policy)
    assert fw.build("reward", config)(policy.text.turns(whole), ["cat", "cat"]) == [
        plain_score(folder, text, add_special_tokens=False)
        for text in ("1 u b . a cat .", "1 u b . a b . u b . a cat .")
    ]


def test_a_reward_model_cuts_an_answer_only_if_it_is_asked_to():
    with pytest.raises(
        fw.UserError, match=r"rows.csv:2.*32 tokens, and this has 2 more.*max_length"
    ):
        rewards(judge(), ["cat " * 30])
    config = judge(max_length=8)
    folder = config["model"]["pretrained"]
    expected = plain_score(folder, "q", "cat " * 30, truncation=True, max_length=8)
    assert rewards(config, ["cat " * 30]) == [expected]


def test_answers_that_a_reward_model_could_not_read_are_refused_before_training():
    reward = {"name": "sum", "rewards": [judge()]}
    evaluator = {"name": "reward", "reward": reward, "decoder": {"max_new_tokens": 30}}
    with pytest.raises(fw.UserError, match=r"val.csv:2.*an answer may have 30.*max_new_tokens"):
        train(experiment(evaluators=[evaluator]))
    assert not list(Path().glob("runs/*/stages/*/checkpoints/*"))


@pytest.mark.parametrize(
    ("config", "texts", "message"),
    [
        (
            "toy_inverse",
            ["1", "0"],
            "the sample '0' for rows.csv:2 .prompt 'q'.: ZeroDivisionError",
        ),
        ("toy_inverse", ["1", "nan"], "gave nan for the sample 'nan' for rows.csv:2"),
        ("toy_inverse", ["1", ""], "gave None for the sample ''"),
        ("final_answer", ["1"], "rows.csv:2.* has no target"),
        ({"name": "final_answer", "column": "n"}, ["1"], "give keep"),
        ({"name": "metric", "metric": "cider"}, ["1"], "whole corpus"),
        ({"name": "sum", "rewards": ["length"], "weights": [1, 2]}, ["1"], "one for each of the 1"),
    ],
)
def test_a_failure_names_its_sample_or_its_setting(config, texts, message):
    with pytest.raises(fw.UserError, match=message):
        rewards(config, texts)


def test_the_evaluator_reports_and_saves_the_rewards():
    evaluator = {"name": "reward", "reward": {"name": "length", "unit": "characters"}}
    evaluator["decoder"] = {"name": "sample", "max_new_tokens": 5}
    evaluators = [evaluator, evaluator | {"label": "cut", "cut_off_reward": -1}]
    run = train(experiment(stages=[{"id": "score", "name": "evaluate", "evaluators": evaluators}]))
    [file] = run.path.glob("stages/score/predictions/val-*.jsonl")
    rows = list(map(json.loads, file.read_text("utf-8").split("\n")[:-1]))
    assert [row["reward"] for row in rows] == [len(row["output"].strip()) for row in rows]
    scores = run.results["score"]
    assert scores["val/reward"] == pytest.approx(sum(row["reward"] for row in rows) / 7)
    assert scores["cut/reward"] == pytest.approx(
        sum(r["reward"] if r["finished"] else -1 for r in rows) / 7
    )


USERS_OWN = """
import typing, fw

class Reward(typing.Protocol):
    def score(self, text): ...

fw.declare_kind("reward", Reward)

@fw.register("reward", "length")
class Length:
    def score(self, text):
        return len(text)

@fw.register("algorithm", "grpo")
class Mine:
    def __init__(self, training, reward: Reward):
        self.reward = reward

    def step(self, step, data):
        return {"reward": self.reward.score("four")}
"""


def test_a_users_own_kind_and_names_win():
    Path("mine.py").write_text(USERS_OWN)
    config = write_config(experiment(algorithm={"name": "grpo", "reward": "length"}, max_steps=2))
    command = [*FW, "train", "--config", config, "--logdir", "runs", "--plugin", "mine.py"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert fw.Run("runs/exp").metrics[-1]["train/reward"] == 4
