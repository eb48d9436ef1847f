"""Replaying a loop over time as one CUDA graph, since Python takes longer than its kernels do."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from numbakit.backends.device_array import DeviceArray

if TYPE_CHECKING:
    from numbakit.backends.cuda.backend import CudaBackend

_MOST_STEPS = 1 << 14  # in all recordings together, which take device memory for every launch
_LEAST_COST = 64


def _fingerprint(value: Any) -> Any:
    if type(value) is DeviceArray:
        return value.description()
    if isinstance(value, list) or hasattr(value, "_fields"):
        return tuple(map(_fingerprint, value))
    return value


class Graphs:
    """A queue's recordings, by the addresses that they touch. A second run makes one."""

    def __init__(self) -> None:
        self._known: OrderedDict[Any, tuple[Callable[[int], None] | None, int]] = OrderedDict()
        self._lock, self._cost = threading.Lock(), 0
        self._recorder: CudaBackend | None = None

    def replay(self, backend: "CudaBackend", bind: Callable[..., Any], *arguments: Any) -> None:
        key, cost = (bind, *map(_fingerprint, arguments)), max(*map(len, arguments), _LEAST_COST)
        with self._lock:
            if key in self._known:
                graph = self._known.pop(key)[0] or self._record(backend, bind, arguments)
            else:
                graph, self._cost = None, self._cost + cost
            self._known[key] = graph, cost
            while self._cost > _MOST_STEPS and self._known:
                self._cost -= self._known.popitem(last=False)[1][1]
        if graph is None:
            bind(backend.steps(), *arguments)()
        else:
            with backend:
                graph(backend.queue.stream)

    def _record(
        self, backend: "CudaBackend", bind: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Callable[[int], None]:
        # The default stream cannot be recorded, and any other may be in use by another thread.
        with backend.queue:
            if self._recorder is None:
                self._recorder = backend.recorder()
            recorder = self._recorder
            return recorder.queue.record(lambda: bind(recorder.steps(), *arguments)())
