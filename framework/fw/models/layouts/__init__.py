"""From a batch to tensors, and the fast path: less work for the same mathematics."""
