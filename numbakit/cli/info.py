"""`info`: what numbakit runs on, for bug reports and benchmarks."""

import platform
from importlib.metadata import version
from typing import Any

import numba
import scipy

import numbakit
from numbakit.backends.choice import backend_named
from numbakit.compiler import cache
from numbakit.compiler.target import cpu_name, vector_unit


def _device(kind: str) -> str:
    try:
        backend: Any = backend_named(kind)
    except (ImportError, RuntimeError) as error:
        return f"none: {error}"
    return f"{backend.device} ({backend.queue.title})" if kind == "cuda" else backend.device


def run() -> None:
    unit, threads = vector_unit(), numba.get_num_threads()  # the latter picks the threading layer
    blas = scipy.show_config("dicts")["Build Dependencies"]["blas"]
    facts = {
        "numbakit": numbakit.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{name: version(name) for name in ("NumPy", "SciPy", "Numba", "llvmlite")},
        "CPU": cpu_name(),
        "Vector width": f"{8 * unit.register_bytes} bits ({unit.name})",
        "Threading layer": f"{numba.threading_layer()}, {threads} thread{'s' * (threads > 1)}",
        "BLAS": f"{blas['name']} {blas.get('version', '')}",
        "CUDA": _device("cuda"),
        "SYCL": _device("sycl"),
        "Kernel cache": cache.trouble() or cache.directory(),
    }
    for name, fact in facts.items():
        print(f"{name:<17}{fact}")
