"""Keeps each released name importable from the module that defined it at its release."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_NEW_PLACES = {
    "fw.config.errors": ["fw.base.errors"],
    "fw.config.paths": ["fw.base.paths", "fw.base.downloads"],
    "fw.core.checkpoints": ["fw.core.runs.checkpoints"],
    "fw.core.patterns": ["fw.base.patterns"],
    "fw.core.randomness": ["fw.core.runtime.randomness"],
    "fw.core.ranks": ["fw.core.runtime.ranks"],
    "fw.core.run": ["fw.core.runs.run"],
    "fw.core.signals": ["fw.core.runtime.signals"],
    "fw.core.storage": ["fw.core.runs.storage"],
    "fw.core.text": ["fw.core.text_format"],
    "fw.data.concat": ["fw.data.datasets.concat"],
    "fw.data.episodes": ["fw.data.schedulers.episodes"],
    "fw.data.mixing": ["fw.data.schedulers.mixing"],
    "fw.data.neighbours": ["fw.data.schedulers.neighbours"],
    "fw.data.rows": ["fw.data.readers.rows"],
    "fw.data.streams": ["fw.data.schedulers.streams"],
    "fw.data.table": ["fw.data.datasets.table"],
    "fw.data.text": ["fw.data.datasets.plain_text"],
    "fw.evaluation.generating": ["fw.evaluation.batch_decoding"],
    "fw.evaluation.generation": ["fw.evaluation.decoding_evaluators"],
    "fw.evaluation.loss": ["fw.evaluation.loss_evaluator"],
    "fw.train.experiment": ["fw.experiment.experiment"],
    "fw.train.exports": ["fw.api.export_model"],
    "fw.train.meta": ["fw.meta"],
    "fw.train.meta.domains": ["fw.meta.domains"],
    "fw.train.meta.inner_optimizers": ["fw.meta.inner_optimizers"],
    "fw.train.meta.maml": ["fw.meta.maml"],
    "fw.train.meta.reptile": ["fw.meta.reptile"],
    "fw.train.meta.trainer": ["fw.meta.meta_trainer"],
    "fw.train.prompting": ["fw.api.generate_text"],
    "fw.train.rescoring": ["fw.api.evaluate_run"],
    "fw.train.stages": ["fw.stages"],
    "fw.train.stages.evaluate": ["fw.stages.evaluate"],
    "fw.train.stages.generate": ["fw.stages.generate"],
    "fw.train.stages.reshape": ["fw.stages.reshape"],
    "fw.train.training": ["fw.train.algorithm_context"],
}
"""For each old module, the ones that hold its content now."""


class _OldModules(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if fullname in _NEW_PLACES else None

    def exec_module(self, module: ModuleType) -> None:
        for place in _NEW_PLACES[module.__name__]:
            for name, value in vars(importlib.import_module(place)).items():
                # A submodule is imported by its own old name.
                if not name.startswith("_") and not isinstance(value, ModuleType):
                    setattr(module, name, value)


def forwarding(module: str, places: Mapping[str, str]) -> Callable[[str], Any]:
    """The `__getattr__` of a module that has lost some names. Each is imported on first use."""

    def find(name: str) -> Any:
        if name not in places:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(importlib.import_module(places[name]), name)

    return find


def keep_importable() -> None:
    sys.meta_path.append(_OldModules())
