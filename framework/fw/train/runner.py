"""Running an experiment's stages in order, from wherever an earlier attempt stopped."""

import functools
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fw.config import UserError
from fw.config.errors import located, suggest
from fw.core import Example, Model, Run, Runtime, StageContext, storage
from fw.core.checkpoints import Checkpoint
from fw.core.metrics import MetricsFile
from fw.core.model import build_model
from fw.core.randomness import GlobalRandom, private_random
from fw.core.run import StageFolder
from fw.core.signals import Signals
from fw.tracking.console import copy_messages, format_values, hushed
from fw.tracking.loggers import Loggers
from fw.train import changes, rehearsal, run_folder
from fw.train.datasets import Datasets
from fw.train.plan import Plan, StagePlan

log = logging.getLogger(__name__)


class Runner:
    def __init__(self, plan: Plan, path: Path) -> None:
        self.plan, self.path = plan, path
        self.runtime = Runtime.start(plan.device, plan.precision)
        self.datasets = Datasets(plan.data, plan.seeds.data)
        self.metrics = MetricsFile(path / "metrics.jsonl")
        self.signals = Signals()
        self.model: Model | None = None
        self.handed_on: Checkpoint | None = None
        """The last checkpoint of the stage before."""

    def run(self, redo: str | None = None) -> Run:
        with self.signals.installed(), private_random(self.runtime.device):
            if not self.path.exists():
                self.datasets.read(self.plan.given_data)  # a mistake in it then leaves no folder
            with run_folder.locked(self.path):
                run, done, notices = self._prepare(redo)
                with copy_messages(self.path / "log.txt"):
                    for notice in notices:
                        log.info("%s", notice)
                    self._run_stages(run, done)
        return run

    def _prepare(self, redo: str | None) -> tuple[Run, list[StageFolder], list[str]]:
        """Returns the finished stages. Nothing on disk changes until every check has passed."""
        stages = Run(self.path).stages() if (self.path / "run.json").exists() else []
        begun = [stage for stage in stages if stage.finished or stage.has_work]
        kept = begun[: self._redo_position(redo, stages)]
        verdict = changes.review(kept, self.plan)
        reopen = bool(kept) and kept[-1].finished and _must_reopen(kept[-1], verdict.extended)
        done = [stage for stage in (kept[:-1] if reopen else kept) if stage.finished]
        replaced, remaining = begun[len(kept) :], self.plan.stages[len(done) :]
        self._warn_of_changed_files(done)

        needed = {key for planned in remaining for key in planned.data_keys}
        spent = {key for stage in done for key in stage.record["data"]} - needed
        if remaining:
            self.datasets.read(key for key in self.plan.given_data if key not in spent)
        is_new = not stages or Run(self.path).config != self.plan.config
        if remaining and (replaced or reopen or verdict.extended or (is_new and remaining[1:])):
            self._rehearse(kept, done)

        if replaced:
            run_folder.set_aside(Run(self.path), replaced)
        for stage in stages:
            if stage not in begun:
                storage.remove_folder(stage.path)
        if reopen:
            kept[-1].update(results=None)
        run = run_folder.begin(self.path, self.plan, self.runtime.device)
        storage.write_json(self.path / "config.json", self.plan.config)
        if kept and (added := [p.id for p in self.plan.stages[len(kept) :]]):
            verdict.notices.append(f"Stages still to begin: {', '.join(added)}.")
        return run, done, verdict.notices

    def _warn_of_changed_files(self, done: Sequence[StageFolder]) -> None:
        for stage in done:
            for key, described in stage.record["data"].items():
                if key in self.plan.given_data and self.datasets.files_changed(key, described):
                    log.warning(
                        'data.%s has changed since stage "%s" finished, and its results are for '
                        "the old data. For the new, use another --name, or --redo %s.",
                        *(key, stage.id, stage.id),
                    )

    def _rehearse(self, kept: Sequence[StageFolder], done: Sequence[StageFolder]) -> None:
        """So that a mistake shows before saved work is moved, and before earlier stages train."""
        log.info("Checking the stages.")
        remaining, folders = self.plan.stages[len(done) :], {stage.id: stage for stage in kept}
        start = kept[-1].checkpoints.newest(model_only=True) if kept[len(done) :] else None
        if not (start and start.resumable):
            start = None if remaining[0].model else _final_checkpoint(done[-1])

        def examples(planned: StagePlan, model: Model, key: str) -> Sequence[Example]:
            return self._examples(folders.get(planned.id), model, key)[0]

        with hushed():
            rehearsal.rehearse(self.plan, remaining, examples, start)

    def _examples(
        self, folder: StageFolder | None, model: Model, key: str
    ) -> tuple[Sequence[Example], dict[str, Any]]:
        """With their description, which must match what the stage recorded before."""
        encoded = self.datasets.encode(key, model)
        now = self.datasets.describe(key, encoded)
        if (
            folder
            and (then := folder.record["data"].get(key, now))["tokens_sha256"]
            != now["tokens_sha256"]
        ):
            raise UserError(
                f'the examples are not the ones that stage "{folder.id}" began with '
                f"({then['examples']} then, {now['examples']} now). Restore the data, "
                f"or pass --redo {folder.id}.",
                f"data.{key}",
            )
        return encoded, now

    def _redo_position(self, redo: str | None, stages: Sequence[StageFolder]) -> int | None:
        if redo is None:
            return None
        positions = {planned.id: planned.position for planned in self.plan.stages}
        for stage in stages:
            positions[stage.id] = min(
                stage.record["position"], positions.get(stage.id, len(stages))
            )
        if redo not in positions:
            raise UserError(f'there is no stage "{redo}". {suggest(redo, positions)}', "--redo")
        return positions[redo]

    def _run_stages(self, run: Run, done: list[StageFolder]) -> None:
        for stage in done:
            log.info("%s: already finished.  %s", stage.id, format_values(stage.record["results"]))
        remaining = self.plan.stages[len(done) :]
        loggers = Loggers(self.plan.loggers if remaining else [], run)
        status = "failed"
        try:
            for planned in remaining:
                self._run_stage(planned, run, loggers)
            status = "finished"
        except KeyboardInterrupt:
            status = "interrupted"
            log.info("Interrupted. To resume, run the same command, without any --redo.")
            raise
        except Exception:
            log.exception("The run failed.", extra={"file_only": True})
            raise
        finally:
            # A full disk must not hide the error that it caused first.
            with suppress(*([] if status == "finished" else [OSError])):
                run_folder.summarize(run, status)
            loggers.close(status)

    def _run_stage(self, planned: StagePlan, run: Run, loggers: Loggers) -> None:
        folder = StageFolder(self.path / "stages" / planned.id)
        resumed = folder.checkpoints.recover()
        if resumed and not resumed.resumable:  # the runner saved it, after the stage's work
            storage.remove_folder(resumed.path)
            resumed = None
        if resumed:
            log.info("%s: resuming from step %d.", planned.id, resumed.step)
        earlier = run.stages()[: planned.position]
        model = self._model_for(planned, resumed, earlier).to(self.runtime.device).eval()
        folder.update(
            position=planned.position,
            settings=self.plan.settings(planned),
            data=folder.record.get("data", {}),
        )
        context = self._context(planned, model, folder, resumed, loggers)
        counts = {stage.id: stage.record["records"] for stage in earlier}
        with located(planned.config.place):
            for key in planned.data_keys:
                context.examples(key)
            self.metrics.keep(counts | {planned.id: context.records})
            run_folder.summarize(run, "running")
            GlobalRandom(self.runtime.device).seed(context.seeds.init)
            results = planned.stage.run(context)
        self._hand_on(context)
        results = {"step": context.step, **results}
        folder.update(results=results, records=context.records, step=context.step)
        log.info("%s: finished.  %s", planned.id, format_values(results))

    def _context(
        self,
        planned: StagePlan,
        model: Model,
        folder: StageFolder,
        resumed: Checkpoint | None,
        loggers: Loggers,
    ) -> StageContext:
        @functools.cache
        def examples(key: str) -> Sequence[Example]:
            encoded, now = self._examples(folder, model, key)
            folder.update(data=folder.record["data"] | {key: now})
            return encoded

        return StageContext(
            id=planned.id,
            model=model,
            examples=examples,
            data_keys=self.plan.data.keys(),
            folder=folder.path,
            runtime=self.runtime,
            seeds=self.plan.seeds.for_stage(planned.id),
            resumed=resumed,
            signals=self.signals,
            metrics=self.metrics,
            publish=loggers.log,
        )

    def _model_for(
        self, planned: StagePlan, resumed: Checkpoint | None, earlier: Sequence[StageFolder]
    ) -> Model:
        if resumed or planned.model:
            self.model = self.handed_on = None  # free it before the next one is loaded
        GlobalRandom(self.runtime.device).seed(self.plan.seeds.for_stage(planned.id).init)
        if resumed:
            return resumed.load_model()
        if planned.model:
            return build_model(planned.model)
        if self.model is None:
            self.handed_on = _final_checkpoint(earlier[-1])
            return self.handed_on.load_model()
        return self.model

    def _hand_on(self, context: StageContext) -> None:
        """Every stage ends with a checkpoint that holds the very model that the next one gets."""
        model, saved = context.model, context.checkpoints.all()
        model.zero_grad(set_to_none=True)
        if saved and saved[-1].step == context.step:
            if not saved[-1].holds(model):
                raise RuntimeError(
                    f'stage "{context.id}" changed the model after its last checkpoint, so a '
                    "resumed run would differ. Make that change in a stage of its own."
                )
            self.handed_on = saved[-1]
        else:
            unchanged = self.handed_on if self.handed_on and self.handed_on.holds(model) else None
            self.handed_on = context.checkpoints.save(context.step, unchanged or model)
        self.model = model


def _final_checkpoint(stage: StageFolder) -> Checkpoint:
    try:
        return stage.checkpoints.choose(stage.record["step"])
    except UserError as error:
        raise UserError(
            f'the last checkpoint of stage "{stage.id}" is needed, but is gone or damaged. '
            f"Restore it, or pass --redo {stage.id}."
        ) from error


def _must_reopen(stage: StageFolder, extended: bool) -> bool:
    """Whether a finished stage has more to do: more steps, or remaking its last checkpoint."""
    newest = stage.checkpoints.newest(model_only=not extended)
    if newest is None and extended:
        raise UserError(f'stage "{stage.id}" has no checkpoint left to go on from. Use --redo.')
    lost = newest is not None and newest.step != stage.record["step"]
    if lost:
        log.warning('Stage "%s" has lost its last checkpoint, which is now made again.', stage.id)
    return lost or extended
