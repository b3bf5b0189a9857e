"""docs/results.md, from the studies and their stored scores."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

import attrs
import matplotlib
from matplotlib.figure import Figure
from tabulate import tabulate

from fw.report import intervals
from tools.results.studies import STUDIES, Arm, Record, Study

_INTRODUCTION = """\
# Results

<!-- Written by `python -m tools.results`, from experiments/results/. -->

Each method runs beside its controls on a CPU, with far less training than its paper had. \
Settings are chosen on validation data, with a seed that no table uses. A gate checks that a \
method does its work at all, and the later seeds run only if it passes. Each command \
[goes on from the stored scores](../CONTRIBUTING.md#the-methods-results).

A table has the means over the seeds that have finished, and a figure has a dot for each seed. \
The differences are in the first score, with [95% intervals](sweeps.md#is-a-difference-real) over \
paired seeds. A row with one seed has at most an interval over the examples, which says nothing of \
the next seed. The list under each study says what is not measured yet."""


@attrs.frozen
class Row:
    arm: Arm
    columns: Sequence[str | None]
    records: dict[int, Record]
    """By their seeds."""

    @classmethod
    def of(cls, study: Study, arm: Arm) -> "Row":
        found = {seed: study.stored(study.arm_trial(arm, seed)) for seed in study.seeds}
        return cls(arm, study.columns(arm), {seed: each for seed, each in found.items() if each})

    def values(self, column: int = 0) -> dict[int, float]:
        name = self.columns[column]
        return {s: r["scores"][name] for s, r in self.records.items() if name in r["scores"]}


def write(studies: Sequence[Study], docs: Path) -> None:
    blocks = [_INTRODUCTION]
    for study in sorted(studies, key=lambda study: study.title):
        rows = [Row.of(study, arm) for arm in study.arms]
        figure = docs / f"results-{study.file.stem}.svg"
        blocks += _section(study, rows, figure.name)
        if any(row.records for row in rows):
            _draw(study, rows, figure)
        else:
            figure.unlink(missing_ok=True)
    blocks.append((STUDIES / "single_runs.md").read_text("utf-8").strip())
    (docs / "results.md").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def _section(study: Study, rows: Sequence[Row], figure: str) -> Iterator[str]:
    yield f"## {study.title}"
    yield study.about.strip()
    experiment = Path(*study.experiment.parts[-3:]).as_posix()
    yield f"```sh\npython -m tools.results {study.file.stem}    # runs {experiment}\n```"
    if any(row.records for row in rows):
        yield _table(study, rows)
        yield f"![{next(iter(study.scores))} of each arm and seed]({figure})"
        if study.finding:
            yield study.finding.strip()
    yield "\n".join(f"- {note}" for note in _notes(study, rows))


def _table(study: Study, rows: Sequence[Row]) -> str:
    by_name = {row.arm.name: row for row in rows}
    lines = []
    for row in filter(lambda row: row.records, rows):
        columns = [row.values(number).values() for number in range(len(study.scores))]
        means = [_number(fmean(values)) if values else "" for values in columns]
        difference = _difference(row, by_name[row.arm.against]) if row.arm.against else ""
        lines.append([row.arm.name, len(row.records), means[0], difference, *means[1:]])
    first, *others = study.scores
    header = ["Arm", "Seeds", first, "Difference", *others]
    return tabulate(lines, header, "github", disable_numparse=True)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.3g}".rstrip(".")


def _difference(row: Row, other: Row) -> str:
    """On the seeds that both have."""
    if not (seeds := sorted(row.values().keys() & other.values().keys())):
        return ""
    ours: intervals.BySeed = {seed: row.values()[seed] for seed in seeds}
    theirs: intervals.BySeed = {seed: other.values()[seed] for seed in seeds}
    text = f"{fmean(ours.values()) - fmean(theirs.values()):+.3g} from {other.arm.name}"
    if interval := intervals.over_seeds(ours, theirs):
        return f"{text} ({interval[0]:+.3g} to {interval[1]:+.3g}, {len(seeds)} seeds)"
    sides = [each.records[seeds[0]]["example_scores"].get(each.columns[0]) for each in (row, other)]
    is_paired = all(sides) and intervals.have_same_examples(sides)
    if is_paired and (interval := intervals.over_examples(sides[:1], sides[1:])):
        return f"{text} ({interval[0]:+.3g} to {interval[1]:+.3g} over examples, one seed)"
    return f"{text} (one seed)"


def _notes(study: Study, rows: Sequence[Row]) -> Iterator[str]:
    missing = [
        f"`{row.arm.name}` ({wanted - len(row.records)} of {wanted})"
        for row in rows
        if len(row.records) < (wanted := len(study.seeds_of(row.arm)))
    ]
    if not any(row.records for row in rows):
        yield f"**Not measured yet.** Each arm is to have {len(study.seeds)} seeds."
    elif missing:
        yield f"**Seeds not measured yet:** {', '.join(missing)}."
    yield from _tuning_notes(study)
    for gate in study.gates:
        if record := study.stored(study.gate_trial(gate)):
            yield f"Gate: {gate.verdict(record)}"
    if records := list(filter(None, map(study.stored, study.trials()))):
        machines = {f"{each['processor']} in {'/'.join(each['precision'])}" for each in records}
        hours = sum({each["digest"]: each["cpu_hours"] for each in records}.values())
        yield f"The finished runs took {hours:.2f} CPU hours on {' and '.join(sorted(machines))}."


def _tuning_notes(study: Study) -> Iterator[str]:
    headings = {name: heading for heading, name in study.scores.items()}
    for number, arm in enumerate(study.arms):
        scores = study.tuning_scores(arm)
        is_repeat = any((arm.args, arm.tune) == (a.args, a.tune) for a in study.arms[:number])
        if study.tuning and not is_repeat and any(each is not None for each in scores):
            tried = [
                ", ".join(f"{key} {value}" for key, value in point.items())
                + (" is not tried yet" if score is None else f" gives {_number(score)}")
                for point, score in zip(arm.points(), scores, strict=True)
            ]
            score = headings.get(study.tuning.score, f"`{study.tuning.score}`")
            yield f"Tuning `{arm.name}` on validation data ({score}): {'; '.join(tried)}."


def _draw(study: Study, rows: Sequence[Row], file: Path) -> None:
    shown = [row for row in reversed(rows) if row.values()]
    # With these, the same scores give the same small file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fw"}):
        figure = Figure(figsize=(6.4, 0.8 + 0.35 * len(shown)), layout="constrained")
        axes = figure.subplots()
        for row in shown:
            values = list(row.values().values())
            axes.plot(values, [row.arm.name] * len(values), "o", color="#0072b2", alpha=0.6)
            axes.plot(fmean(values), row.arm.name, "|", color="black", markersize=16)
        axes.set(xlabel=next(iter(study.scores)), ylim=(-0.5, len(shown) - 0.5))
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(file, metadata={"Date": None, "Creator": None})
