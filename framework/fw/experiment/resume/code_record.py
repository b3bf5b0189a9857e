"""Recording the plugin code that each stage ran, and noticing when it changes.

A change is no error, since a researcher must be able to fix a crash in a method and go on.

A stage's record has a list of versions, oldest first. The copies under `code/` are for people to
read: they end in .txt, and nothing loads them.
"""

import hashlib
import logging
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fw.base import source_code
from fw.config import Lazy
from fw.config.construct import walk
from fw.config.registry import Component, registry
from fw.core import Model
from fw.core.runs import storage
from fw.core.runs.run import StageFolder
from fw.experiment.plan import Plan, StagePlan

log = logging.getLogger(__name__)

FOLDER = "code"

Version = dict[str, Any]


def record(folder: StageFolder, plan: Plan, planned: StagePlan, model: Model) -> list[Version]:
    """The stage's versions, of which the last is the present one. Copies the plugins' files."""
    now = _present_version(plan, planned, model)
    copied = source_code.files_behind(*registry.named_plugins, *registry.installed_plugins)
    for module, entry in now["files"].items():
        if module in copied:
            entry["copy"] = _copy(copied[module], entry["sha256"], folder.path.parents[1])
    versions: list[Version] = folder.record.get("code", []) if folder.has_work else []
    if versions and not (changed := _differences(versions[-1], now)):
        return versions
    if versions:
        log.warning(
            '%s changed since stage "%s" began, so its result mixes two versions of the code. '
            "Its stage.json records both. For a result of the new code alone, pass --redo %s.",
            ", ".join(changed),
            folder.id,
            folder.id,
        )
    return [*versions, now] if now["files"] or now["components"] else versions


def changes(stage: StageFolder, plan: Plan, planned: StagePlan) -> list[str]:
    """What has changed since the stage last ran."""
    versions = stage.record.get("code")
    return _differences(versions[-1], _present_version(plan, planned)) if versions else []


def warn_of_changes(finished: Sequence[StageFolder], plan: Plan) -> None:
    told: set[str] = set()
    for stage, planned in zip(finished, plan.stages, strict=False):
        if untold := [name for name in changes(stage, plan, planned) if name not in told]:
            told.update(untold)
            log.warning(
                '%s changed since stage "%s" of %s finished, and its results are for the old '
                "code. For the new, use another --name, or --redo %s.",
                ", ".join(untold),
                stage.id,
                stage.path.parents[1].name,
                stage.id,
            )


def changed_files(stage: StageFolder) -> list[Path]:
    """Of the modules that the stage last ran, those that this process has in another version."""
    versions = stage.record.get("code") or [{"files": {}}]
    return [
        file
        for module, entry in versions[-1]["files"].items()
        if module.partition(".")[0] in sys.modules and (file := source_code.file_of(module))
        if hashlib.sha256(source_code.read(file)).hexdigest() != entry["sha256"]
    ]


def _present_version(plan: Plan, planned: StagePlan, model: Model | None = None) -> Version:
    parts: list[Any] = [planned.config, planned.model, plan.data_of(planned), plan.data.get("val")]
    if model and model.built_from:  # it may come from an earlier stage, or from another run
        parts.append(Lazy("model", model.built_from["config"]))
    components = _outside_components(parts)
    files = source_code.files_behind(*_modules(components), *_plugins(plan, components))
    return {
        "components": {f"{each.kind.name} {each.name}": _describe(each) for each in components},
        "files": {
            module: {
                "file": str(file),
                "sha256": hashlib.sha256(source_code.read(file)).hexdigest(),
            }
            for module, file in files.items()
        },
    }


def _outside_components(parts: Any) -> list[Component]:
    found = dict.fromkeys(part.component for part in walk(parts) if isinstance(part, Lazy))
    return [each for each in found if each.factory.__module__.partition(".")[0] != "fw"]


def _modules(components: Iterable[Component]) -> set[str]:
    return {module for each in components for module in source_code.modules_of(each.factory)}


def _plugins(plan: Plan, own: Iterable[Component]) -> list[str]:
    """Those that the user named, which may act just by being imported, unless for other stages."""
    everything = [[[stage.config, stage.model] for stage in plan.stages], plan.data]
    for_others = _modules(_outside_components(everything)) - _modules(own)
    return [module for module in registry.named_plugins if module not in for_others]


def _describe(component: Component) -> dict[str, Any]:
    module = component.factory.__module__
    distribution, version = source_code.distribution_of(module)
    file = source_code.file_of(module)
    return {
        "provider": component.provider,
        "file": file and str(file),
        "distribution": distribution,
        "version": version,
        "sha256": source_code.sha256_of(component.factory),
    }


def _copy(file: Path, sha256: str, run: Path) -> str:
    name = f"{FOLDER}/{sha256[:12]}/{file.name}.txt"
    if not (run / name).exists():
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        storage.write_bytes(run / name, source_code.read(file))
    return name


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The files that have changed, or the components that have no file."""
    changed = {
        entry["file"] or f"The {name}"
        for part in ("files", "components")
        for name, entry in new[part].items()
        if old[part].get(name, entry)["sha256"] != entry["sha256"]
    }
    return sorted(changed)
