"""Spider (Yu et al., 2018): its files, and its official scores."""

from fw_parsing.spider import dataset, evaluator  # noqa: F401 (registers their components)
