"""The CUDA backend: the one place that imports `numba.cuda`."""

from importlib.util import find_spec

if not find_spec("numba_cuda"):
    raise ImportError("a GPU needs numba-cuda and cuBLAS: install numbakit with its 'cuda' extra")

from numbakit.backends.cuda.backend import backend_for, backend_on

__all__ = ["backend_for", "backend_on"]
