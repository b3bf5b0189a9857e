"""A run on disk: its folder, checkpoints, records and stored models."""
