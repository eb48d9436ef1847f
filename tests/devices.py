"""Running the CPU's tests on another device.

`mirror` replaces numbakit's functions with ones that copy the memory around each NumPy argument to
the device, call the real function on views with the same layout, and copy everything back. Strides,
overlaps and guard bytes therefore mean there what they mean here.
"""

import ctypes
import functools
import inspect
import math
import os
from collections.abc import Iterator
from importlib.util import find_spec

import hypothesis
import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import numbakit as nk
from numbakit import rnn
from numbakit.backends.choice import backend_named
from numbakit.rnn.device_streams import DeviceStream
from numbakit.rnn.layer import Layer

IS_SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"

_OPERATIONS = [
    *("gather", "gather_grad", "scatter_add", "gemm", "tile", "tile_grad", "split", "concat"),
    *("scatter", "gather_reduce", "gather_reduce_grad"),
    *("strided_slice", "strided_slice_grad", "strided_slice_assign"),
]
_NOT_DATA = {
    "self",
    "shape",
    "key",
    "multiples",
    "num",
    "sizes",
    "seq_len_max",
    "alpha",
    "rng",
    "axis",
}
_GROUPS = {"arrays", "state", "dstate"}
_MAY_STAY = {"indices", "offsets", "lengths", "rows"}
_PAGE = 256


class Cuda:
    """Numba's device arrays."""

    most_elements = 1500 if IS_SIMULATED else 2**40

    def __init__(self):
        self.backend = backend_named("cuda")
        from numba import cuda
        from numba.cuda import simulator

        from numbakit.backends.cuda.hosted import HostQueue

        self.is_hosted = isinstance(self.backend.queue, HostQueue)
        self.cuda = simulator if self.is_hosted else cuda

    def supports(self, array):
        return not array.dtype.hasobject and array.dtype.char not in "gG"

    def upload(self, memory):
        if not self.is_hosted:
            return self.cuda.to_device(memory)
        room = np.empty(len(memory) + _PAGE, np.uint8)
        room = room[-room.ctypes.data % _PAGE :][: len(memory)]
        room[...] = memory
        return self.cuda.devicearray.FakeCUDAArray(room)

    def view(self, memory, offset, like):
        if self.is_hosted:
            view = np.ndarray(like.shape, like.dtype, memory._ary, offset, like.strides)
            return self.cuda.devicearray.FakeCUDAArray(view)
        layout = like.shape, like.strides, like.dtype
        return self.cuda.devicearray.DeviceNDArray(*layout, gpu_data=memory[offset:].gpu_data)

    def owns(self, value):
        return hasattr(type(value), "__cuda_ndarray__")

    def download(self, array):
        assert array.is_c_contiguous() or not array.size
        return array.copy_to_host().reshape(array.shape)


class Sycl:
    """dpnp's arrays, on its default device."""

    most_elements = 2**40

    def __init__(self):
        import dpnp

        self.backend, self.dpnp = backend_named("sycl"), dpnp
        self.upload = dpnp.asarray

    def supports(self, array):
        is_aligned = math.gcd(array.ctypes.data, *array.strides) % array.itemsize == 0
        return array.dtype.char in "?bBhHiIlLefdFD" and array.dtype.isnative and is_aligned

    def view(self, memory, offset, like):
        layout = like.shape, like.dtype, memory, offset // like.itemsize, like.strides
        return self.dpnp.ndarray(*layout) if like.size else self.dpnp.asarray(like)

    def owns(self, value):
        return isinstance(value, self.dpnp.ndarray)

    def download(self, array):
        assert array.flags.c_contiguous
        return array.asnumpy()


@functools.cache
def available():
    """The devices besides the CPU, by name."""
    found = {"sycl": Sycl()} if find_spec("dpnp") else {}
    if find_spec("numba_cuda"):
        try:
            found["cuda"] = Cuda()
        except RuntimeError as error:
            assert "no NVIDIA driver" in str(error)  # noqa: PT017
    return found


def _pass_over(reason):
    if hypothesis.currently_in_test_context():
        hypothesis.reject()
    pytest.skip(reason)


def _is_writable(value):
    return isinstance(value, np.ndarray) and value.flags.writeable


def _root(array):
    owner = root = array
    while (owner := getattr(owner, "base", None)) is not None:
        root = owner if isinstance(owner, np.ndarray) else root
    return root


class _Call:
    """The device's copies of one call's arguments."""

    def __init__(self, device):
        self.device, self.regions, self.originals = device, {}, []

    def place(self, name, value):
        is_list_of_arrays = isinstance(value, list) and np.ndarray in map(type, value)
        if is_list_of_arrays or (name == "arrays" and isinstance(value, list | Iterator)):
            value = tuple(value)
        if name in _GROUPS and isinstance(value, tuple):
            return tuple(self.place("", each) for each in value)
        if isinstance(value, dict):
            return {key: self.place("", each) for key, each in value.items()}
        if name == "indices" and isinstance(value, tuple):
            return tuple(self.place(name, each) for each in value)
        if name in _NOT_DATA or (name in _MAY_STAY and type(value) is not np.ndarray):
            return value
        if name in ("out", "target") and value is not None and not _is_writable(value):
            _pass_over("a device has no lists, and its arrays here are all writable")
        array = np.asarray(value) if isinstance(value, list) else value
        if type(array) is not np.ndarray:
            return value
        size = max(array.size, _root(array).size // 4)
        if not self.device.supports(array) or size > self.device.most_elements:
            _pass_over(f"{array.dtype} of shape {array.shape} is not for this device")
        start, stop = byte_bounds(root := _root(array))
        if id(root) not in self.regions:
            memory = np.zeros(start % _PAGE + stop - start + 16, np.uint8)
            ctypes.memmove(memory.ctypes.data + start % _PAGE, start, stop - start)
            self.regions[id(root)] = root, memory, self.device.upload(memory)
        offset = array.ctypes.data - start + start % _PAGE if array.size else 0
        self.originals.append((self.device.view(self.regions[id(root)][2], offset, array), value))
        return self.originals[-1][0]

    def copy_back(self):
        for root, before, memory in self.regions.values():
            if ((after := self.device.download(memory)) != before).any():
                start, stop = byte_bounds(root)
                ctypes.memmove(start, after.ctypes.data + start % _PAGE, stop - start)

    def fetch(self, result):
        assert type(result) is not np.ndarray, "a result came back on the host"
        if self.device.owns(result):
            given = [original for view, original in self.originals if view is result]
            return given[0] if given else np.array(self.device.download(result))
        if isinstance(result, tuple):
            return getattr(type(result), "_make", tuple)(map(self.fetch, result))
        if isinstance(result, dict):
            return {key: self.fetch(value) for key, value in result.items()}
        return _mirrored(self.device, result) if inspect.isfunction(result) else result


def _mirrored(device, function):
    @functools.wraps(function)
    def on_device(*args, **kwargs):
        call, bound = _Call(device), inspect.signature(function).bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            bound.arguments[name] = call.place(name, value)
        try:
            result = function(*bound.args, **bound.kwargs)
        except NotImplementedError as error:
            if not isinstance(device, Sycl) or "do not run on SYCL" not in str(error):
                raise
            pytest.skip(str(error))
        finally:
            call.copy_back()
        return call.fetch(result)

    return on_device


def mirror(device, monkeypatch):
    block_ops = [name for name in rnn.__all__ if name.islower()]
    for owner, names in (
        (nk, _OPERATIONS),
        (rnn, block_ops),
        (Layer, ["__call__", "vjp", "state_dict", "stream"]),
        (DeviceStream, ["__call__", "step", "reset"]),
    ):
        for name in names:
            monkeypatch.setattr(owner, name, _mirrored(device, getattr(owner, name)))
    state, set_up = DeviceStream.state, Layer._set_up
    accessors = _mirrored(device, state.fget), _mirrored(device, state.fset)
    monkeypatch.setattr(DeviceStream, "state", property(*accessors))

    def set_up_on_device(layer, backend, options, weights, *small):
        if sum(map(math.prod, options.keyed_shapes.values())) > device.most_elements:
            _pass_over("the layer is too large for this device")
        return set_up(layer, device.backend, options, weights, *small)

    monkeypatch.setattr(Layer, "_set_up", set_up_on_device)
