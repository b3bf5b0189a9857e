"""What an algorithm is given, and where it declares what more it needs."""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import attrs
import torch

from fw.config import Lazy, UserError, with_defaults
from fw.core import (
    Algorithm,
    Batch,
    DataScheduler,
    Decoder,
    Example,
    Model,
    Objective,
    StageContext,
    Stateful,
    Tokens,
    derive_seed,
)
from fw.core.runs.stored_models import build_model
from fw.core.runtime.phases import phase
from fw.core.runtime.randomness import private_random
from fw.data import Feed
from fw.evaluation.scoring import without_training
from fw.optim import Updater, UpdateRule
from fw.train.objectives import on_policy
from fw.train.objectives.frozen_models import (
    FrozenModels,
    check_comparable,
    model_at_start,
    warn_of_other_tokens,
)
from fw.train.objectives.parts import ObjectiveParts
from fw.train.parallel.blocks import plain_blocks
from fw.train.parallel.engines import Engine, widen_trained
from fw.train.trainable import embedding_weights

Kept = TypeVar("Kept", bound=Stateful)

log = logging.getLogger(__name__)

MAIN = "train"
_OBJECTIVE, _FROZEN = "fw/objective", "fw/frozen"
"""Keys of a checkpoint that no algorithm will have taken."""


class Training:
    """Whatever is declared here is scheduled, logged and checkpointed by the trainer."""

    max_steps: int
    """The number of steps that the stage will take."""
    examples: Sequence[Example]
    """Those of the trainer's `data`, for a method to check before it trains."""

    def __init__(
        self, context: StageContext, engine: Engine, objective: Objective, feed: Feed
    ) -> None:
        """`feed` has the trainer's batch sizes, and no examples yet."""
        self.context = context
        self.engine = engine
        self.model = engine.model
        self.runtime = context.runtime
        self.objective = objective
        self.data: dict[str, DataScheduler] = {}
        self.updaters: dict[str, Updater] = {}
        self._feeds: list[Feed] = []
        self._kept: dict[str, Stateful] = {}
        self.batch_size, self.micro_batch_size = feed.batch_size, feed.micro_batch_size
        self._template = attrs.evolve(
            feed,
            weight=_checked_weight(objective),
            runtime=context.runtime,
            model=self.model,
            step=lambda: context.step,
        )
        self._algorithm: Algorithm | None = None
        self._frozen, self._parts = FrozenModels(), ObjectiveParts(objective)
        self._parts.leave_out(self.model)
        self._reference: Model | None = None
        self._trains_objective = True
        self._has_dropout = True
        self._made_tokens = 0
        self._is_between_steps = False
        """Set once a step has failed and been undone."""

    @property
    def updater(self) -> Updater:
        """The main one, over the trainable parameters of the model and the objective."""
        return self.updaters[MAIN]

    @property
    def tokens(self) -> int:
        """How many tokens all ranks have been given since this attempt at the stage began."""
        return self._made_tokens + sum(feed.tokens for feed in self._feeds)

    def accumulate(
        self, batches: Sequence[Batch], objective: Objective | None = None
    ) -> dict[str, torch.Tensor | float]:
        """Give the main updater the objective's gradient over a step's micro-batches.

        Returns the objective's values, to be logged: in a mix, also each data set's own.
        An algorithm with a loss of its own gives that as `objective`, here and to `split`.
        """
        totals: dict[str, torch.Tensor | float] = defaultdict(float)
        for number, batch in enumerate(batches, 1):
            with self.engine.micro_batch(last=number == len(batches)):
                losses = self.engine.losses(batch, objective)
                self.engine.backward(self.updater, losses["loss"] * batch.share)
            for name, loss in losses.items():
                if not isinstance(loss, torch.Tensor):
                    raise UserError(
                        f'its "{name}" is a {type(loss).__name__}. An objective returns tensors, '
                        "and an algorithm or an evaluator can log anything else.",
                        ".objective",
                    )
                totals[name] += loss.detach() * batch.share
                if batch.source:
                    key, weight = batch.source
                    totals[f"{name}/{key}"] += loss.detach() * (batch.share / weight)
        return totals

    def frozen(self, model: Model | Lazy[Model] | None = None, comparable: bool = False) -> Model:
        """A teacher, or by default a reference: the model as it was when this stage began.

        Use the model that this returns. It is placed, in evaluation mode, and in no checkpoint.
        If it must be `comparable`, one with other tokens or classes is refused.
        """
        if model is None or model is self.model:
            # While the stage is set up, each caller gets its own, which it is free to change.
            if self._reference is None or self._algorithm is None:
                self._reference = self.frozen(model_at_start(self.engine.unsharded, self.context))
            return self._reference
        given = build_model(model) if isinstance(model, Lazy) else model
        if comparable:
            check_comparable(given, self.model)
        else:
            warn_of_other_tokens(given, self.model)
        self._frozen.add(given)
        self._parts.leave_out(given)
        self._parts.given_models = [each for each in self._parts.given_models if each is not given]
        return self.engine.place_frozen(given.eval().requires_grad_(False))

    def sample(self, decoder: Decoder | Lazy[Decoder], batch: Batch) -> list[Sequence[Tokens]]:
        """The model's outputs for each example's prompt, with dropout and gradients off.

        They depend on the seed, the step and the row, and not on how the batch was split.
        """
        built = decoder.build() if isinstance(decoder, Lazy) else decoder
        seed = derive_seed(self.context.seeds.model, "samples", self.context.step)
        with (
            phase("sampling"),
            without_training(self.model),
            self.engine.evaluating(),
            self.runtime.autocast(),
        ):
            return on_policy.sample(self.model, built, batch, seed)

    def sample_examples(
        self, decoder: Decoder | Lazy[Decoder], batch: Batch
    ) -> list[list[Example]]:
        """As `sample`. Each output is the target of a copy of its example, ready to train on.

        Its `extra["finished"]` is False if the length limit cut it off.
        """
        built = decoder.build() if isinstance(decoder, Lazy) else decoder
        answered = zip(batch.examples, self.sample(built, batch), strict=True)
        return [
            [on_policy.as_example(self.model, built, example, tokens) for tokens in outputs]
            for example, outputs in answered
        ]

    def split(self, examples: Sequence[Example], objective: Objective | None = None) -> list[Batch]:
        """Micro-batches with their shares, for the examples that this rank has made in a step."""
        weight = self._template.weight if objective is None else objective.weight
        batches = attrs.evolve(self._template, weight=weight)._split_own(examples)
        self._made_tokens += sum(len(each.target) for each in batches[0].whole)
        return batches

    def turn_off_dropout(self) -> None:
        """For the whole stage, as a loss on a ratio of two passes' probabilities needs."""
        self._has_dropout = False

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """For the start of a step, which may draw data but must change nothing else.

        After a `UserError` inside, on any rank, the run is saved as it was before this step.
        """
        positions = {name: copy.deepcopy(each.state_dict()) for name, each in self.data.items()}
        ranks, error = self.runtime.ranks, None
        seed = derive_seed(self.context.seeds.model, "before", self.context.step, ranks.rank)
        try:
            with private_random(self.runtime.device, seed):
                yield
        except UserError as raised:
            error = raised
        if errors := [each for each in ranks.gather(error) if each]:
            for name, position in positions.items():
                self.data[name].load_state_dict(position)
            self._is_between_steps = True
            raise error or errors[0]

    def plain_blocks(self) -> AbstractContextManager[None]:
        """Neither recomputes nor compiles them: for passes with a cache, which cannot run twice."""
        return plain_blocks(self.model)

    def add_updater(
        self, name: str, parameters: Iterable[tuple[str, torch.nn.Parameter]], rule: UpdateRule
    ) -> Updater:
        """Its rates and gradient norm are logged under `name/`."""
        trainable = [pair for pair in parameters if pair[1].requires_grad]
        if self.engine.reduces and name != MAIN:
            raise UserError("DDP and FSDP2 serve one updater. Remove the algorithm's uses_engine.")
        if name != MAIN:
            widen_trained(self.model, [parameter for _, parameter in trainable])
            self.updater._give_up(parameter for _, parameter in trainable)
        updater = Updater(
            trainable,
            rule,
            self.max_steps,
            self.runtime,
            self.engine.reduces,
            of_objective=self._parts.parameters().values() if name == MAIN else (),
            embeddings=embedding_weights(self.model),
        )
        self.updaters[name] = self.keep(f"updaters/{name}", updater)
        return updater

    def add_data(
        self,
        name: str,
        key: str,
        scheduler: Lazy[DataScheduler] = Lazy("data_scheduler", "shuffle"),
        batch_size: int | None = None,
    ) -> None:
        """Serve the data set `key` to the algorithm as `data[name]`."""
        feed = attrs.evolve(
            self._template,
            examples=self.context.examples(key),
            key=key,
            read=self.context.examples,
            batch_size=batch_size or self._template.batch_size,
            seed=derive_seed(self.context.seeds.data, name),
        )
        feed._drawn = []
        self._feeds.append(feed)
        self.data[name] = self.keep(f"data/{name}", scheduler.build(feed))

    def keep(self, name: str, part: Kept) -> Kept:
        """Include `part`, such as a second network, in every checkpoint."""
        if name in self._kept:
            raise ValueError(f'"{name}" is declared twice')
        self._kept[name] = part
        return part

    def _pop_drawn(self) -> list[Example]:
        """The examples that the data schedulers have chosen since the last call."""
        return [example for feed in self._feeds for example in feed._pop_drawn()]

    def _train_mode(self) -> Model:
        """The model itself stays in training mode, since activation checkpointing asks it."""
        self.model.train()
        if not self._has_dropout:
            for part in self.model.children():
                part.eval()
        return self.model

    def _set_up_objective(self) -> None:
        parts, device = self._parts, self.runtime.device
        parts.to(device)
        with_defaults(Objective, self.objective).setup(self)
        parts.to(device)
        for model in parts.given_models:
            log.info("The objective's %s is neither trained nor saved.", type(model).__name__)
            warn_of_other_tokens(model, self.model)
            model.to(device)

    def state_dict(self) -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in self._kept.items()}
        objective = self._parts.state_dict() | {"trains": self._trains_objective}
        return state | {_OBJECTIVE: objective, _FROZEN: self._frozen.state_dict()}

    def _load_objective(self, state: Mapping[str, Any]) -> None:
        if _OBJECTIVE in state:
            self._parts.load_state_dict(state[_OBJECTIVE])
            self._frozen.load_state_dict(state[_FROZEN])

    def _load_for_scoring(self, state: Mapping[str, Any]) -> None:
        self._load_objective(state)
        for name, part in self._kept.items():
            if not name.startswith(("data/", "updaters/")):
                part.load_state_dict(state[name])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._load_objective(state)
        self._trains_objective = state.get(_OBJECTIVE, {}).get("trains", False)
        if not self._trains_objective and self.updater._give_up_objective():
            log.warning(
                "An earlier release began this stage, and did not train the objective's "
                "parameters. They stay as they are. To train them, pass --redo."
            )
        for name, part in self._kept.items():
            part.load_state_dict(state[name])


def _checked_weight(objective: Objective) -> Callable[[Example], float]:
    is_checked = False

    def weight(example: Example) -> float:
        nonlocal is_checked
        own = objective.weight(example)
        if own and example.weight != 1 and not is_checked:
            is_checked = True
            if own == objective.weight(attrs.evolve(example, weight=1)):
                log.warning(
                    "%s has a weight, which the objective's weight(example) does not use.",
                    example.where,
                )
        return own

    return weight
