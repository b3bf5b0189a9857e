"""Where the mathematics runs: devices, ranks, signals and random streams."""

from fw.core.runtime.devices import Runtime

__all__ = ["Runtime"]
