"""Every route through the strided copy, on arrays large enough to take it."""

import contextlib
import functools
import gc
from unittest import mock

import numba
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import numbakit as nk
from numbakit.backends import copying
from numbakit.backends.cpu.strided import movers, routes
from numbakit.compiler.jit import Routine
from numbakit.compiler.target import byte_shuffle
from tests.arrays import LAYOUTS, Guarded, assert_same, peak_bytes, random_bits
from tests.processes import run_python

S = np.s_
# dtype, shape, a transposition, a key, and the mover that should do most of the work.
PATHS = [
    ("u4", (300_001,), None, S[3:], "run_mover"),
    ("u2", (7, 301, 203), None, S[:, 1:-1, 2:-2], "run_mover"),
    ("V100", (9_001,), None, S[::-2], "item_mover"),
    ("u4", (301, 1_003), None, S[::-1, ::-1], "pattern_mover"),
    ("u4", (61, 63, 130), None, S[::2, ::2, ::2], "pattern_mover"),
    ("u1", (301, 403, 3), None, S[..., ::-1], "pattern_mover"),
    ("u1", (301, 903, 3), None, S[::2, ::2], "pattern_mover"),
    ("u1", (200_003, 3), None, S[:, 1], "pattern_mover"),
    ("V40", (9_003, 5), None, S[:, 3], "item_mover"),
    ("u1", (301, 403, 3), (2, 0, 1), ..., "pattern_mover"),
    ("u1", (3, 301, 403), (1, 2, 0), ..., "pattern_mover"),
    ("u4", (151, 203, 9), (1, 0, 2), ..., "item_mover"),
    ("V16", (201, 303), (1, 0), ..., "item_mover"),
    ("V12", (4,) * 7, None, (S[::-1], S[:]) * 3 + (S[::-1],), "pattern_mover"),
    *((f"u{n}", (3, 301, 403), (0, 2, 1), ..., "square_mover") for n in (1, 2, 4, 8)),
]


@functools.cache
def idle_mover():
    return numba.cfunc("void()")(lambda: None)


@contextlib.contextmanager
def without_mover(name):
    """Copies are planned as ever, but this mover's share of them stays unwritten."""

    def forget_plans():
        routes.route.cache_clear()
        copying._copy_kernel.cache_clear()

    forget_plans()
    try:
        with mock.patch.object(movers, name, return_value=idle_mover().address):
            yield
    finally:
        forget_plans()


@pytest.mark.parametrize(("dtype", "shape", "order", "key", "mover"), PATHS, ids=str)
def test_each_fast_path(rng, dtype, shape, order, key, mover):
    x = random_bits(rng, shape, dtype).transpose(order or range(len(shape)))
    out = Guarded(np.zeros_like(x[key], order="C"), "unaligned")
    assert_same(nk.strided_slice(x, key, out=out.array), x[key])
    out.assert_intact()
    if mover != "pattern_mover" or byte_shuffle().width:
        out.array.view("u1")[...] = 0
        with without_mover(mover):
            nk.strided_slice(x, key, out=out.array)
        assert np.count_nonzero(out.array.view("u1")) < out.array.nbytes / 2

    target, expected = Guarded(x.copy(), "c"), x.copy()
    expected[key] = value = random_bits(rng, x[key].shape, dtype)
    assert_same(nk.strided_slice_assign(target.array, key, value), expected)
    target.assert_intact()


@pytest.mark.parametrize("width", [9, 12, 16, 17, 33, 48, 63])
def test_wide_items_on_short_axes(rng, width):
    x = random_bits(rng, (3, 4, 3, 4, 3, width), "u1")
    for multiples in ((2,) * 6, (3, 2, 3, 2, 3, 1)):
        expected = np.tile(x, multiples)
        out = Guarded(np.zeros_like(expected), "unaligned")
        assert_same(nk.tile(x, multiples, out=out.array), expected)
        out.assert_intact()


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
def test_rows_that_repeat_an_item(rng, dtype, on_each_thread_count):
    column = random_bits(rng, (1001, 1), dtype)
    for length in (128, 131, 211):
        out = Guarded(np.zeros((1001, length), dtype), "unaligned")
        for tiled in on_each_thread_count(
            functools.partial(nk.tile, column, (1, length), out=out.array)
        ):
            assert_same(tiled, np.tile(column, length))
        out.assert_intact()
    out.array[...] = 0
    with without_mover("filling_mover"):
        nk.strided_slice_assign(out.array, ..., column)
    assert not out.array.any()


@pytest.mark.parametrize("shape", [(17, 400), (400, 31), (37, 111), (65, 65)])
def test_the_last_squares_overlap_the_others(rng, shape):
    x = random_bits(rng, (3, *shape), "u4").transpose(0, 2, 1)
    out = Guarded(np.zeros_like(x, order="C"), "unaligned")
    assert_same(nk.strided_slice(x, ..., out=out.array), x)
    out.assert_intact()


@pytest.mark.parametrize("width", [64, 108, 127])
def test_joining_parts_of_up_to_two_lines(rng, width):
    parts = list(random_bits(rng, (10, 1100, width), "u1"))
    out = Guarded(np.zeros((1100, 10 * width), "u1"), "unaligned")
    assert_same(nk.concat(parts, 1, out=out.array), np.concatenate(parts, 1))
    out.assert_intact()


def random_view(rng, shape):
    """The shape of a base array, and a function from that to a view of `shape`."""
    order = rng.permutation(len(shape)) if rng.random() < 0.4 else np.arange(len(shape))
    steps = rng.choice([1, 1, 1, 1, 1, -1, -1, 2, -2, 3], len(shape))
    margins = rng.choice([0, 0, 0, 1, 5], len(shape))
    room = [shape[axis] * abs(steps[n]) + margins[n] for n, axis in enumerate(order)]
    key = tuple(slice(None, None, step) for step in steps)
    crop = tuple(slice(shape[axis]) for axis in order)
    return room, lambda base: base[key][crop].transpose(np.argsort(order))


def random_shape(rng, elements):
    shape = list(rng.choice([2, 3, 3, 4, 5, 8, 17, 33, 70], rng.integers(4)))
    shape.insert(rng.integers(len(shape) + 1), max(elements // np.prod(shape, dtype=int), 2))
    return tuple(map(int, shape))


@pytest.mark.parametrize("seed", range(8))
def test_random_views_onto_random_views(seed):
    rng = np.random.default_rng(seed)
    for _ in range(50):
        dtype = rng.choice(["u1", "u1", "u2", "u4", "u4", "u8", "V3", "V12", "V16", "V40"])
        shape = random_shape(rng, rng.choice([6_000, 20_000, 90_000]))
        repeated = tuple(1 if rng.random() < 0.15 else size for size in shape)
        source_room, view_source = random_view(rng, repeated)
        room, view = random_view(rng, shape)
        if max(np.prod(source_room), np.prod(room)) > 3e6:
            continue
        source = view_source(random_bits(rng, source_room, dtype))
        target = Guarded(np.zeros(room, dtype))
        expected = target.array.copy()
        view(expected)[...] = source
        nk.strided_slice_assign(view(target.array), ..., source)
        assert target.array.tobytes() == expected.tobytes(), (shape, source.strides, dtype)
        target.assert_intact()


def test_overlapping_windows_as_a_source():
    windows = sliding_window_view(np.arange(50_000, dtype=np.int16), 5)
    assert_same(nk.strided_slice(windows, ...), windows)


@pytest.mark.posix
def test_no_read_passes_either_end_of_an_array():
    code = """
        import ctypes, mmap, numpy as np, numbakit as nk
        from numbakit.backends import shortcuts
        shortcuts.forced = False
        page, size = mmap.PAGESIZE, 48 * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
        x = memory[page:-page]
        x[:] = np.arange(size) % 251
        for start in (0, page + size):
            fence = ctypes.c_void_p(memory.ctypes.data + start)
            assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(page), 0) == 0
        for flat in (x, x.view("u4"), x[::-1], x[3:], x[:-3], x[-3:], x[:3]):
            for view in (flat, flat[::2], flat[::-3], flat.reshape(-1, 3), flat.reshape(3, -1).T):
                for whole in (view, view[..., ::-1]):
                    assert (nk.strided_slice(whole, ...) == whole).all()
                    column = whole.reshape(-1, 1) if whole.ndim == 1 else whole
                    many = (1, 5 if column.size > 9 else 9000)
                    assert (nk.tile(column, many) == np.tile(column, many)).all()
                    assert nk.tile_grad(whole, whole.shape, ()) == whole.sum(dtype=whole.dtype)
        print("done")
    """
    assert run_python(code) == "done"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_extra_memory_is_small(layout):
    x = Guarded(np.ones((1200, 1000), np.float32), layout).array
    out, parts = x.copy(), [part.copy() for part in np.split(x, 10, 1)]
    halves = x.astype(np.float16)
    for call in (
        lambda: nk.strided_slice(x, S[::-1], out=out),
        lambda: nk.strided_slice_assign(x, ..., halves),
        lambda: nk.strided_slice_assign(x[:100], ..., np.broadcast_to(np.int8(1), (100, 1000))),
        lambda: nk.concat([halves[:600], out[:600]], out=x),
        lambda: nk.tile_grad(out, (2, 1), (600, 1000), out=x[:600]),
        lambda: nk.tile_grad(halves[:800], (2, 1), (400, 1000), out=halves[800:]),
        lambda: nk.strided_slice_grad(x[::2], S[1::2], x.shape, out=out),
        lambda: nk.strided_slice_assign(x, S[::2], x[1::2]),
        lambda: nk.tile(x[:600, :500], (2, 2), out=out),
        lambda: nk.tile_grad(x, (120, 100), (10, 10)),
        lambda: nk.concat(parts, 1, out=x),
    ):
        assert peak_bytes(call) < x.nbytes / 20


@pytest.mark.slow
def test_new_shapes_need_a_bounded_number_of_kernels(rng):
    def kernels():
        return sum(type(thing) is Routine for thing in gc.get_objects())

    before = kernels()
    for _ in range(1000):
        x = np.zeros(random_shape(rng, rng.integers(9_000, 20_000)), np.float32)
        nk.tile(nk.strided_slice(x, S[..., :: rng.choice([-2, -1, 2, 3])]), 2)
    assert kernels() - before <= 20


def test_more_than_two_billion_elements():
    x = np.zeros((32770, 65536), np.uint8)
    nk.strided_slice_assign(x, S[::32769, -1], np.uint8([3, 7]))
    assert nk.strided_slice(x, S[::-32769, -2:]).tolist() == [[0, 7], [0, 3]]
    assert nk.tile_grad(x, (32770, 32768), (1, 2)).tolist() == [[0, 10]]
