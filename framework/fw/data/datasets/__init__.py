"""From rows and documents to examples."""

from fw.data.datasets import concat, plain_text, table  # noqa: F401 (registers their components)
