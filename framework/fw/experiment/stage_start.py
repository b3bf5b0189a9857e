"""What a model learns of a stage's data before that stage begins, in a run and in a dry run."""

from fw.core import StageContext
from fw.core.runs.stored_prompting import note_training
from fw.experiment.plan import Plan, StagePlan
from fw.train import Trainer


def prepare_model(plan: Plan, planned: StagePlan, context: StageContext) -> None:
    """A resumed one has it from its checkpoint."""
    if isinstance(planned.stage, Trainer) and not context.resumed:
        key = planned.stage.data
        note_training(context.model, plan.data[key].config, context.examples(key))
