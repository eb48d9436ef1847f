"""All that knows the internals of Numba and llvmlite, beside the CUDA backend's own.

It adds what Numba lacks, for compiled code only: pointers, vectors, atomics, frames and cheap
lists. Kernels and operations are plain Python written with those.
"""

from numbakit.compiler.versions import guarded

with guarded():
    from numbakit.compiler import building, primitives

__all__ = ["building", "primitives"]
