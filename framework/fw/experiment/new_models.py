"""Fitting a stage's model to its training data: its labels, and the characters of its targets."""

import logging
from itertools import chain, takewhile

from fw.config import Lazy
from fw.config.construct import walk
from fw.core import Model, QuickStage, TextFormat
from fw.core.building import building
from fw.core.labels import LabelModel
from fw.core.runs.stored_models import build_model
from fw.data.schedulers.few_shot import FewShotEpisodes
from fw.experiment.data_loading import Datasets
from fw.experiment.plan import Plan, StagePlan
from fw.models.backbone.characters import is_lossless, missing_characters
from fw.models.base import HuggingFaceModel
from fw.models.random_weights import assume_trained
from fw.train import Trainer

log = logging.getLogger(__name__)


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


def add_characters(planned: StagePlan, model: Model, datasets: Datasets) -> None:
    """Before a trainer begins, and before its data is encoded: what its targets need."""
    if not (isinstance(planned.stage, Trainer) and isinstance(model, HuggingFaceModel)):
        return
    writes = model.loaded_backbone.task.predicts_next and type(model.text) is TextFormat
    if not writes or is_lossless(model.text):
        return
    if teacher := _teacher(planned.stage, model):  # the two must have the same tokens
        theirs, ours = teacher.text.get_vocab(), model.text.get_vocab()
        new = [each for each in sorted(theirs, key=theirs.__getitem__) if each not in ours]
        characters = new if all(len(each) == 1 for each in new) else []
    else:
        characters = missing_characters(model.text, datasets.examples(planned.stage.data, model))
    if characters:
        log.info("The targets need the new tokens %s.", " ".join(map(repr, characters[:20])))
        model.add_characters(characters)


def _teacher(trainer: Trainer, model: HuggingFaceModel) -> HuggingFaceModel | None:
    """Or a reference: another language model that its objective names, without its weights."""
    for part in walk(trainer.objective):
        if isinstance(part, Lazy) and part.kind == "model":
            with building(weightless=True):
                other = build_model(part)
            if isinstance(other, type(model)):
                return other
    return None


def pass_over(planned: StagePlan, model: Model) -> None:
    """A dry run takes it that a stage which may train has trained the model's random weights."""
    stage = planned.stage
    if not (stage.only_reads_model or isinstance(stage, QuickStage)):
        scheduler = stage.data_scheduler.component.factory if isinstance(stage, Trainer) else None
        assume_trained(model, with_output_layer=scheduler is not FewShotEpisodes)
