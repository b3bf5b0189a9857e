"""Persona dialogue with action codes (Tang et al., 2021), and the command `fw chat`."""

from fw_persona import actions, datasets, evaluators  # noqa: F401 (registers their components)

__all__: list[str] = []
