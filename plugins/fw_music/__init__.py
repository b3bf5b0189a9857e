"""Piano performances as tokens, a Transformer-XL for them, and the command `fw compose`."""

from fw_music import dataset, transformer_xl  # noqa: F401 (registers their components)

__all__: list[str] = []
