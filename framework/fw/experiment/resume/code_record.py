"""Recording the plugin code that each stage ran, and noticing when it changes.

A stage's record has a list of versions, oldest first. The copies under `code/` are for people to
read: they end in .txt, and nothing loads them.
"""

import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fw.base import source_code
from fw.config import Lazy
from fw.config.construct import walk
from fw.config.registry import Component, is_own_module, registry
from fw.config.secrets import scrub_code
from fw.core import Model
from fw.core.runs import storage
from fw.core.runs.run import StageFolder
from fw.experiment.plan import Plan, StagePlan

FOLDER = "code"

Version = dict[str, Any]


def record(
    folder: StageFolder, plan: Plan, planned: StagePlan, model: Model | None = None
) -> list[Version]:
    """The stage's versions, of which the last is the present one. Copies the plugins' files."""
    now = _present_version(plan, planned, model)
    copied = source_code.files_behind(*registry.named_plugins, *registry.installed_plugins)
    for module, entry in now["files"].items():
        if module in copied:
            entry["copy"] = _copy(copied[module], entry["sha256"], folder.path.parents[1])
    versions: list[Version] = folder.record.get("code", []) if folder.has_work else []
    if versions and not _differences(versions[-1], now):
        return versions
    return [*versions, now] if now["files"] or now["components"] else versions


def changes(stage: StageFolder, plan: Plan, planned: StagePlan) -> list[str]:
    """What has changed since the stage last ran, apart from fw's own plugins."""
    if not (versions := stage.record.get("code")):
        return []
    changed = _differences(versions[-1], _present_version(plan, planned))
    theirs = {what for module, what in changed.items() if not is_own_module(module)}
    return sorted(theirs | set(map(str, changed_files(stage))))


def used_by(plan: Plan, planned: StagePlan) -> set[str]:
    """Its files and components, named as `changes` names them."""
    return {what for _, what, _ in _entries(_present_version(plan, planned))}


def changed_files(stage: StageFolder) -> list[Path]:
    """Of the modules that the stage last ran, those that this process has in another version."""
    versions = stage.record.get("code") or [{"files": {}}]
    return [
        file
        for module, entry in versions[-1]["files"].items()
        if module.partition(".")[0] in sys.modules and not is_own_module(module)
        if (file := source_code.file_of(module))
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
        storage.write_text(run / name, scrub_code(source_code.read(file).decode(errors="replace")))
    return name


def _entries(version: Version) -> list[tuple[str, str, str]]:
    """Each module or component, with how a message names it, and its hash."""
    files = [(module, each["file"], each["sha256"]) for module, each in version["files"].items()]
    in_no_file = [(name, each) for name, each in version["components"].items() if not each["file"]]
    return files + [(name, f"the {name}", each["sha256"]) for name, each in in_no_file]


def _differences(old: Version, new: Version) -> dict[str, str]:
    before = {key: sha256 for key, _, sha256 in _entries(old)}
    return {key: what for key, what, sha256 in _entries(new) if before.get(key, sha256) != sha256}
