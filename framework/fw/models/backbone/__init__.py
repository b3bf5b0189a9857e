"""A network and its tokenizer from `transformers`: loading them, and finding their traits."""
