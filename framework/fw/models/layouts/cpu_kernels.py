"""Its kernels are in `core/runtime/`."""

from fw.core.runtime.cpu_kernels import dropout

__all__ = ["dropout"]
