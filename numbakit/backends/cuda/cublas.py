"""Matrix products on cuBLAS, in full precision: it uses TF32 only when asked to."""

import ctypes
import functools
import threading
from collections import defaultdict
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_double, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import TYPE_CHECKING, Any

from numbakit.backends.cuda import toolkit
from numbakit.backends.device_array import DeviceArray
from numbakit.plans.matrices import matrix_layout

if TYPE_CHECKING:
    from numbakit.backends.cuda.gpu import Gpu
    from numbakit.backends.cuda.queues import Queue

_WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper, and more than earlier GPUs use
_PLAIN, _TRANSPOSED = 0, 1
_GEMMS = {4: ("cublasSgemm_v2_64", c_float), 8: ("cublasDgemm_v2_64", c_double)}
# By GPU. Destroying one waits for the whole device, which spoils any graph that is being captured.
_spare_handles: dict[int, list[c_void_p]] = defaultdict(list)

PROTOTYPES: dict[str, list[Any]] = {
    "cublasCreate_v2": [POINTER(c_void_p)],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    **{
        name: [
            *(c_void_p, c_int, c_int, c_int64, c_int64, c_int64),  # handle, transposes, m, n, k
            *(POINTER(real), c_void_p, c_int64, c_void_p, c_int64),  # alpha, A, lda, B, ldb
            *(POINTER(real), c_void_p, c_int64),  # beta, C, ldc
        ]
        for name, real in _GEMMS.values()
    },
}


@functools.cache
def library() -> Any:
    found = toolkit.library("cublas")
    for name, arguments in PROTOTYPES.items():
        getattr(found, name).argtypes = arguments
    found.cublasGetStatusName.restype = c_char_p
    return found


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise RuntimeError(f"{name} failed: {library().cublasGetStatusName(status).decode()}")


class Handle:
    """cuBLAS on one stream, with its own workspace, since a captured graph cannot allocate."""

    def __init__(self, queue: "Queue") -> None:
        self._lock, spares = threading.Lock(), _spare_handles[queue.number]
        self._workspace, address = queue.allocate(_WORKSPACE_BYTES)
        try:
            self._handle = spares.pop()
        except IndexError:
            self._handle = c_void_p()
            _call("cublasCreate_v2", ctypes.byref(self._handle))
        queue.finalize(self, functools.partial(spares.append, self._handle))
        _call("cublasSetStream_v2", self._handle, queue.stream)  # resets the workspace
        _call("cublasSetWorkspace_v2", self._handle, address, _WORKSPACE_BYTES)

    def __call__(self, name: str, *arguments: Any) -> None:
        with self._lock:  # one product may be several kernels, which share the workspace
            _call(name, self._handle, *arguments)


def _usable(matrix: DeviceArray) -> tuple[DeviceArray, int, int]:
    """Itself if cuBLAS can use it where it lies, with its leading dimension and its order."""
    stride, is_transposed = matrix_layout(matrix.shape, matrix.strides, matrix.itemsize)
    if not stride or matrix.address % matrix.itemsize or not matrix.dtype.isnative:
        return matrix.astype(matrix.dtype.type), matrix.shape[1], _PLAIN
    return matrix, stride, _TRANSPOSED if is_transposed else _PLAIN


def bind_gemm(
    backend: "Gpu",
    a: DeviceArray,
    b: DeviceArray,
    alpha: float,
    beta: float,
    out: DeviceArray,
) -> Callable[[], object]:
    """An operand with no contiguous axis is copied now."""
    (m, k), n = a.shape, b.shape[1]
    if not (m and n and k and alpha):
        return functools.partial(backend.assign, out, beta, "multiply" if beta else "set")
    result, result_row, result_order = _usable(out)
    if result_order == _TRANSPOSED:
        a, b, m, n = b.T, a.T, n, m
    (a, a_row, a_order), (b, b_row, b_order) = _usable(a), _usable(b)
    (name, real), handle = _GEMMS[out.itemsize], backend.queue.cublas
    factors = real(alpha), real(beta)

    def multiply() -> None:
        # Column-major cuBLAS sees our matrices transposed, so it computes out.T = b.T @ a.T.
        with backend, backend.queue:
            handle(
                name, b_order, a_order, n, m, k,
                factors[0], b.address, b_row, a.address, a_row,
                factors[1], result.address, result_row,
            )  # fmt: skip
        if result is not out:
            out[...] = result

    return multiply
