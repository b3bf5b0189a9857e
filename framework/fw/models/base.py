"""The one base of the models around a `transformers` network. It holds their parts."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Literal, Self

import attrs
import torch

from fw.base.errors import located
from fw.config import Lazy, UserError
from fw.core import Adapter, Model, TextFormat
from fw.core.model import fingerprints
from fw.core.runtime.randomness import private_random
from fw.models.adapters import sites
from fw.models.adapters.peft_import import import_adapter
from fw.models.adapters.routing import Adapters
from fw.models.adapters.trial import AdapterTrial
from fw.models.backbone.added_tokens import AddedTokens, check_tables
from fw.models.backbone.characters import keeping_spaces
from fw.models.backbone.chat_templates import missing_tokens, read_template, recorded_prompting
from fw.models.backbone.network import Backbone
from fw.models.backbone.traits import Traits
from fw.models.layouts.layout import Layout

log = logging.getLogger(__name__)


@attrs.define
class Changes:
    """How else than by adapters it differs from its checkpoint. The fields are keys of `shape`."""

    tokenizer: dict[str, Any] = attrs.field(factory=dict)
    saved_modules: dict[str, bool] = attrs.field(factory=dict)
    """Those that came with a `peft` adapter, and whether each trains along with adapters."""
    untied: bool = False
    characters: list[str] = attrs.field(factory=list)
    """The added tokens that stand for characters of its targets."""
    random: dict[str, str] = attrs.field(factory=dict)
    """The fingerprints of the weights that began at random in place of trained ones."""


class HuggingFaceModel(Model):
    """A subclass loads a backbone, probes it, and passes both on to this constructor.

    Args:
        pretrained: The hub name or the folder of the model to start from.
        revision: The branch, tag or commit of that model.
        config: Settings of `transformers` to change. Without `pretrained`, those of a fresh model.
        tokenizer: The hub name or the folder of a tokenizer. By default it is the pretrained
            model's, or else bytes.
        tokenizer_config: Settings of the tokenizer, such as its languages.
        labels: The names of its classes.
        adapter: If it is given, this adapter trains and the rest is frozen.
        fast_path: Whether a batch's examples may be joined into one row, which saves their padding.
        prompt_prefix: A text to put before every prompt that is not empty. By default it is the
            one that an export of fw's records.
        dtype: The type that frozen weights are held in.
        quantize: Holds the linear layers of its blocks in 4 or 8 bits. They then cannot train.
        chat_template: A Jinja file, or another tokenizer, that gives it a chat template.
    """

    encoder_decoder: ClassVar[bool] = False

    text: TextFormat
    network: Any
    """The `transformers` model."""
    adapters: Adapters
    added_tokens: AddedTokens
    changed_settings: dict[str, Any]
    """What the experiment changed in the network's config."""
    hub_kernels: bool
    """Whether transformers may replace its layers by kernels that it downloads."""

    def __init__(
        self,
        backbone: Backbone,
        text: TextFormat | None,
        traits: Traits,
        adapter: Lazy[Adapter] | None,
    ) -> None:
        super().__init__()
        self.network, self.training = backbone.network, backbone.network.training
        if text:
            self.text = text
        self.prompting = recorded_prompting(backbone)
        self.changed_settings = dict(backbone.changed_settings)
        self.hub_kernels = backbone.hub_kernels
        self.frozen_dtype, self.was_rounded = backbone.frozen_dtype, backbone.was_rounded
        self.fixed_weights = {f"network.{name}" for name in traits.fixed_weights}
        self.pretrained_fingerprints = {f"network.{n}": v for n, v in backbone.fingerprints.items()}
        # Long names, since users' subclasses have a `backbone` of their own.
        self.loaded_backbone = attrs.evolve(backbone, peft=None)
        random = {f"network.{name}": backbone.missing[name] for name in traits.random_weights}
        self.backbone_changes = Changes(random=random)
        commit = backbone.peft.commit if backbone.peft else backbone.commit
        self._pinned: dict[str, Any] = {"revision": commit} if commit else {}

        self.added_tokens = AddedTokens.after(self.network, backbone.tokenizer)
        self._layout = Layout(self.network, traits, self.added_tokens)
        trial = AdapterTrial(self._layout, backbone.task.predicts_next)
        self.adapters = Adapters(self.network, trial)
        if adapter and backbone.peft:
            problem = "pretrained names an adapter already. An adapters stage can add a second."
            raise UserError(problem, ".adapter")
        if adapter:
            self.adapters.add("default", adapter)
        elif backbone.peft:
            with located(".pretrained"):
                import_adapter(self, "default", backbone.peft)
        if self.adapters.names:
            self.adapters.use("default")

    @property
    def network_traits(self) -> Traits:
        """What trying the network has shown."""
        return self._layout.traits

    @property
    def packed(self) -> bool:
        """Whether it is on the fast path."""
        return self.network_traits.can_pack

    @packed.setter
    def packed(self, value: bool) -> None:
        self._layout.traits = attrs.evolve(self.network_traits, can_pack=value)

    @property
    def shares_prefixes(self) -> bool:
        return self.packed and self.network_traits.is_causal

    @property
    def pads(self) -> bool:
        return not self.packed and self.network_traits.can_pad

    def train(self, mode: bool = True) -> Self:
        """Turns dropout on or off."""
        if mode:
            for (module, name), value in self.network_traits.training_settings.items():
                setattr(self.network.get_submodule(module), name, value)
        return super().train(mode)

    def add_tokens(
        self,
        tokens: Sequence[str],
        special: bool = True,
        center: Literal["mean", "zero"] = "mean",
        std: float = 0.02,
    ) -> None:
        if trace := self.network_traits.trace:
            check_tables(self.network, trace.token_tables)
        self.added_tokens.add(
            self.network, self.text.tokenizer, tokens, special, center == "mean", std
        )
        self._renew_format()

    def add_characters(self, characters: Sequence[str]) -> None:
        """As tokens that leave the spaces round them alone. Their rows depend on no seed."""
        self.keep_spaces(characters)
        with private_random(torch.device("cpu"), 0):
            self.add_tokens(characters, special=False)
        self.mark_rows_random()

    def keep_spaces(self, characters: Sequence[str]) -> None:
        """Readies the tokenizer for those characters."""
        if not self.backbone_changes.characters:
            self.text = attrs.evolve(self.text, tokenizer=keeping_spaces(self.text.tokenizer))
        self.backbone_changes.characters += characters

    def mark_rows_random(self) -> None:
        """Nothing may use the model until the rows of the tokens that it got last have trained."""
        # Every step moves the output rows, but an input row only if its token comes up.
        side = list(dict(self.added_tokens[-1].named_parameters()))[-1]
        name = f"added_tokens.{len(self.added_tokens) - 1}.{side}"
        self.backbone_changes.random |= fingerprints(self, {name})

    def change_tokenizer(self, settings: Mapping[str, Any]) -> None:
        """Sets attributes of the tokenizer, so that checkpoints keep them."""
        for key, value in settings.items():
            setattr(self.text.tokenizer, key, value)
        self.backbone_changes.tokenizer |= settings
        self._renew_format()

    def _renew_format(self) -> None:
        """It remembers what it found by trying the tokenizer."""
        if attrs.has(type(self.text)):
            self.text = attrs.evolve(self.text)

    def use_chat_template(self, source: str | None) -> None:
        """Takes that of a Jinja file or of another tokenizer, with the tokens that it needs."""
        if source is None:
            return
        with located(".chat_template"):
            template, candidates = read_template(source)
            self.change_tokenizer({"chat_template": template})
            if "bos_token" in str(template) and self.text.tokenizer.bos_token is None:
                log.info("The chat template needs a start token, so end-of-text serves as that.")
                self.change_tokenizer({"bos_token": self.text.tokenizer.eos_token})
            if tokens := missing_tokens(self.text, candidates):
                log.info("The chat template brings the new tokens %s.", " ".join(tokens))
                self.add_tokens(tokens)
        self._pinned["chat_template"] = None  # its shape has all of it

    def untie_embeddings(self) -> None:
        """Gives the output layer a weight of its own."""
        head = self.network.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        self.added_tokens.untie()
        self.backbone_changes.untied, self.network.config.tie_word_embeddings = True, False

    def blocks(self) -> list[torch.nn.Module]:
        return list(sites.layers(self.network).values())

    def recompute_context(self) -> AbstractContextManager[Any]:
        return self.adapters.using(self.adapters.route)

    def default_trainable(self) -> list[str]:
        """The adapters in use, if there are any, or else the network; added tokens; a new head."""
        chosen = set(self.adapters.parameters(active_only=True))
        chosen = chosen or set(self.network.parameters()) - set(self.adapters.parameters())
        chosen |= set(self.added_tokens.parameters())
        saved = [name for name, trains in self.backbone_changes.saved_modules.items() if trains]
        for name in [*self.loaded_backbone.head_modules, *saved]:
            chosen |= set(self.network.get_submodule(name).parameters())
        return [name for name, parameter in self.named_parameters() if parameter in chosen]

    def shape(self) -> dict[str, Any]:
        shape = {"tokens": self.added_tokens.shape(), "adapters": self.adapters.shape()}
        optional, text = attrs.asdict(self.backbone_changes), vars(self).get("text")
        if isinstance(text, TextFormat) and "strftime_now" in str(text.tokenizer.chat_template):
            optional["today"] = text.today
        return shape | {key: value for key, value in optional.items() if value}

    def reshape(self, shape: dict[str, Any]) -> None:
        if shape.get("untied") and not self.backbone_changes.untied:
            self.untie_embeddings()
        if characters := shape.get("characters", [])[len(self.backbone_changes.characters) :]:
            self.keep_spaces(characters)
        for group in shape["tokens"][len(self.added_tokens) :]:
            self.add_tokens(group["tokens"], group["special"])
        self.adapters.reshape(shape["adapters"])
        self.backbone_changes.saved_modules = dict(shape.get("saved_modules", {}))
        self.backbone_changes.random = dict(shape.get("random", {}))
        if "tokenizer" in shape:
            self.change_tokenizer(shape["tokenizer"])
        if "today" in shape:
            self.text = attrs.evolve(self.text, today=shape["today"])

    def pinned_arguments(self) -> dict[str, Any]:
        return dict(self._pinned)
