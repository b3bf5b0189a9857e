"""What a trained masked language model makes of real sequences and of samples."""

from collections.abc import Sequence
from statistics import fmean

import attrs
import numpy as np
import torch

from fw import Batch, Example
from fw.core import Runtime, Tokens
from fw.data import micro_batches
from fw.models import MaskedLM
from fw_gan.quality import full_blocks

_BATCH_SIZE = 32


@attrs.frozen
class Judge:
    model: MaskedLM
    runtime: Runtime

    def features(self, blocks: Sequence[Tokens]) -> np.ndarray:
        """Each block's highest logit for each token. A long one is read in several windows."""
        parts = micro_batches(blocks, _BATCH_SIZE)
        return np.concatenate(list(self.runtime.share_out(self._highest_logits, parts)))

    def pseudo_log_likelihood(self, pieces: Sequence[Tokens]) -> float:
        """Blocks are as long as the model takes. A piece that is shorter is one block."""
        return fmean(self.runtime.share_out(self._mean_log_probability, pieces))

    def _highest_logits(self, blocks: Sequence[Tokens]) -> np.ndarray:
        highest = []
        for start in range(0, len(blocks[0]), self.model.positions):
            windows = [block[start : start + self.model.positions] for block in blocks]
            with self.runtime.autocast():
                highest.append(self.model.unmasked(self._batch(windows), windows).amax(1))
        return torch.stack(highest).amax(0).double().cpu().numpy()

    def _mean_log_probability(self, piece: Tokens) -> float:
        blocks = full_blocks(piece, self.model.positions) or [piece]
        batch = self._batch(blocks)
        with self.runtime.autocast():
            logits = [self.model.masked_in_turn(batch, block, len(block)) for block in blocks]
        return -float(batch.token_losses(torch.cat(logits)).mean())

    def _batch(self, blocks: Sequence[Tokens]) -> Batch:
        return Batch([Example([0], block) for block in blocks], self.runtime.device)
