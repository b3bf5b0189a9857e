"""From rows and documents to examples."""

from fw.data.datasets import chat, clinc, concat, conll, plain_text, preferences, table  # noqa: F401 (registers them)
