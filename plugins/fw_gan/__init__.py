"""Adversarial training of sequence models, as in Transformer-GAN (Muhamed et al., 2021)."""

from fw_gan import (  # noqa: F401 (registers their components)
    algorithm,
    discriminators,
    evaluator,
    masking,
)

__all__: list[str] = []
