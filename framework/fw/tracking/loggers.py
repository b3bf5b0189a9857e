"""Copies of the metric records for other tools. `metrics.jsonl` stays the record."""

import http.client
import logging
import urllib.error
import urllib.request
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch

from fw.base.errors import import_extra, summarize
from fw.config import Lazy, register
from fw.core import Logger, Run
from fw.core.runs import storage
from fw.core.runtime.randomness import private_random

log = logging.getLogger(__name__)

_SECONDS_TO_ANSWER = 10


def _values(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key not in ("stage", "step")}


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
    """Weights & Biases. It never prompts: without a login or a network it logs offline."""

    def __init__(
        self,
        run: Run,
        project: str = "fw",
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
            dir=run.path,
            config=run.config,
            project=project,
            entity=entity,
            group=group,
            tags=list(tags) or None,
            mode=chosen,
            reinit="create_new",
            # Its notes on the process hold the command line, where --set may have given a key.
            settings=wandb.Settings(console="off", quiet=True, x_disable_meta=True),
        )

    def log(self, record: Mapping[str, Any]) -> None:
        stage = record["stage"]
        # wandb drops a step lower than its last. Ours can go back, so they are a custom axis.
        if stage not in self._stages:
            self._stages.add(stage)
            self._run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
        values = {"step": record["step"], **_values(record)}
        self._run.log({f"{stage}/{key}": value for key, value in values.items()})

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
        stage, step = record["stage"], record["step"]
        if stage not in self._writers:
            # Hide what an earlier attempt logged beyond its last checkpoint.
            self._writers[stage] = self._module.SummaryWriter(self._folder / stage, purge_step=step)
        for name, value in _values(record).items():
            self._writers[stage].add_scalar(name, value, step)
        self._writers[stage].flush()

    def close(self, status: str) -> None:
        for writer in self._writers.values():
            writer.close()


class Loggers:
    """All of a run's loggers. One that fails is reported and switched off; the run goes on."""

    def __init__(self, configs: Sequence[Lazy[Logger]], run: Run) -> None:
        self._configs = list(configs)
        self._open: dict[Lazy[Logger], Logger] = {}
        self._failed: set[Lazy[Logger]] = set()
        self._for_each(lambda config: self._open.update({config: config.build(run)}))

    def log(self, record: Mapping[str, Any]) -> None:
        self._for_each(lambda config: self._open[config].log(dict(record)))

    def close(self, status: str) -> None:
        self._configs, self._failed = list(self._open), set()
        self._for_each(lambda config: self._open[config].close(status))

    def _for_each(self, action: Callable[[Lazy[Logger]], None]) -> None:
        for config in self._configs:
            if config in self._failed:
                continue
            try:
                with private_random(torch.device("cpu")):
                    action(config)
            except (Exception, SystemExit) as error:
                self._failed.add(config)
                log.warning(
                    'The logger "%s" failed and is switched off; metrics.jsonl is complete. %s',
                    config.component.name,
                    summarize(error),
                )
