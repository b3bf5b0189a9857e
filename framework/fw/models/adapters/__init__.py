from fw.models.adapters import bottleneck, lora  # noqa: F401 (registers their components)
