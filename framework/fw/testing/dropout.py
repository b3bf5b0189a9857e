"""Switching dropout off while a model stays in training mode."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from fw.models.layouts import cpu_kernels

_TAKE_A_RATE = {
    cpu_kernels.dropout,
    functional.alpha_dropout,
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.feature_alpha_dropout,
    functional.multi_head_attention_forward,
    functional.scaled_dot_product_attention,
    torch.dropout,
    torch.dropout_,
    torch.gru,
    torch.lstm,
    torch.rnn_relu,
    torch.rnn_tanh,
}
_RATE_KEYWORDS = {"p", "dropout_p", "dropout"}
_BACKWARD_PASSES = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}


class without_dropout(torch.overrides.TorchFunctionMode):
    """Inside, every dropout has the rate 0, however its function was imported."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in _BACKWARD_PASSES and hasattr(torch.overrides, "redispatch_function"):
            # torch leaves a mode while it calls through it, but blocks may be recomputed.
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if func in _TAKE_A_RATE:
            kwargs |= dict.fromkeys(_RATE_KEYWORDS & kwargs.keys(), 0.0)
            # The rate is the only float that any of them takes by position.
            args = [0.0 if isinstance(each, float) else each for each in args]
        return func(*args, **kwargs)
