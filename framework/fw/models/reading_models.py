"""What the Hugging Face models that read a text, and write none, have in common."""

import logging
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers

from fw.config import UserError
from fw.core import Batch, Example
from fw.core.building import conditions
from fw.core.text.prefixes import PrefixTree
from fw.models.backbone import configs, loading, survey
from fw.models.base import HuggingFaceModel, refusing_if_it_fails
from fw.models.export import formats
from fw.models.layouts import layers, packing
from fw.models.layouts.trial import enable_packing

log = logging.getLogger(__name__)

_TRIED = 42
_TRIAL_ROWS = [[_TRIED, _TRIED, 23, 11, 7], [19, 5], [8, 31, 9]]


class ReadingModel(HuggingFaceModel):
    """It makes one pass over each example's prompt."""

    encoder_decoder = False
    _kind: ClassVar[str]
    """Its registered name."""
    _can_be_padded = True
    _longest_packed: int | None = None

    def forward(self, batch: Batch) -> torch.Tensor:
        if self.packed or self._can_be_padded:
            return self._outputs(batch)
        return torch.cat([self._outputs(Batch([each], batch.device)) for each in batch.examples])

    def export(self, folder: Path, format: str = "transformers") -> None:
        formats.write(self, folder, format)

    def _outputs(self, batch: Batch) -> torch.Tensor:
        """By default, the logits at each example's `positions`."""
        inputs, paths = self._layout(batch)
        pairs = zip(paths, batch.examples, strict=True)
        chosen = batch.tensor([path[at] for path, each in pairs for at in each.positions])
        return self._logits_at(chosen, inputs)

    def _layout(self, batch: Batch) -> tuple[dict[str, Any], Sequence[Sequence[int]]]:
        """The network's inputs, and the flat position of each token of each example."""
        rows = [each.prompt for each in batch.examples]
        self._check_tokens(rows)
        width = max(map(len, rows))
        has_segments = any(each.segments for each in batch.examples)
        segments = [each.segments or (0,) * len(each.prompt) for each in batch.examples]
        paths: Sequence[Sequence[int]]
        if self.packed and width <= (self._longest_packed or width):
            may_share = self._is_causal and not has_segments
            tree = self._prefix_tree(rows) if may_share else PrefixTree.unshared(rows)
            first = configs.first_position(self.network)
            inputs = packing.packed_inputs(tree, batch.device, self._is_causal, first)
            paths, segments = tree.paths, [tuple(chain(*segments))]
        else:
            ids, mask = self._padded(batch, rows)
            inputs, paths = {"input_ids": ids, "attention_mask": mask}, packing.padded_paths(rows)
        if has_segments:
            inputs["token_type_ids"], _ = batch.padded(segments)
        return inputs | {"use_cache": False}, paths

    @property
    def shares_prefixes(self) -> bool:
        return self.packed and self._is_causal

    @property
    def _is_causal(self) -> bool:
        config = self.network.config
        is_decoder = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        return is_decoder and not (configs.is_encoder(config) or config.is_encoder_decoder)

    def _auto_class(self, settings: Any) -> Any:
        auto = getattr(transformers, self._task.auto_class)
        has_own_code = auto.__name__ in (getattr(settings, "auto_map", None) or {})
        if type(settings) not in auto._model_mapping and not has_own_code:
            raise UserError(
                f"transformers has no {self._kind} of the family {settings.model_type}. "
                "Use another model."
            )
        return auto

    @torch.no_grad()
    def _study(self, fast_path: bool) -> None:
        """Finds out how the network behaves, by trying it on a few tokens."""
        network, family = self.network, self.network.config.model_type
        self.eval()
        self.fixed_weights = {f"network.{name}" for name in loading.fixed_parameters(network)}
        if conditions().weightless:
            self.packed = fast_path and self._speed_up() is None
            return
        # An encoder-decoder reads its result off the end-of-text token.
        end = [network.config.eos_token_id] if network.config.is_encoder_decoder else []
        examples = [Example([*row, *end], positions=range(len(row))) for row in _TRIAL_ROWS]
        batch, alone = (
            Batch(examples, network.device),
            [Batch([e], network.device) for e in examples],
        )
        with refusing_if_it_fails(family):
            with survey.surveying(network, _TRIED):
                self._outputs(alone[0])
            survey.survey_training(network, lambda: self._outputs(alone[0]))
            expected = torch.cat([self._outputs(each) for each in alone])
            self._can_be_padded = self._gives(expected, batch)
            obstacle = self._speed_up() if fast_path else "fast_path is off"
        self.packed = obstacle is None
        if self.packed and not self._gives(expected, batch):
            self.packed, obstacle = False, "its head needs each example in a row of its own"
        if not (self.packed or self._can_be_padded):
            log.info("%s runs one example at a time: padding would change its results.", family)
        elif fast_path and not self.packed:
            log.info("%s runs on padded batches: %s.", family, obstacle)

    def _gives(self, expected: torch.Tensor, batch: Batch) -> bool:
        try:
            outputs = self._outputs(batch)
        except Exception:  # whatever it makes of such a batch, single examples still work
            log.debug("A batch failed its trial.", exc_info=True)
            return False
        tolerance = 1e-4 * max(float(expected.abs().max()), 0.01)
        return outputs.shape == expected.shape and outputs.allclose(expected, 0, tolerance)

    def _speed_up(self) -> str | None:
        """Returns why its examples cannot be joined, if they cannot."""
        layers.speed_up(self.network)
        if self.network.config.is_encoder_decoder:
            return "it has a decoder"
        verdict = enable_packing(self.network, self._is_causal, predicts_next=False)
        self._longest_packed = verdict.longest
        return verdict.obstacle
