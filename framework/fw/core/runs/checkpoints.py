"""The checkpoints of one stage: saving, checking, choosing and retiring them."""

import json
import logging
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from fw.base.paths import file_sha256
from fw.config import Natural, UserError
from fw.core.model import Model
from fw.core.runs import storage, upgrade
from fw.core.runs.stored_models import (
    MODEL_FILES,
    describe_model,
    read_description,
    read_model,
    write_model,
)

log = logging.getLogger(__name__)

Choice = Literal["last", "best"] | Natural | None
"""None is the best checkpoint if the stage keeps one, and otherwise the last."""
_NAME = re.compile(r"step-\d+")
_MANIFEST = "checkpoint.json"


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step-"))

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return upgrade.manifest(storage.read_json(self.path / _MANIFEST, ["step", "files"]))

    @property
    def resumable(self) -> bool:
        """Whether it holds a stage's own state, besides the model."""
        return "state.json" in self.manifest["files"]

    @property
    def model_files(self) -> dict[str, str]:
        """Their checksums, by name."""
        return {name: each for name, each in self.manifest["files"].items() if name in MODEL_FILES}

    def damage(self, model_only: bool = False) -> str | None:
        try:
            files = self.manifest["files"]
            for name in self.model_files if model_only else files:
                if not (self.path / name).is_file():
                    return f"{name} is missing"
                if file_sha256(self.path / name) != files[name]:
                    return f"{name} fails its checksum"
        except (UserError, KeyError, TypeError):
            return f"{_MANIFEST} is missing or unreadable"
        return None

    def spare_foreign_files(self) -> None:
        """Before it is removed: what someone else put into it moves to a folder beside it."""
        if self.path.is_symlink():  # only the link will go
            return
        ours = {_MANIFEST, *MODEL_FILES, "state.json", "state.safetensors"}
        if foreign := [file for file in self.path.glob("*") if file.name not in ours]:
            kept = storage.unused_path(self.path.with_name(f"kept-{self.path.name}"))
            kept.mkdir()
            for file in foreign:
                file.rename(kept / file.name)
            log.info("Moved the files in %s that fw did not write to %s.", self.path.name, kept)

    def remove(self) -> None:
        self.spare_foreign_files()
        storage.remove_folder(self.path)

    def holds(self, model: Model) -> bool:
        present = json.loads(storage.to_json(describe_model(model)))
        return bool(read_description(self.path) == present)

    def load_model(self) -> Model:
        return read_model(self.path)

    def load_state(self) -> dict[str, Any]:
        return upgrade.state(storage.read_state(self.path))


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def all(self) -> list[Checkpoint]:
        """Oldest first."""
        paths = [p for p in self.folder.glob("step-*") if _NAME.fullmatch(p.name)]
        return sorted(map(Checkpoint, paths), key=lambda checkpoint: checkpoint.step)

    def save(
        self,
        step: int,
        model: Model | Checkpoint,
        state: Mapping[str, Any] | None = None,
        **notes: Any,
    ) -> Checkpoint:
        """Given a checkpoint as the model, shares its files instead of writing them again."""
        path = self.folder / f"step-{step:08d}"
        try:
            Checkpoint(path).spare_foreign_files()
            with storage.atomic_folder(path) as partial:
                if isinstance(model, Checkpoint):
                    for name in model.model_files:
                        storage.link(model.path / name, partial / name)
                else:
                    write_model(partial, model)
                if state is not None:
                    storage.write_state(partial, state)
                files = {file.name: file_sha256(file) for file in sorted(partial.iterdir())}
                storage.write_json(partial / _MANIFEST, {"step": step, **notes, "files": files})
        except OSError as error:
            raise OSError(
                f"cannot save {path}: {error}\nEarlier checkpoints are intact. "
                "Make room or restore access, then resume: the same command, without any --redo."
            ) from error
        return Checkpoint(path)

    def newest(self, model_only: bool = False) -> Checkpoint | None:
        for checkpoint in reversed(self.all()):
            if not (damage := checkpoint.damage(model_only)):
                return checkpoint
            log.warning("Passing over the damaged checkpoint %s: %s.", checkpoint.path, damage)
        return None

    def recover(self) -> Checkpoint | None:
        """The newest whole checkpoint. Damaged ones after it are renamed, and kept."""
        for leftover in self.folder.glob(f".*{storage.PARTIAL}"):
            # A kill while one checkpoint replaced another can leave the only copy aside.
            path = leftover.with_name(leftover.name[1:].removesuffix(storage.PARTIAL))
            unplaced = _NAME.fullmatch(path.name) and not path.exists()
            if unplaced and not Checkpoint(leftover).damage():
                leftover.rename(path)
            else:
                shutil.rmtree(leftover)
        newest = self.newest()
        for checkpoint in self.all():
            if newest is None or checkpoint.step > newest.step:
                path = checkpoint.path
                path.rename(storage.unused_path(path.with_name(f"damaged-{path.name}")))
        return newest

    def choose(self, choice: Choice) -> Checkpoint:
        saved = self.all()
        if not saved:
            raise UserError(f"{self.folder} has no checkpoint. Train further first.")
        if not isinstance(choice, int):
            best = None if choice == "last" else self.best_step()
            if best is None and choice == "best":
                raise UserError(
                    f'stage "{self.folder.parent.name}" has no best. Leave --stage out, or '
                    "train with best: { metric: 'val/loss', mode: 'min' }."
                )
            choice = saved[-1].step if best is None else best
        by_step = {checkpoint.step: checkpoint for checkpoint in saved}
        steps = ", ".join(str(step) for step in by_step if step != choice) or "none"
        if choice not in by_step:
            raise UserError(f"{self.folder} has no step {choice}. Saved steps: {steps}.")
        if damage := by_step[choice].damage(model_only=True):
            raise UserError(
                f"{by_step[choice].path} is damaged: {damage}. Restore it, or choose another with "
                f"--checkpoint STEP. Other saved steps: {steps}."
            )
        return by_step[choice]

    def best_step(self) -> int | None:
        """As the newest checkpoint that can be read has noted it."""
        for checkpoint in reversed(self.all()):
            with suppress(UserError):
                return checkpoint.manifest.get("best_step")
        return None

    def retire(self, keep_last: int, keep_every_n: int | None = None) -> None:
        checkpoints = self.all()
        # Keep the best of each survivor too, so that a run can fall back on any of them.
        best = set()
        for checkpoint in checkpoints[-keep_last:]:
            try:
                best.add(checkpoint.manifest.get("best_step"))
            except UserError:  # a damaged checkpoint cannot be fallen back on
                continue
        for checkpoint in checkpoints[:-keep_last]:
            milestone = keep_every_n and checkpoint.step % keep_every_n == 0
            if checkpoint.step not in best and not milestone:
                checkpoint.remove()
