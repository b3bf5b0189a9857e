"""How text becomes tokens: the protocol, a tokenizer's format, chat templates, shared prefixes."""
