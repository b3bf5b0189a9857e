"""Copies of the metric records for other tools. `metrics.jsonl` stays the record."""

import html
import http.client
import logging
import os
import urllib.error
import urllib.request
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from tabulate import tabulate

from fw.base.errors import import_extra, summarize
from fw.config import Lazy, register, with_defaults
from fw.config.secrets import map_texts, scrub
from fw.core import Logger, Run
from fw.core.runs import storage
from fw.core.runs.logged import Logged, Media, is_media, split_media
from fw.core.runtime.randomness import private_random
from fw.core.runtime.signals import time_limit

log = logging.getLogger(__name__)

_SECONDS_TO_ANSWER, _SECONDS_TO_UPLOAD, _SECONDS_FOR_A_CALL = 10, 60, 120


def _values(record: Mapping[str, Any]) -> dict[str, Any]:
    """Text and tables reach a logger by `log_media`."""
    return {k: v for k, v in record.items() if k not in ("stage", "step") and not is_media(v)}


def _scrubbed(value: Any) -> Any:
    """It leaves this machine and is never read back, so it is searched as a message is."""
    return map_texts(lambda _, each: scrub(str(each)), value)


def _obstacle_to_wandb() -> str | None:
    import wandb

    if not wandb.login(prompt=False, verify=False):
        return "wandb has no login, which `wandb login` makes"
    # Asked here, since wandb itself would try for minutes, and then fail.
    try:
        urllib.request.urlopen(wandb.setup().settings.base_url, timeout=_SECONDS_TO_ANSWER).close()
    except urllib.error.HTTPError as error:
        return f"wandb's server answers with {error.code}" if error.code >= 500 else None
    except (OSError, http.client.HTTPException) as error:
        return f"wandb's server cannot be reached ({summarize(error)})"
    return None


@register("logger", "wandb")
class Wandb:
    """Weights & Biases. It never prompts: without a login or a network it logs offline.

    Args:
        project: The project that the run is filed under. By default it is `$WANDB_PROJECT`, or else
            `fw`.
        entity: The user or team that owns the project. By default it is that of the login.
        group: A name that ties several runs together.
        tags: Labels to search for the run by.
        mode: Whether to upload while the run goes on. By default wandb's own settings decide.
    """

    def __init__(
        self,
        run: Run,
        project: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        mode: Literal["online", "offline"] | None = None,
    ) -> None:
        import wandb

        chosen = mode or wandb.setup().settings.mode
        if chosen == "online" and (obstacle := _obstacle_to_wandb()):
            log.warning(
                "%s, so it logs offline. To upload later, run `wandb sync %s/wandb/offline-run-*`.",
                obstacle,
                run.path,
            )
            chosen = "offline"
        # A resumed run goes on under the same id.
        id_file = run.path / "wandb-id.txt"
        if not id_file.exists():
            storage.write_text(id_file, uuid.uuid4().hex[:12])
        self._stages: set[str] = set()
        self._run = wandb.init(
            id=id_file.read_text(encoding="utf-8").strip(),
            resume="allow" if chosen == "online" else None,
            name=run.path.name,
            dir=run.path.absolute(),  # its own process stays in the folder where it first began
            config=_scrubbed(run.config),
            project=project or os.environ.get("WANDB_PROJECT") or "fw",
            entity=entity,
            group=group,
            tags=list(tags) or None,
            mode=chosen,
            reinit="create_new",
            # Its notes on the process hold the command line, where --set may have given a key.
            settings=wandb.Settings(
                console="off",
                quiet=True,
                x_disable_meta=True,
                finish_timeout=wandb.setup().settings.finish_timeout or _SECONDS_TO_UPLOAD,
            ),
        )

    def log(self, record: Mapping[str, Any], commit: bool = True) -> None:
        stage = record["stage"]
        # wandb drops a step lower than its last. Ours can go back, so they are a custom axis.
        if stage not in self._stages:
            self._stages.add(stage)
            self._run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
        values = {"step": record["step"], **_values(record)}
        self._run.log({f"{stage}/{key}": value for key, value in values.items()}, commit=commit)

    def log_usage(self, record: Mapping[str, Any]) -> None:
        self.log(record, commit=False)  # it joins the same step's record, which follows

    def log_media(self, stage: str, media: Media, folder: Path) -> None:
        import wandb

        value: object
        if media.kind == "picture":
            value = wandb.Image(str(folder.absolute() / media.value))
        elif media.kind == "table":
            cells = [[row.get(column) for column in media.columns] for row in media.value]
            columns: list[str | int] = list(map(str, media.columns))
            value = wandb.Table(columns=columns, data=_scrubbed(cells), allow_mixed_types=True)
        else:
            value = wandb.Html(
                f"<pre>{html.escape(scrub(media.value))}</pre>", data_is_not_path=True
            )
        self.log({"stage": stage, "step": media.step, media.name: value})

    def close(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))


@register("logger", "tensorboard")
class TensorBoard:
    """Event files in the run's `tensorboard/` folder, one sub-folder for each stage."""

    def __init__(self, run: Run) -> None:
        self._module = import_extra("torch.utils.tensorboard", "tensorboard")
        self._folder = run.path / "tensorboard"
        self._writers: dict[str, Any] = {}

    def log(self, record: Mapping[str, Any]) -> None:
        writer = self._writer(record["stage"], record["step"])
        for name, value in split_media(_values(record))[0].items():
            writer.add_scalar(name, value, record["step"])
        writer.flush()

    log_usage = log

    def log_media(self, stage: str, media: Media, folder: Path) -> None:
        from PIL import Image

        writer = self._writer(stage, media.step)
        if media.kind == "picture":
            with Image.open(folder / media.value) as image:
                pixels = np.asarray(image.convert("RGB"))
            writer.add_image(media.name, pixels, media.step, dataformats="HWC")
        elif media.kind == "table":  # TensorBoard reads Markdown, with HTML in it
            table = tabulate(media.value, "keys", "html", disable_numparse=True)
            writer.add_text(media.name, str(table), media.step)
        else:
            writer.add_text(media.name, f"<pre>{html.escape(media.value)}</pre>", media.step)
        writer.flush()

    def _writer(self, stage: str, step: int) -> Any:
        if stage not in self._writers:
            # Hide what an earlier attempt logged beyond its last checkpoint.
            self._writers[stage] = self._module.SummaryWriter(self._folder / stage, purge_step=step)
        return self._writers[stage]

    def close(self, status: str) -> None:
        for writer in self._writers.values():
            writer.close()


class Loggers:
    """All of a run's loggers. One that fails or hangs is switched off, and the run goes on."""

    def __init__(self, configs: Sequence[Lazy[Logger]], run: Run) -> None:
        self._waiting, self._run = list(configs), run
        self._configs: list[Lazy[Logger]] = []
        self._open: dict[Lazy[Logger], Logger] = {}
        self._failed: set[Lazy[Logger]] = set()

    def open(self) -> None:
        """Calling it again does nothing."""
        if self._waiting:
            self._configs, self._waiting = self._waiting, []
            self._for_each(lambda config: self._open.update({config: config.build(self._run)}))

    def log(self, record: Mapping[str, Any]) -> None:
        self._for_each(lambda config: self._open[config].log(dict(record)))

    def log_usage(self, record: Mapping[str, Any]) -> None:
        def send(config: Lazy[Logger]) -> None:
            with_defaults(Logger, self._open[config]).log_usage(dict(record))

        self._for_each(send)

    def log_media(self, stage: str, media: Media) -> None:
        def send(config: Lazy[Logger]) -> None:
            with_defaults(Logger, self._open[config]).log_media(
                stage, media, Logged(self._run.path / "stages" / stage).path
            )

        self._for_each(send)

    def close(self, status: str) -> None:
        self._configs, self._failed = list(self._open), set()
        self._for_each(lambda config: self._open[config].close(status))

    def _for_each(self, action: Callable[[Lazy[Logger]], None]) -> None:
        for config in self._configs:
            if config in self._failed:
                continue
            try:
                with private_random(torch.device("cpu")), time_limit(_SECONDS_FOR_A_CALL):
                    action(config)
            except (Exception, SystemExit) as error:
                self._failed.add(config)
                log.warning(
                    'The logger "%s" failed and is switched off; metrics.jsonl is complete. %s',
                    config.component.name,
                    summarize(error),
                )
