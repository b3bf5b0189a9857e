"""Building the model that a stage names, with the labels of its training data."""

from itertools import chain, takewhile

from fw.core import Model
from fw.core.labels import LabelModel
from fw.core.runs.stored_models import build_model
from fw.experiment.data_loading import Datasets
from fw.experiment.plan import Plan, StagePlan
from fw.train import Trainer


def new_model(plan: Plan, planned: StagePlan, datasets: Datasets) -> Model:
    assert planned.model
    model = build_model(planned.model)
    if isinstance(model, LabelModel) and model.needs_labels:
        later = takewhile(lambda each: not each.model, plan.stages[planned.position + 1 :])
        stages = [each.stage for each in (planned, *later)]
        trained_on = [str(stage.data) for stage in stages if isinstance(stage, Trainer)]
        keys = [key for key in dict.fromkeys(trained_on or ["train"]) if key in plan.given_data]
        # A head that is trained already keeps its classes, if nothing is to train it further.
        if keys and (trained_on or not model.labels):
            model.read_labels(lambda: chain(*(datasets.examples(key, model) for key in keys)))
    return model
