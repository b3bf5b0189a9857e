"""Placing a model on its devices: DDP, FSDP2, and recomputed or compiled blocks."""
