"""Objectives, and what they draw on: frozen models, samples and validation."""
