"""A relation-aware text-to-SQL parser with a grammar decoder, after RAT-SQL (Wang et al., 2020)."""

from fw_parsing.sql import model  # noqa: F401 (registers its components)
