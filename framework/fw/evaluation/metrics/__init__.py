from fw.evaluation.metrics import bleu, cider, overlap  # noqa: F401 (registers their components)
