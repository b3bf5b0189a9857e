from fw.models.decoding import beam, sampling  # noqa: F401 (registers their components)
