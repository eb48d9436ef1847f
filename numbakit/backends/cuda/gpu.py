"""A GPU, a stream and an array library, with the memory and the launches that kernels need."""

import math
import sys
from typing import Any, Self

import numpy as np

from numbakit.backends.copying import copy_into
from numbakit.backends.cuda import libraries
from numbakit.backends.cuda.kernels import IS_SIMULATED, CudaKernel
from numbakit.backends.cuda.libraries import Library, Origin
from numbakit.backends.cuda.queues import Block, Grid, Queue
from numbakit.backends.device import DeviceBackend
from numbakit.backends.device_array import DeviceArray
from numbakit.core.dtypes import needs_numpy
from numbakit.core.host import is_tensor
from numbakit.core.scalars import Shape

default_library: Library
if IS_SIMULATED:
    from numbakit.backends.cuda.simulator import SimulatedArrays

    default_library = SimulatedArrays()
else:
    default_library = libraries.Numba()
_PYTORCH, _CUPY, _FOREIGN = libraries.PyTorch(), libraries.CuPy(), libraries.Foreign()


class Gpu(DeviceBackend):
    """Work goes on `queue`, inside `with backend:`, after the `others` streams and before them."""

    kind = "cuda"

    def __init__(
        self,
        origin: Origin,
        queue: Queue,
        others: tuple[int, ...] = (),
        outlives_call: bool = False,
    ) -> None:
        self.origin, self.queue, self._others = origin, queue, others
        self.device, self._outlives_call = f"cuda:{queue.number}", outlives_call

    def __enter__(self) -> Self:
        self.queue.__enter__()
        for stream in self._others:
            self.queue.order(stream, self.queue.stream)
        return self

    def __exit__(self, *error: object) -> None:
        try:
            for stream in self._others:  # they may write to an input, or reuse its memory
                self.queue.order(self.queue.stream, stream)
        finally:
            self.queue.__exit__()

    def launch(self, kernel: CudaKernel, grid: int | Grid, *arguments: Any) -> None:
        """An array stands for its address, and a number for a grid of at most so many blocks."""
        words = [each.address if type(each) is DeviceArray else each for each in arguments]
        if isinstance(grid, int):
            grid = Grid(min(grid, self.queue.card.most_blocks))
        with self:
            self.queue.launch(kernel, grid, words)

    def wrap(self, value: Any, name: str, writes: bool) -> DeviceArray:
        library = library_of(value)
        array = DeviceArray(self, *library.describe(value, name, writes))
        if 0 not in array.shape and (gpu := library.gpu(value)) != self.queue.number:
            raise TypeError(f"{name} is on cuda:{gpu}, but this call runs on {self.device}")
        if needs_numpy(array.dtype):
            raise TypeError(f"{name} has the dtype {array.dtype}, which a GPU cannot move")
        return array

    def result(self, array: DeviceArray) -> Any:
        if type(array.owner) is Block or not (array.is_whole or array.size):
            array = copy_into(self, self._for_user(array.shape, array.dtype), array)
        if array.is_whole:
            return array.owner
        with self.queue:
            return self.origin.library.view(self.origin, array)

    def _for_user(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        with self.queue:
            owner, address = self.origin.library.empty(self.origin, shape, dtype)
            if self.origin.stream != self.queue.stream:  # allocating may be work on that stream
                self.queue.order(self.origin.stream, self.queue.stream)
        return DeviceArray(self, owner, address, shape, dtype)

    def empty(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        """A layer's later calls may have another library, or another stream to allocate on."""
        allocate = self.aligned_empty if self._outlives_call else self._for_user
        return allocate(shape, dtype)

    def aligned_empty(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        block = self.queue.pool.take(math.prod(shape) * dtype.itemsize)
        return DeviceArray(self, block, block.address, shape, dtype)

    def _fill(self, array: DeviceArray, byte: int) -> DeviceArray:
        if array.size:
            with self:
                self.queue.fill(array.address, array.nbytes, byte)
        return array

    def filled(self, shape: Shape, dtype: np.dtype, byte: int = 0) -> DeviceArray:
        return self._fill(self.aligned_empty(shape, dtype), byte)

    aligned_zeros = filled

    def zeros(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        return self._fill(self.empty(shape, dtype), 0)

    def upload(self, array: np.ndarray) -> DeviceArray:
        if not array.size:
            return self.aligned_empty(array.shape, array.dtype)
        with self.queue:
            block = self.queue.upload(array)
        return DeviceArray(self, block, block.address, array.shape, array.dtype)

    def table(self, numbers: Any) -> DeviceArray:
        return self.upload(np.array(numbers, np.int64).ravel())

    def to_host(self, array: DeviceArray) -> np.ndarray:
        host, source = np.empty(array.shape, array.dtype), array.astype(array.dtype, copy=False)
        if host.size:
            with self:
                self.queue.download(host, source.address)
        return host


def library_of(value: Any) -> Library:
    if is_tensor(value):
        return _PYTORCH
    cupy = sys.modules.get("cupy")
    if cupy and isinstance(value, cupy.ndarray):
        return _CUPY
    return default_library if hasattr(value, "__cuda_ndarray__") else _FOREIGN
