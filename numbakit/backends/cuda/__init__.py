"""The CUDA backend: the one place that imports `numba.cuda`."""

from importlib.util import find_spec

if not find_spec("numba_cuda"):
    raise ImportError(
        "a GPU needs numba-cuda: install numbakit with its 'cuda' extra, or 'cuda12' for CUDA 12"
    )

from numbakit.backends.cuda.backend import backend_for, backend_on, compiling_for

__all__ = ["backend_for", "backend_on", "compiling_for"]
