"""The SYCL backend, which runs the plans as dpnp's own views and kernels."""

from importlib.util import find_spec

if not find_spec("dpnp"):
    raise ImportError("SYCL arrays need dpnp: install numbakit with its 'sycl' extra")

from numbakit.backends.sycl.queue import backend_for, backend_on

__all__ = ["backend_for", "backend_on"]
