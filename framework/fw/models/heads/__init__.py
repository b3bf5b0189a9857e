"""From a network's states to logits, losses and labels."""
