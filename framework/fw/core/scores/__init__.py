"""A score's direction, and each example's part in it."""
