"""What every model around a `transformers` network has: loading, adapters and added tokens."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, Literal, NamedTuple

import attrs
import torch

from fw.base.errors import located, summarize
from fw.config import Lazy, UserError
from fw.core import Adapter, Batch, Model, TextFormat, Tokens
from fw.core.building import conditions
from fw.core.runs.weights import HALF_TYPES, widen
from fw.core.text.prefixes import PrefixTree
from fw.models.adapters import sites
from fw.models.adapters.peft_folders import PeftFolder
from fw.models.adapters.peft_import import import_adapter
from fw.models.adapters.routing import Adapters
from fw.models.backbone import casting, configs, loading, weight_types
from fw.models.backbone.added_tokens import AddedTokens
from fw.models.backbone.chat_templates import missing_tokens, read_template
from fw.models.backbone.weight_types import DType, Stored
from fw.models.decoding.continuations import padding_id

log = logging.getLogger(__name__)


class Task(NamedTuple):
    """How the libraries that read an export name its kind of model."""

    auto_class: str
    peft: str | None


class HuggingFaceModel(Model):
    """A subclass calls `_load`, sets `text`, and calls `_attach`."""

    encoder_decoder: ClassVar[bool]
    _has_own_head: ClassVar[bool] = False
    """Whether a checkpoint that lacks the head is the usual case."""

    text: TextFormat
    network: Any
    """The `transformers` model."""
    adapters: Adapters
    added_tokens: AddedTokens
    changed_settings: dict[str, Any]
    """What the experiment changed in the network's config."""
    hub_kernels: bool = False
    """Whether transformers may replace its layers by kernels that it downloads."""
    packed: bool = False
    """Whether it is on the fast path."""
    _commit: str | None = None
    _stored = Stored()
    _missing: Collection[str] = ()
    """The network's weights that its checkpoint did not have."""
    _lacks_rows = False
    _peft: PeftFolder | None = None
    """The adapter that `pretrained` names, until it has been put on the network."""

    def __init__(self) -> None:
        super().__init__()
        self._pinned: dict[str, Any] = {}
        self._tokenizer_changes: dict[str, Any] = {}
        self._saved_modules: dict[str, bool] = {}
        """Those that came with a `peft` adapter, and whether each trains along with adapters."""
        self._is_untied = False

    @property
    def _task(self) -> Task:
        raise NotImplementedError

    def _auto_class(self, settings: Any) -> Any:
        """The class that makes a network of this config. It refuses one of another kind."""
        raise NotImplementedError

    def _load(
        self,
        pretrained: str | None,
        revision: str | None,
        config: Mapping[str, Any] | None,
        tokenizer: str | None,
        dtype: DType,
        hub_kernels: bool = False,
        tokenizer_config: Mapping[str, Any] | None = None,
        needs_end: bool = True,
    ) -> Any:
        """Sets `network`, and returns its tokenizer."""
        self.changed_settings = dict(config or {})
        dtype = weight_types.from_settings(dtype, self.changed_settings)
        if hub_kernels and not pretrained:
            raise UserError("it is only for a pretrained model. Remove it.", ".hub_kernels")
        self.hub_kernels = hub_kernels
        if pretrained and PeftFolder.exists(pretrained, revision):
            with located(".pretrained"):
                self._peft = peft = PeftFolder.read(pretrained, revision, tokenizer)
            pretrained, revision, tokenizer = peft.base, peft.config.get("revision"), None
        if pretrained:
            settings, self._commit = loading.pretrained_config(pretrained, revision)
        if commit := self._peft.commit if self._peft else self._commit:
            self._pinned["revision"] = commit
        name, commit, place = tokenizer or loading.BYTES, None, ".tokenizer"
        if pretrained and not tokenizer:
            name, commit, place = pretrained, revision, ".pretrained"
        vocabulary = loading.load_tokenizer(name, commit, place, needs_end, tokenizer_config)
        with loading.allowing_hub_kernels(hub_kernels):
            if pretrained:
                self._load_pretrained(pretrained, revision, settings, dtype)
            else:
                self._make_network(configs.fresh_config(self.changed_settings, vocabulary), dtype)
        rows = self.network.get_input_embeddings().num_embeddings
        self._lacks_rows = len(vocabulary) > rows
        is_special = set(vocabulary.all_special_ids).issuperset
        if self._lacks_rows and not is_special(range(rows, len(vocabulary))):
            problem = f"it has {len(vocabulary)} tokens, but the model has rows for only {rows}."
            raise UserError(problem, ".tokenizer")
        return vocabulary

    def _load_pretrained(
        self, name: str, revision: str | None, settings: Any, dtype: DType
    ) -> None:
        configs.change_config(settings, self.changed_settings)
        auto_class = self._auto_class(settings)
        self._stored = loading.stored_weights(name, revision, settings)
        if conditions().weightless:
            self._make_network(settings, dtype)
            return
        loaded = weight_types.loaded_type(dtype, self._stored)
        with weight_types.making_parameters_in(loaded, self._stored):
            self.network, missing = loading.load_network(
                auto_class,
                name,
                revision,
                settings,
                hub_kernels=self.hub_kernels,
                may_lack_head=self._has_own_head,
            )
        self._missing = missing
        widen(each for name, each in self.network.named_parameters() if name in missing)
        self._prepare_casts(dtype)
        self.mark_pretrained({f"network.{n}" for n in self.network.state_dict().keys() - missing})

    def _make_network(self, settings: Any, dtype: DType) -> None:
        place = torch.device("meta") if conditions().weightless else nullcontext()
        with configs.rejecting_settings(), place:
            self.network = self._auto_class(settings).from_config(settings, dtype=torch.float32)
        weight_types.narrow(self.network, weight_types.loaded_type(dtype, self._stored))
        self._prepare_casts(dtype)

    def _attach(self, adapter: Lazy[Adapter] | None, tokens: int) -> None:
        rows = self.network.get_input_embeddings().num_embeddings
        self.added_tokens = AddedTokens(first_id=min(tokens, rows))
        self.adapters = Adapters(self.network)
        if adapter and self._peft:
            problem = "pretrained names an adapter already. An adapters stage can add a second."
            raise UserError(problem, ".adapter")
        if adapter:
            self.adapters.add("default", adapter)
        elif self._peft:
            with located(".pretrained"):
                import_adapter(self, "default", self._peft)
            self._peft = None
        if self.adapters.names:
            self.adapters.use("default")

    def _use_chat_template(self, source: str | None) -> None:
        if source is None:
            return
        with located(".chat_template"):
            template, candidates = read_template(source)
            self._change_tokenizer({"chat_template": template})
            if "bos_token" in str(template) and self.text.tokenizer.bos_token is None:
                log.info("The chat template needs a start token, so end-of-text serves as that.")
                self._change_tokenizer({"bos_token": self.text.tokenizer.eos_token})
            if tokens := missing_tokens(self.text, candidates):
                log.info("The chat template brings the new tokens %s.", " ".join(tokens))
                self.add_tokens(tokens)
        self._pinned["chat_template"] = None  # its shape has all of it

    def _change_tokenizer(self, settings: Mapping[str, Any]) -> None:
        for key, value in settings.items():
            setattr(self.text.tokenizer, key, value)
        self._tokenizer_changes |= settings
        self._forget_tokenizer()

    def _forget_tokenizer(self) -> None:
        """Its format has remembered what it found by trying the tokenizer."""
        if attrs.has(type(self.text)):
            self.text = attrs.evolve(self.text)

    def _untie(self) -> None:
        head = self.network.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        self.added_tokens.untie()
        self._is_untied, self.network.config.tie_word_embeddings = True, False

    def _check_tokens(self, rows: Iterable[Sequence[int]]) -> None:
        if self._lacks_rows and not getattr(self, "added_tokens", None):
            highest = max(map(max, rows))
            if highest >= self.network.get_input_embeddings().num_embeddings:
                token = self.text.tokenizer.convert_ids_to_tokens(highest)
                raise UserError(
                    f"the model has no row for its tokenizer's {token}. Remove it from the text."
                )

    def _padded(self, batch: Batch, rows: Sequence[Tokens]) -> tuple[torch.Tensor, torch.Tensor]:
        """Some networks count positions by their own padding token, or have a loss on it."""
        ids, mask = batch.padded(rows)
        return ids.masked_fill(mask == 0, padding_id(self.network)), mask

    def _logits_at(self, positions: torch.Tensor, inputs: Mapping[str, Any]) -> torch.Tensor:
        """The other flat positions are dropped just before the output layer, if it has one."""
        head, dropped = self.network.get_output_embeddings() or torch.nn.Identity(), False

        def drop_others(_head: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
            nonlocal dropped
            dropped = True
            return arguments[0].flatten(0, -2).index_select(0, positions)[None]

        with head.register_forward_pre_hook(drop_others):
            logits: torch.Tensor = self.network(**inputs).logits.flatten(0, -2)
        return logits if dropped else logits.index_select(0, positions)

    def _prefix_tree(self, rows: Sequence[Tokens]) -> PrefixTree:
        """In training, copies of one row stay apart: R-Drop repeats rows for two dropout masks."""
        return PrefixTree.of(rows, merge_copies=not self.network.training)

    def _head_modules(self) -> list[str]:
        """The network's modules that train along with an adapter, and are exported with it."""
        return []

    def _prepare_casts(self, dtype: DType) -> None:
        """Call it once `network` is set."""
        casting.use_casting_layers(self.network)
        if isinstance(head := self.network.get_output_embeddings(), casting.CastingLinear):
            head.is_output_layer = True
        if (loaded := weight_types.loaded_type(dtype, self._stored)) in HALF_TYPES:
            self.frozen_dtype = weight_types.frozen_type(dtype, self._stored)
            casting.allow_half_weights(self.network)
            if loaded != self._stored.dtype:
                self.was_rounded = bool(self.network.name_or_path)
                weight_types.check_range(self.network.named_parameters(), ".dtype")

    def add_tokens(
        self,
        tokens: Sequence[str],
        special: bool = True,
        center: Literal["mean", "zero"] = "mean",
        std: float = 0.02,
    ) -> None:
        self.added_tokens.add(
            self.network, self.text.tokenizer, tokens, special, center == "mean", std
        )
        self._forget_tokenizer()

    def blocks(self) -> list[torch.nn.Module]:
        return list(sites.layers(self.network).values())

    def recompute_context(self) -> AbstractContextManager[Any]:
        return self.adapters.using(self.adapters.route)

    def default_trainable(self) -> list[str]:
        """The adapters in use, if there are any, or else the network; added tokens; a new head."""
        chosen = set(self.adapters.parameters(active_only=True))
        if self.adapters.names and not chosen:
            log.warning("No adapter is in use, so by default the whole network trains.")
        chosen = chosen or set(self.network.parameters()) - set(self.adapters.parameters())
        chosen |= set(self.added_tokens.parameters())
        for name in [
            *self._head_modules(),
            *(n for n, trains in self._saved_modules.items() if trains),
        ]:
            chosen |= set(self.network.get_submodule(name).parameters())
        return [name for name, parameter in self.named_parameters() if parameter in chosen]

    def shape(self) -> dict[str, Any]:
        shape = {"tokens": self.added_tokens.shape(), "adapters": self.adapters.shape()}
        text: Any = vars(self).get("text")
        has_date = (
            isinstance(text, TextFormat)
            and text.split != "apart"
            and "strftime_now" in str(text.tokenizer.chat_template)
        )
        optional = {
            "tokenizer": self._tokenizer_changes,
            "today": has_date and text.today,
            "saved_modules": self._saved_modules,
            "untied": self._is_untied,
        }
        return shape | {key: value for key, value in optional.items() if value}

    def reshape(self, shape: dict[str, Any]) -> None:
        if shape.get("untied") and not self._is_untied:
            self._untie()
        for group in shape["tokens"][len(self.added_tokens) :]:
            self.add_tokens(group["tokens"], group["special"])
        self.adapters.reshape(shape["adapters"])
        self._saved_modules = dict(shape.get("saved_modules", {}))
        if "tokenizer" in shape:
            self._change_tokenizer(shape["tokenizer"])
        if "today" in shape:
            self.text = attrs.evolve(self.text, today=shape["today"])

    def pinned_arguments(self) -> dict[str, Any]:
        return dict(self._pinned)


@contextmanager
def refusing_if_it_fails(family: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(
            f"{family} failed a trial on a few tokens ({summarize(error)}), so fw cannot be sure "
            "of its results. Check its config, or use another family."
        ) from error
