"""Arrays of every dtype and layout, and exact ways to compare them."""

import tracemalloc

import ml_dtypes
import numpy as np

RECORD = np.dtype([("tag", "u1"), ("value", "<f4"), ("name", "S2")])
MOVED_DTYPES = [
    np.dtype(name)
    for name in (
        *("?", "u1", "i2", "f2", ml_dtypes.bfloat16, "f4", ">i4", "f8", "c16", "g"),
        *("M8[s]", "S3", "U5", "V130", RECORD, object, np.dtypes.StringDType()),
    )
]
SUMMED_DTYPES = [
    np.dtype(name)
    for name in (
        *("i1", "u2", "i4", "i8", "f2", ml_dtypes.bfloat16, "f4", "f8", "c8", "c16"),
        *("g", "G", ">f4", ">i2", ">f2"),
    )
]
LAYOUTS = ["c", "fortran", "reversed", "stepped", "shuffled", "unaligned"]

_GUARD, _GUARD_BYTES = 0xA5, 192


def random_array(rng, shape, dtype):
    """Numbers are small integers, so that their sums are exact in any order."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iufcb" or dtype == ml_dtypes.bfloat16:
        real, imaginary = rng.integers(-4, 5, (2, *shape), np.int8)
        return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)
    if dtype.kind in "OTU":
        return np.asarray(rng.integers(10**5, size=shape)).astype(str).astype(dtype)
    return random_bits(rng, shape, dtype)


def random_bits(rng, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(bytearray(rng.bytes(size)), dtype).reshape(shape)


class Guarded:
    """A copy of `values` in some layout, amid bytes that nothing may change."""

    def __init__(self, values, layout="c"):
        shape, dtype, rank = values.shape, values.dtype, values.ndim
        order = list(range(rank))
        if layout in ("fortran", "shuffled"):
            order = order[::-1] if layout == "fortran" else order[1:] + order[:1]
        steps = [{"reversed": -1, "stepped": 1 + (rank - n) % 2}.get(layout, 1) for n in order]
        room = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
        if dtype.hasobject:
            self.memory, whole = None, np.empty(room, dtype)
        else:
            size = int(np.prod(room)) * dtype.itemsize
            self.memory = np.full(size + 2 * _GUARD_BYTES, _GUARD, np.uint8)
            whole = np.ndarray(room, dtype, self.memory, _GUARD_BYTES + (layout == "unaligned"))
        view = whole[(*(slice(None, None, step) for step in steps), ...)]
        self.array = view.transpose(np.argsort(order))
        self.array[...] = values

    def assert_intact(self):
        if self.memory is not None:
            raw = self.array.view(f"V{self.array.itemsize}")
            kept = raw.copy()
            raw[...] = np.void(bytes([_GUARD]) * raw.itemsize)
            assert (self.memory == _GUARD).all(), "bytes outside the array were written"
            raw[...] = kept


def laid_out(values, layout):
    return Guarded(values, layout).array


def assert_same(actual, expected):
    """The same shape, dtype and values."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype.kind in "VM":
        assert actual.tobytes() == expected.tobytes()
    else:
        np.testing.assert_array_equal(actual, expected)


def assert_fresh(result, *inputs):
    assert type(result) is np.ndarray
    assert result.flags.c_contiguous
    assert result.flags.writeable
    assert not any(np.may_share_memory(result, array) for array in inputs)


def assert_near(actual, expected, tolerance):
    """Within `tolerance` of `expected`, relative to its largest value."""
    assert actual.shape == expected.shape
    scale = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def peak_bytes(call):
    """The most memory that a warm call holds at once, its result included."""
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
