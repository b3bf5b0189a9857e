"""The stages that add a task with its new modules, and settle which of them it keeps."""

from typing import Any

import attrs

from fw import Lazy, StageContext, UserError, register
from fw.config import DataKey, Natural
from fw.core import Adapter, QuickStage
from fw_continual.model import ContinualLM, Task, adapter_of, continual


def adapter_parameters(model: ContinualLM) -> int:
    return sum(parameter.numel() for parameter in model.adapters.parameters())


@register("stage", "begin_task")
@attrs.frozen(kw_only=True)
class BeginTask(QuickStage):
    """Adds the task of `data`, and a new `adapter` module in each layer from `first_layer` on.

    A layer with older modules then mixes them all, by the logits +reuse_bias for each old one and
    -reuse_bias for the new, until a `choose_path` stage.
    """

    data: DataKey
    """The data set of the new task."""
    adapter: Lazy[Adapter] | None = None
    """The kind of the new modules. Without one, none is added."""
    first_layer: Natural = 0
    """Earlier layers get no module."""
    reuse_bias: float = 0.15
    """Each old module's logit starts at plus this, and the new one's at minus this."""

    def run(self, context: StageContext) -> dict[str, Any]:
        model, examples = continual(context.model), context.examples(self.data)
        name, layers = examples[0].task, range(len(model.blocks()))
        if name is None or any(example.task != name for example in examples):
            raise UserError(f"data.{self.data} must be one task's. Read it through name: 'task'.")
        self._check(model, name, len(layers))
        adapted = layers[self.first_layer :] if self.adapter else []
        path = [name if layer in adapted else None for layer in layers]
        question = examples[0].extra["question"]
        model.tasks.append(Task(name, question, max(map(len, examples)), path))
        if self.adapter:
            model.adapters.add(adapter_of(name), self.adapter, adapted)
        for layer in adapted:
            if old := len(model.candidates(layer)) - 1:
                model.add_choices(layer, [self.reuse_bias] * old + [-self.reuse_bias])
        return {"examples": len(examples), "adapter_parameters": adapter_parameters(model)}

    def _check(self, model: ContinualLM, name: str, layers: int) -> None:
        if name in (task.name for task in model.tasks):
            raise UserError(f'the model has a task "{name}" already. Give this one another name.')
        if len(model.tasks) == model.max_tasks:
            raise UserError(
                f"the model has tokens for only {model.max_tasks} tasks. "
                "Start a new run with a larger model.max_tasks."
            )
        if model.choices:
            raise UserError(
                f'"{model.newest.name}" has no path yet. Put a choose_path stage first.'
            )
        if self.first_layer >= layers:
            raise UserError(f"the model's layers end at {layers - 1}.", ".first_layer")


@register("stage", "choose_path")
class ChoosePath(QuickStage):
    """Gives the newest task each layer's likeliest module, and drops the new ones that lost.

    Its results keep the learned mixing weights, by layer and by the task that made each module.
    """

    def run(self, context: StageContext) -> dict[str, Any]:
        model = continual(context.model)
        task = model.newest
        weights = {}
        for layer, choice in [(int(key), each) for key, each in model.choices.items()]:
            logits, shares = choice.tolist(), choice.detach().softmax(0).tolist()
            for name, share in zip(model.candidates(layer), shares, strict=True):
                weights[f"mixing/layer_{layer}/{name}"] = share
            task.path[layer] = model.candidates(layer)[logits.index(max(logits))]  # ties: oldest
            if task.path[layer] != task.name:
                model.adapters.remove(adapter_of(task.name), [layer])
        model.choices.clear()
        new = task.path.count(task.name)
        return {
            "new_modules": new,
            "reused_modules": len(task.path) - task.path.count(None) - new,
            "adapter_parameters": adapter_parameters(model),
            **weights,
        }
