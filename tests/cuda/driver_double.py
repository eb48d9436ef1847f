"""NVIDIA's driver, for a process with no GPU. It notes every call, and runs no kernel."""

import ctypes
import itertools
from types import SimpleNamespace

import numpy as np

MEMORY = 80 << 30
CONTEXT = 7


class Driver:
    def __init__(self):
        self.log = []  # (what, stream, ...)
        self.live = {}  # sizes, by address
        self.calls, self.contexts, self.release = [], [], 13000
        self.card = {"MAJOR": 9, "MINOR": 0, "MULTIPROCESSOR_COUNT": 132, "OPTIN": 227 << 10}
        self.destroyed, self.captures, self.endings = set(), {}, {}
        self._numbers, self._events = itertools.count(1 << 40, 1 << 36), {}

    def install(self, compiles=False):
        from cuda.bindings import driver

        from numbakit.backends.cuda import cublas, kernels

        self._binding, self._cuda = driver, kernels.cuda
        for name in dir(driver):
            if name.startswith("cu") and name[2].isupper():
                setattr(driver, name, self._answering(name))
        kernels.cuda.device_array = self.array
        kernels.cuda.legacy_default_stream = lambda: self.new_stream(1)
        kernels.cuda.external_stream = self.new_stream
        if not compiles:
            kernels.CudaKernel.cached = lambda kernel, capability: (kernel.name, b"")
        cublas._call = lambda name, *arguments: self.log.append((name, None))

    def _answering(self, name):
        method = getattr(self, name, lambda *arguments: next(self._numbers))

        def answer(*arguments):
            self.calls.append(name)
            result = method(*arguments)
            results = result if isinstance(result, tuple) else (result,)
            return self._binding.CUresult.CUDA_SUCCESS, *results

        return answer

    def _note(self, what, stream, *more):
        assert int(stream) not in self.destroyed, f"{what} on a stream that has been destroyed"
        assert what == "array" or self.cuCtxGetCurrent() == CONTEXT, f"{what} in another context"
        self.log.append((what, int(stream), *more))

    def new_stream(self, handle=None):
        handle = self._binding.CUstream(handle or next(self._numbers))
        return self._cuda.cudadrv.driver.Stream(handle)

    def array(self, shape, dtype=np.float32, stream=0):
        """Numba's own kind. Like Numba, it does not free the memory when the array goes."""
        shape, dtype = tuple(np.atleast_1d(shape).tolist()), np.dtype(dtype)
        size = int(np.prod(shape)) * dtype.itemsize
        pointer = ctypes.c_void_p(self.cuMemAlloc(size))
        self._note("array", stream)
        memory = SimpleNamespace(
            __cuda_memory__=True, _cuda_memsize_=size, device_ctypes_pointer=pointer
        )
        strides = tuple(dtype.itemsize * int(np.prod(shape[n + 1 :])) for n in range(len(shape)))
        return self._cuda.devicearray.DeviceNDArray(shape, strides, dtype, stream, memory)

    def cuDeviceGetCount(self):
        return 1

    def cuDriverGetVersion(self):
        return self.release

    def cuDeviceGetName(self, length, device):
        return b"Double".ljust(length, b"\0")

    def cuDevicePrimaryCtxRetain(self, device):
        return CONTEXT

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent(self):
        return self.contexts.pop()

    def cuCtxGetCurrent(self):
        return self.contexts[-1] if self.contexts else 0

    def cuCtxGetDevice(self):
        return 0

    def cuPointerGetAttribute(self, attribute, address):
        return 0

    def cuDeviceTotalMem(self, device):
        return MEMORY

    def cuDeviceGetAttribute(self, attribute, device):
        return next(value for end, value in self.card.items() if attribute.name.endswith(end))

    def cuMemAlloc(self, size):
        self.live[address := next(self._numbers)] = size
        return address

    def cuMemFree(self, address):
        del self.live[address]

    def cuLaunchKernel(self, *arguments):
        self._note("launch", arguments[8])
        self.parameters = ctypes.cast(arguments[9], ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))

    cuLaunchCooperativeKernel = cuLaunchKernel

    def cuMemcpyHtoDAsync(self, address, source, size, stream):
        self._note("upload", stream, address)

    def cuMemsetD8Async(self, address, byte, size, stream):
        self._note("fill", stream)

    def cuMemcpyDtoHAsync(self, target, address, size, stream):
        """As from a status that no kernel has lowered."""
        self._note("download", stream)
        ctypes.memset(target, 0xFF, size)

    def cuEventRecord(self, event, stream):
        self._note("record", stream)
        self._events[event] = int(stream)

    def cuStreamWaitEvent(self, stream, event, flags):
        self._note("wait", stream, self._events[event])

    def begin_capture(self, stream):
        self.captures[int(stream)] = graph = next(self._numbers)
        return graph

    def cuStreamIsCapturing(self, stream):
        assert int(stream) not in self.destroyed
        return self._binding.CUstreamCaptureStatus(int(int(stream) in self.captures))

    def cuStreamGetCaptureInfo(self, stream):
        graph = self.captures[int(stream)]
        return self.cuStreamIsCapturing(stream), graph, graph

    def cuUserObjectCreate(self, pointer, destroy, count, flags):
        return lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destroy)(pointer)

    def cuGraphRetainUserObject(self, graph, ending, count, flags):
        self.endings[graph] = ending
