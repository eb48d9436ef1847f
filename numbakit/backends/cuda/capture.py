"""Calls on a stream whose owner is capturing it as a CUDA graph.

The graph will run long after the call, and many times. So each capture has a queue of its own, and
with that its own plans, whose tables and working memory stay until the graph is destroyed.
"""

import contextlib
import ctypes
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver

from numbakit.backends.cuda.driver import DriverQueue, call
from numbakit.backends.cuda.queues import Block, Queue

_ACTIVE = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE

# The driver reports a graph's end from a thread that must not wait for the GIL, by freeing a lock.
_python = ctypes.pythonapi
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", _python))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", _python)
)
_RELEASE = ctypes.cast(_python.PyThread_release_lock, ctypes.c_void_p).value


class CapturedQueue(DriverQueue):
    def __init__(self, number: int, stream: int, graph: Any) -> None:
        super().__init__(number, stream)
        self.most_spare_bytes, self._releases = math.inf, contextlib.ExitStack()
        self._lock = _new_lock()
        _acquire(self._lock, False)
        with self.setting_up():
            no_waiting = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
            tie = call(driver.cuUserObjectCreate, self._lock, _RELEASE, 1, no_waiting)
            move = driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
            call(driver.cuGraphRetainUserObject, graph, tie, 1, move)
            apart = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self._uploads = call(driver.cuStreamCreate, apart)
            self._releases.callback(call, driver.cuStreamDestroy, self._uploads)

    def finalize(self, owner: Any, release: Callable[[], object]) -> None:
        self._releases.callback(release)

    def has_ended(self) -> bool:
        """True only once."""
        return bool(_acquire(self._lock, False))

    def close(self) -> None:
        with self.setting_up():
            self._releases.close()

    def upload(self, array: np.ndarray) -> Block:
        """Now, and to memory that nothing else uses: a replay could not read `array`."""
        with self.setting_up():
            _, address = self.allocate(array.nbytes)
            call(driver.cuMemcpyHtoDAsync, address, array.ctypes.data, array.nbytes, self._uploads)
            call(driver.cuStreamSynchronize, self._uploads)
        return Block(address)

    def download(self, array: np.ndarray, address: int) -> None:
        raise RuntimeError(
            "this call waits for the GPU, which it cannot while a CUDA graph is captured: use "
            "mode='clip', 'wrap' or 'fill', which report no bad index"
        )


queues: dict[tuple[int, int], CapturedQueue] = {}  # by the capture's number and the stream


def _capture_of(stream: int) -> tuple[int, Any]:
    """Its number, or 0, and its graph."""
    if not stream or call(driver.cuStreamIsCapturing, stream) != _ACTIVE:
        return 0, None
    _, number, graph, *_ = call(driver.cuStreamGetCaptureInfo, stream)
    return int(number), graph


def queue_among(
    usual: Queue, others: tuple[int, ...]
) -> tuple[CapturedQueue, tuple[int, ...]] | None:
    """If its stream is being captured: that capture's queue, and the `others` it can wait for."""
    number, graph = _capture_of(stream := usual.stream)
    captured = tuple([other for other in others if _capture_of(other)[0]])
    if not number:
        if captured:
            raise RuntimeError(
                "a CUDA graph is being captured on the stream of an argument, but this call runs "
                "on another: layers cannot be captured, and operations follow their first array"
            )
        return None
    if (number, stream) not in queues:
        queues[number, stream] = CapturedQueue(usual.number, stream, graph)
    return queues[number, stream], captured


def free_ended() -> None:
    """Give back the memory of graphs that have been destroyed."""
    for key, queue in list(queues.items()):
        if queue.has_ended():
            queues.pop(key).close()
