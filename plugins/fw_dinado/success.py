"""From the networks' vocabulary-wide outputs to two numbers for each position.

At a position whose prefix is u and whose next token is y, with the direction d:

    chosen   = d_y - max d                        so that log R(u y) = chosen + log beta(u)
    expected = logsumexp(log p + d) - max d       so that log E_p R(u v) = expected + log beta(u)
"""

from collections.abc import Callable

import torch
from torch.utils.checkpoint import checkpoint

FLOOR = -70.0
PIECE_ELEMENTS = 2**24
"""How many logits are made at a time."""

Head = Callable[[torch.Tensor], torch.Tensor]


def in_pieces(
    variant: "type[MergePiece | SoftPiece]",
    base: tuple[Head, torch.Tensor],
    steering: tuple[Head, torch.Tensor],
    targets: torch.Tensor,
    vocabulary: int,
) -> torch.Tensor:
    """`chosen` and `expected`: [positions, 2]. Each network is its head and its states.

    Only the last piece keeps its logits. The backward pass makes the others' again, one by one.
    """
    size, results = max(1, PIECE_ELEMENTS // vocabulary), []
    for end in reversed(range(len(targets), 0, -size)):
        rows = slice(max(0, end - size), end)
        piece = variant(base[0], base[1][rows], steering[0], targets[rows])
        if end < len(targets) and torch.is_grad_enabled():
            results.append(checkpoint(piece, steering[1][rows], use_reentrant=False))
        else:
            results.append(piece(steering[1][rows]))
    return torch.cat(results)


class _Piece:
    def __init__(
        self, base_head: Head, base_states: torch.Tensor, head: Head, targets: torch.Tensor
    ) -> None:
        self.base_head, self.base_states = base_head, base_states
        self.head, self.targets = head, targets[:, None]

    @torch.no_grad()
    def log_p(self) -> torch.Tensor:
        return self.base_head(self.base_states).log_softmax(-1)


def _masked_argmax(direction: torch.Tensor, impossible: torch.Tensor) -> torch.Tensor:
    return direction.masked_fill_(impossible, -torch.inf).max(-1, keepdim=True).indices


class MergePiece(_Piece):
    """d = log q - log p. Then p exp(d) is q, which sums to 1, so only two columns matter."""

    _columns: torch.Tensor | None = None

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        log_q = self.head(states).log_softmax(-1)
        if self._columns is None:  # remembered, so that the backward pass needs nothing of p
            with torch.no_grad():
                log_p = self.log_p()
                impossible = log_p.isneginf()
                direction = log_q.clamp(min=FLOOR).sub_(log_p.clamp_(min=FLOOR))
                self._columns = torch.cat([self.targets, _masked_argmax(direction, impossible)], 1)
                self._log_p = log_p.gather(1, self._columns)
        chosen, highest = (log_q.gather(1, self._columns).clamp(min=FLOOR) - self._log_p).unbind(1)
        return torch.stack([chosen - highest, -highest], 1)


class SoftPiece(_Piece):
    """d is the log-softmax of the steering network's own head."""

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        log_p, direction = self.log_p(), soft_direction(self.head(states))
        strongest = _masked_argmax(direction.detach().clone(), log_p.isneginf())
        chosen, highest = direction.gather(1, torch.cat([self.targets, strongest], 1)).unbind(1)
        return torch.stack([chosen - highest, (log_p + direction).logsumexp(-1) - highest], 1)


def soft_direction(logits: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1).clamp(min=FLOOR)
