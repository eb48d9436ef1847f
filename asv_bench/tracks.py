"""Where a race is run: how data gets there, who takes part, and how a call is timed."""

import os
import platform
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
from llvmlite import binding

from asv_bench import limits, peers
from asv_bench.benchmarks.suites import DEVICE_SUITES, SUITES
from asv_bench.benchmarks.workloads import Call
from asv_bench.peers import with_numpy
from numbakit.compiler.target import vector_unit

_ARRAY_JOBS = [
    *("gather", "gather_grad", "strided_slice", "slice_grad", "slice_assign"),
    *("tile", "tile_grad", "split", "concat", "gemm"),
]
_STEP_JOBS = "cell", "cell_training", "recurrence", "recurrence_training"


class Cpu:
    suites, peer_names = SUITES, list(peers.PEERS)
    pause_seconds = 0.1 * (numba.config.NUMBA_NUM_THREADS > 1)  # for idle threads to stop spinning
    turn_seconds = 0.15

    def rivals(self, names: list[str]) -> dict[str, Any]:
        return peers.installed(names)

    def place(self, data: Any) -> Any:
        return data

    def fetch(self, result: Any) -> np.ndarray:
        return np.asarray(result).copy()

    def check(self, result: Any, expected: Any, tolerance: float, name: str) -> None:
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance, err_msg=name)

    def seconds(self, call: Call) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    def hardware(self) -> str:
        cpuinfo = Path("/proc/cpuinfo")
        lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
        names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
        threads = numba.get_num_threads()
        return (
            f"{threads} thread{'s' * (threads > 1)} of {(*names, platform.machine())[0]} "
            f"({binding.get_host_cpu_name()}, {vector_unit().name}): "
            f"copy {limits.copy_bandwidth():.0f} GB/s, FMA peak {limits.fma_peak():.0f} GFLOP/s"
        )


class Device(Cpu):
    """Our arrays are those of a library with NumPy's interface, which is a rival as well."""

    xp: Any

    def place(self, data: Any) -> Any:
        if type(data) in (list, tuple):  # a named tuple describes a step
            return type(data)(map(self.place, data))
        if isinstance(data, dict):
            return {key: self.place(value) for key, value in data.items()}
        return self.xp.asarray(data) if isinstance(data, np.ndarray) else data

    def fetch(self, result: Any) -> Any:
        """A copy, which stays on the device."""
        if isinstance(result, list | tuple):
            return self.xp.stack([self.fetch(part) for part in result])
        return self.xp.array(result.detach() if hasattr(result, "detach") else result)

    def check(self, result: Any, expected: Any, tolerance: float, name: str) -> None:
        if result.shape != expected.shape or not abs(result - expected).max() <= tolerance:
            super().check(self.xp.asnumpy(result), self.xp.asnumpy(expected), tolerance, name)

    def _own_rival(self) -> SimpleNamespace:
        def placed(job: Callable[..., Call]) -> Callable[..., Call]:
            return lambda *data: job(*self.place(data))

        jobs = {name: placed(getattr(with_numpy, name)) for name in _ARRAY_JOBS}
        return SimpleNamespace(VERSION=self.xp.__version__, **jobs)

    def _copier(self, source: Any) -> Call:
        return source.copy

    def _copy_bandwidth(self, size: int) -> str:
        source = self.xp.ones(size // 4, dtype="f4")
        copy = self._copier(source)
        seconds = min(self.seconds(copy) for _ in range(8))
        return f"copy {2 * size / seconds / 1e9:.0f} GB/s"


class Cuda(Device):
    """Everyone works in full float32, and on the default stream but JAX, whose calls wait."""

    suites, peer_names = DEVICE_SUITES["cuda"], ["CuPy", "PyTorch", "JAX"]
    pause_seconds, turn_seconds = 0.0, 0.01
    _CALLS = 10  # in a row, so that launching one overlaps running the last, as in real use

    def __init__(self) -> None:
        import cupy

        self.xp = cupy

    def rivals(self, names: list[str]) -> dict[str, Any]:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes most
        rivals: dict[str, Any] = peers.installed([name for name in names if name != "CuPy"])
        if with_jax := rivals.pop("JAX", None):
            with_jax.jax.config.update("jax_default_matmul_precision", "highest")
            if with_jax.jax.default_backend() == "gpu":
                jobs = {name: getattr(with_jax, name) for name in _STEP_JOBS}
                rivals["JAX"] = SimpleNamespace(VERSION=with_jax.VERSION, **jobs)
        if "PyTorch" in rivals:
            import torch

            torch.set_default_device("cuda")
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        return rivals | ({"CuPy": self._own_rival()} if "CuPy" in names else {})

    def seconds(self, call: Call) -> float:
        start, stop = self.xp.cuda.Event(), self.xp.cuda.Event()
        start.record()
        for _ in range(self._CALLS):
            call()
        stop.record()
        stop.synchronize()
        return self.xp.cuda.get_elapsed_time(start, stop) / 1e3 / self._CALLS

    def _copier(self, source: Any) -> Call:
        """The driver's copy, which is nearly twice as fast as CuPy's own."""
        target = self.xp.empty_like(source)
        return lambda: target.data.copy_from_device_async(source.data, source.nbytes)

    def hardware(self) -> str:
        name = self.xp.cuda.runtime.getDeviceProperties(self.xp.cuda.Device().id)["name"]
        return f"{name.decode()}: {self._copy_bandwidth(1 << 30)}"


class Sycl(Device):
    suites, peer_names = DEVICE_SUITES["sycl"], ["dpnp"]

    def __init__(self) -> None:
        import dpnp

        self.xp, self._queue = dpnp, dpnp.empty(0).sycl_queue

    def rivals(self, names: list[str]) -> dict[str, Any]:
        return {"dpnp": self._own_rival()} if names else {}

    def seconds(self, call: Call) -> float:
        self._queue.wait()
        return super().seconds(lambda: (call(), self._queue.wait()))

    def hardware(self) -> str:
        device = self._queue.sycl_device
        return f"{device.name.strip()} ({device.filter_string}): {self._copy_bandwidth(1 << 28)}"


TRACKS: dict[str, type[Cpu]] = {"cpu": Cpu, "cuda": Cuda, "sycl": Sycl}
