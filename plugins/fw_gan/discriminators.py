"""The two published discriminators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fw import Model, UserError, register
from fw.config import Count, Fraction, Natural
from fw_gan.masked_lm import MaskedLM, masked_lm


@register("discriminator", "cnn")
class Cnn(nn.Module):
    """Cuts each token's embedding into `slices`, and scores each slice by the same convolutions.

    Args:
        width: The size of a token's embedding.
        slices: The number of parts that an embedding is cut into. Each gets a score.
        kernels: The widths of the convolutions, in tokens.
        filters: The number of filters of each width.
        hidden: The size of the last hidden layer.
        dropout: The rate of dropout before that layer.
    """

    def __init__(
        self,
        vocabulary: int,
        width: Count = 64,
        slices: Count = 64,
        kernels: Sequence[Count] = (2, 3, 4, 5),
        filters: Count = 300,
        hidden: Count = 100,
        dropout: Fraction = 0.25,
    ) -> None:
        super().__init__()
        if width % slices or not kernels:
            raise UserError("width must be a multiple of slices, and kernels must not be empty.")
        self.slices, self.kernels, features = slices, kernels, filters * len(kernels)
        self.projection = nn.Linear(vocabulary, width, bias=False)
        self.convolutions = nn.ModuleList(nn.Conv1d(width // slices, filters, k) for k in kernels)
        self.highway = nn.Linear(features, features)
        self.output = nn.Sequential(
            nn.Dropout(dropout), nn.Linear(features, hidden), nn.Linear(hidden, 1)
        )
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -0.05, 0.05)

    def embed(self, one_hots: torch.Tensor) -> torch.Tensor:
        return one_hots

    def score(self, embedded: torch.Tensor) -> torch.Tensor:
        if (length := embedded.shape[1]) < max(self.kernels):
            raise UserError(f"a span of {length} tokens is shorter than a kernel.", ".kernels")
        sliced = self.projection(embedded).mT.unflatten(1, (self.slices, -1)).flatten(0, 1)
        # The maximum comes first: ReLU keeps the order, and then has far less to do.
        pooled = torch.cat([each(sliced).max(-1).values for each in self.convolutions], 1).relu()
        gated = self.highway(pooled)
        mixed = gated.sigmoid() * gated.relu() + (1 - gated.sigmoid()) * pooled
        scores: torch.Tensor = self.output(mixed).view(-1, self.slices)
        return scores


@register("discriminator", "bert")
class Bert(nn.Module):
    """A fresh head on the pooled first position of a `masked_lm`, such as an earlier stage's.

    By default, what that model has learned is frozen: its embeddings, and all layers.

    Args:
        model: The masked language model to start from.
        frozen_layers: The numbers of the layers that do not train. By default they are all, if it
            was trained.
        freeze_embeddings: Whether its embeddings do not train. By default that is so, if it was
            trained.
    """

    def __init__(
        self,
        vocabulary: int,
        model: Model,
        frozen_layers: Sequence[Natural] | None = None,
        freeze_embeddings: bool | None = None,
    ) -> None:
        super().__init__()
        source: MaskedLM = masked_lm(model, vocabulary, ".model")
        self.vocabulary, self.encoder = vocabulary, source.network.bert
        layers: Any = self.encoder.encoder.layer
        if frozen_layers is None:
            frozen_layers = range(len(layers) if source.trained else 0)
        if any(number >= len(layers) for number in frozen_layers):
            raise UserError(f"choose among the layers 0 to {len(layers) - 1}.", ".frozen_layers")
        self.encoder.requires_grad_(True)
        for number in frozen_layers:
            layers[number].requires_grad_(False)
        if bool(source.trained) if freeze_embeddings is None else freeze_embeddings:
            self.encoder.embeddings.requires_grad_(False)
        width = self.encoder.config.hidden_size
        self.pooler = nn.Sequential(nn.Linear(width, width), nn.Tanh())
        self.head = nn.Sequential(nn.Dropout(source.dropout), nn.Linear(width, 1))

    def embed(self, one_hots: torch.Tensor) -> torch.Tensor:
        return one_hots @ self.encoder.embeddings.word_embeddings.weight[: self.vocabulary]

    def score(self, embedded: torch.Tensor) -> torch.Tensor:
        if embedded.shape[1] > (limit := self.encoder.config.max_position_embeddings):
            raise UserError(f"a span has {embedded.shape[1]} tokens, and it takes {limit}.")
        first = self.encoder(inputs_embeds=embedded).last_hidden_state[:, 0]
        scores: torch.Tensor = self.head(self.pooler(first))
        return scores
