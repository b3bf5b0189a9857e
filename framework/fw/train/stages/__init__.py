from fw.train.stages import evaluate, generate, reshape  # noqa: F401 (registers their components)
