"""What a trainer does besides stepping, evaluating, reporting and saving."""
