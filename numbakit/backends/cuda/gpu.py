"""A GPU, a stream and an array library, with the memory and the launches that kernels need."""

import math
from typing import Any, Self

import numpy as np

from numbakit.backends.copying import copy_into
from numbakit.backends.cuda.kernels import CudaKernel
from numbakit.backends.cuda.libraries import Origin, library_of
from numbakit.backends.cuda.queues import Block, Queue
from numbakit.backends.device import DeviceBackend
from numbakit.backends.device_array import DeviceArray
from numbakit.core.dtypes import needs_numpy
from numbakit.core.scalars import Shape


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
        self.origin, self.queue, self.others = origin, queue, others
        self._stream, self.clean_statuses = origin.stream, list[DeviceArray]()
        self.device, self._outlives_call = f"cuda:{queue.number}", outlives_call

    def __enter__(self) -> Self:
        for stream in self.others:
            self.queue.order(stream, self.queue.stream)
        return self

    def __exit__(self, *error: object) -> None:
        for stream in self.others:  # they may write to an input, or reuse its memory
            self.queue.order(self.queue.stream, stream)

    def launch(
        self, kernel: CudaKernel, blocks: int, *arguments: Any, shared: int = 0, meet: bool = False
    ) -> None:
        """In at most so many blocks, with `shared` bytes each. An array stands for its address."""
        words = [each.address if type(each) is DeviceArray else each for each in arguments]
        blocks = min(blocks, self.queue.card.most_blocks)
        if not self.others:  # entering would only cost time
            return self.queue.launch(kernel, blocks, words, shared, meet)
        with self:
            return self.queue.launch(kernel, blocks, words, shared, meet)

    def wrap(self, value: Any, name: str, writes: bool) -> DeviceArray:
        library = library_of(type(value))
        array = DeviceArray(self, value, *library.describe(value, name, writes))
        if 0 not in array.shape and (gpu := library.gpu(value)) != self.queue.number:
            raise TypeError(f"{name} is on cuda:{gpu}, but this call runs on {self.device}")
        if needs_numpy(array.dtype):
            raise TypeError(f"{name} has the dtype {array.dtype}, which a GPU cannot move")
        return array

    def result(self, array: DeviceArray) -> Any:
        if type(array.owner) is Block or not (array.is_whole or array.size):
            array = copy_into(self, self.empty(array.shape, array.dtype, is_result=True), array)
        if array.is_whole:
            return array.owner
        with self.queue:
            return self.origin.library.view(self.origin, array)

    def empty(self, shape: Shape, dtype: np.dtype, is_result: bool = False) -> DeviceArray:
        """A layer's later calls may have another library, or another stream to allocate on."""
        if self._outlives_call and not is_result:
            return self.aligned_empty(shape, dtype)
        owner, address = self.origin.library.empty(self.origin, self.queue, shape, dtype)
        if self._stream != self.queue.stream:  # allocating may be work on that stream
            self.queue.order(self._stream, self.queue.stream)
        return DeviceArray(self, owner, address, shape, dtype)

    def aligned_empty(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        block = self.queue.pool.take(math.prod(shape) * dtype.itemsize)
        return DeviceArray(self, block, block.address, shape, dtype)

    def fill(self, array: DeviceArray, byte: int) -> DeviceArray:
        if array.size:
            with self:
                self.queue.fill(array.address, array.nbytes, byte)
        return array

    def filled(self, shape: Shape, dtype: np.dtype, byte: int = 0) -> DeviceArray:
        return self.fill(self.aligned_empty(shape, dtype), byte)

    aligned_zeros = filled

    def zeros(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        return self.fill(self.empty(shape, dtype), 0)

    def upload(self, array: np.ndarray) -> DeviceArray:
        if not array.size:
            return self.aligned_empty(array.shape, array.dtype)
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
