"""The fast path: less work for the same mathematics."""
