import csv
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
from scipy import stats

import fw
from fw.cli import main
from fw.core.scores.example_scores import FORMULAS, scores_file
from fw.evaluation.classification import _accuracy_and_f1, _correlations
from fw.evaluation.metrics.entities import entity_scheme
from fw.report import intervals
from tests.support.helpers import experiment, train, trainer

OURS, THEIRS = [3.0, 5.5, 4.0, 9.0], [1.0, 4.0, 3.5, 6.0]


def test_matching_seeds_are_paired_in_any_order_and_others_are_not():
    ours, theirs = dict(enumerate(OURS)), dict(reversed(list(enumerate(THEIRS))))
    paired = stats.ttest_rel(OURS, THEIRS).confidence_interval()
    assert intervals.over_seeds(ours, theirs) == pytest.approx(paired)
    welch = stats.ttest_ind(OURS, THEIRS[:3], equal_var=False).confidence_interval()
    assert intervals.over_seeds(ours, dict(enumerate(THEIRS[:3]))) == pytest.approx(welch)
    assert intervals.over_seeds({0: 2.0, 1: 2.0}, {2: 1.0, 3: 1.0}) == (1, 1)
    assert intervals.over_seeds(ours, {0: 1.0}) is None


def means(values, outputs_per_prompt=1):
    rows = [(value, 1) for value in values]
    return [{"formula": "mean", "rows": rows, "outputs_per_prompt": outputs_per_prompt}]


def test_the_bootstrap_is_paired_and_draws_a_prompts_samples_together():
    generator = np.random.default_rng(0)
    baseline = 50 * generator.normal(size=400)  # a spread that only pairing removes
    ours = baseline + generator.normal(1, 2, size=400)
    expected = stats.ttest_rel(ours, baseline).confidence_interval()
    found = intervals.over_examples(means(ours), means(baseline))
    assert found == pytest.approx(expected, abs=0.02)
    copies = [means(each.repeat(4), 4) for each in (ours, baseline)]
    assert intervals.over_examples(*copies) == pytest.approx(found)


def resampled(score, chosen):
    return FORMULAS[score.formula](np.asarray(score.rows(), dtype=float)[chosen])


def test_each_formula_gives_the_score_of_the_examples_that_were_drawn():
    generator, chosen = random.Random(0), [0, 0, 3, 4, 4, 4, 7, 9, 10, 11]

    def words(choices="abcd"):
        return [generator.choices(choices, k=generator.randint(3, 9)) for _ in range(12)]

    def drawn(*lists):
        return [[each[place] for place in chosen] for each in lists]

    outputs = [" ".join(each) for each in words()]
    references = [[" ".join(a), " ".join(b)] for a, b in zip(words(), words(), strict=True)]
    texts, groups = drawn(outputs, references)
    expected = sacrebleu.corpus_bleu(texts, list(zip(*groups, strict=True))).score
    bleu = fw.build("metric", "bleu")(outputs, references)
    assert resampled(bleu, chosen) == pytest.approx(expected)
    for name in ("rouge", "token_f1"):
        metric = fw.build("metric", name)
        assert resampled(metric(outputs, references), chosen) == pytest.approx(
            metric(texts, groups)
        )

    tags = words(["O", "B-X", "I-X"])
    other_tags = [[generator.choice([tag, tag, "O"]) for tag in each] for each in tags]
    classes = [generator.choices("xyz", k=12) for _ in range(2)]
    numbers = [[generator.random() for _ in range(12)] for _ in range(2)]
    for function, pair, more in [
        (_accuracy_and_f1, [other_tags, tags], entity_scheme(["O", "B-X", "I-X"])),
        (_accuracy_and_f1, classes, {}),
        (_correlations, numbers, "val"),
    ]:
        found = [resampled(score, chosen) for score in function(*pair, more)]
        assert found == pytest.approx(function(*drawn(*pair), more))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    rows = "".join(f"say {n},{'a' if n % 3 else 'b'}\n" for n in range(12))
    (folder / "rows.csv").write_text(f"question,answer\n{rows}")
    decoder = {"name": "sample", "max_new_tokens": 3}
    evaluators = ["loss", {"name": "generation", "metrics": ["exact_match"], "decoder": decoder}]
    for name, rate, seeds in [("slow", 1e-4, (0, 1)), ("fast", 3e-2, (0, 1)), ("once", 2e-2, (0,))]:
        for seed in seeds:
            stage = trainer(max_steps=12, optimizer={"lr": rate}, evaluators=evaluators)
            config = experiment([stage | {"eval_every_n": 12, "best": {}}], top={"seed": seed})
            for data in config["data"].values():
                data["path"] = str(folder / "rows.csv")
            fw.Experiment(config, f"{name}-seed{seed}").train(folder / "runs")
    return folder / "runs"


@pytest.fixture
def runs(trained):
    return Path(shutil.copytree(trained, "runs"))


def report(*words):
    assert main(["report", "runs", "--out", "r.csv", *words]) == 0
    return {row["run"]: row for row in csv.DictReader(Path("r.csv").read_text().splitlines())}


def test_every_format_has_the_differences(runs, capsys):
    outputs = [f"--out=r.{end}" for end in ("md", "tex", "html")]
    metrics = ["--metric", "loss=train:val/loss", "--metric", "right=best/val/exact_match"]
    rows = report("--baseline", "slow", *metrics, *outputs)
    fast, slow = (
        [fw.Run(runs / f"{name}-seed{seed}").results["train"]["val/loss"] for seed in (0, 1)]
        for name in ("fast", "slow")
    )
    low, high = stats.ttest_rel(fast, slow).confidence_interval()
    found = [
        float(rows["fast"][f"loss {end}"]) for end in ("difference", "seeds low", "seeds high")
    ]
    assert found == pytest.approx([np.mean(fast) - np.mean(slow), low, high])
    assert not rows["fast"]["loss examples low"] and not rows["slow"]["loss difference"]
    once = rows["once-seed0"]
    assert "one seed" in once["right seeds"] and not once["right seeds low"]
    ends = [float(once[f"right {end}"]) for end in ("examples low", "difference", "examples high")]
    assert ends[0] < ends[1] < ends[2]
    texts = [Path(f"r.{end}").read_text("utf-8") for end in ("md", "tex", "html")]
    for text in [capsys.readouterr().out, *texts]:
        assert "Differences from slow" in text and f"{low:+.3g} to {high:+.3g}" in text
        assert "2, paired" in text and "one seed" in text
    assert report("--baseline", "runs/slow-seed1", *metrics) == rows


def test_runs_that_cannot_be_paired_by_example_say_so(runs, messages):
    file = scores_file(runs / "once-seed0/stages/train", 12)
    saved = json.loads(file.read_text())
    saved["val/exact_match"] |= {"by_prompt": "others", "by_origin": "others"}
    file.write_text(json.dumps(saved))
    scores_file(runs / "fast-seed1/stages/train", 12).unlink()
    rows = report("--baseline", "slow")
    assert not any(row["train:val/exact_match examples low"] for row in rows.values())
    assert "different examples" in messages.text and "has not saved" in messages.text
    for folder in runs.glob("*/stages/train/example_scores"):
        shutil.rmtree(folder)
    report("--baseline", "once")
    assert "No run has saved" in messages.text


def test_examples_are_the_same_whatever_their_wording_and_not_by_their_targets_alone():
    def scored(name, **data):
        evaluator = {
            "name": "generation",
            "metrics": ["token_f1"],
            "decoder": {"max_new_tokens": 1},
        }
        config = experiment([{"id": "score", "name": "evaluate", "evaluators": [evaluator]}])
        config["data"]["val"] |= data
        file = scores_file(train(config, name).path / "stages/score", 0)
        return json.loads(file.read_text())["val/token_f1"]

    shutil.copy("val.csv", "copy.csv")
    Path("other.csv").write_text(Path("val.csv").read_text().replace("say", "tell"))
    plain = scored("plain")
    for name, data, expected in [
        ("worded", {"prompt": "Now {question}:"}, True),
        ("copy", {"path": "copy.csv"}, True),
        ("other", {"path": "other.csv"}, False),
        ("shuffled", {"shuffle_seed": 1}, False),
    ]:
        assert intervals.have_same_examples([plain, scored(name, **data)]) is expected


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["runs", "--baseline", "slwo"], 'Did you mean "slow"'),
        (["runs/once-seed0", "--baseline", "once-seed0"], "no other row"),
        (["runs", "--metric", "x=val/*"], "several scores"),
    ],
)
def test_a_mistake_is_explained(runs, capsys, words, told):
    assert main(["report", *words]) == 2 and told in capsys.readouterr().err
