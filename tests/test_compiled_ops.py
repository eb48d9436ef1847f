"""Copies, sums and products inside `@njit`, against NumPy and the bits of Python's call."""

import numba
import numpy as np
import pytest

import numbakit as nk
from tests.arrays import LAYOUTS, assert_fresh, assert_near, laid_out, random_array, random_bits
from tests.compiled import (
    SUMMED,
    agreed,
    agreed_in_place,
    anyhow,
    assert_same_bits,
    jit,
    random_shape,
    reals,
)
from tests.processes import run_python
from tests.test_copy_engine import PATHS, random_view
from tests.test_copy_engine import random_shape as large_shape

pytestmark = pytest.mark.slow
S = np.s_


def random_slice(rng):
    huge = [None, None, None, -(2**63), 2**63 - 1]
    start, stop = (rng.choice([*huge, *range(-6, 7)]) for _ in range(2))
    return slice(start, stop, int(rng.choice([1, 1, -1, 2, -2, 3, 2**62, -(2**63) + 1])))


@pytest.mark.parametrize("dtype", ["u1", "f4", "U5"])
def test_the_slice_operations(rng, dtype):
    def assign(x, key, value):
        return nk.strided_slice_assign(x, key, value)

    def gradient(out, grad, key):
        return nk.strided_slice_grad(grad, key, out.shape, out=out)

    for _ in range(200):
        x, layout = random_array(rng, (3, *random_shape(rng, 2)), dtype), rng.choice(LAYOUTS)
        a, b, n = random_slice(rng), random_slice(rng), int(rng.integers(-3, 3))
        key = [(a, b), (n, None, ..., b), (..., a, b)][rng.integers(3)]
        part = agreed(lambda x, key: nk.strided_slice(x, key), laid_out(x, layout), key)
        assert_same_bits(part, x[key])
        expected = np.zeros_like(x)
        expected[key] = part
        assert_same_bits(agreed_in_place(gradient, x, layout, part, key), expected)
        grad = agreed(
            lambda g, key, shape: nk.strided_slice_grad(g, key, shape), part, key, x.shape
        )
        assert_same_bits(grad, expected)
        expected, value = x.copy(), random_array(rng, part.shape[-1:], dtype)
        expected[key] = value
        assert_same_bits(agreed_in_place(assign, x, layout, key, value), expected)


def _assign(target, source):
    return nk.strided_slice_assign(target, ..., source)


@pytest.mark.parametrize(("dtype", "shape", "order", "key", "mover"), PATHS, ids=str)
def test_large_copies(rng, dtype, shape, order, key, mover):
    x = random_bits(rng, shape, dtype.replace("V", "S")).transpose(order or range(len(shape)))
    copied = agreed_in_place(_assign, np.zeros_like(x[key]), "unaligned", x[key])
    assert_same_bits(copied, x[key])
    expected, value = x.copy(), random_bits(rng, x[key].shape, x.dtype)
    expected[key] = value
    jit(_assign)(x[key], value)
    assert_same_bits(x, expected)


@pytest.mark.parametrize("dtype", ["u1", "u2", "S3", "u4", "u8"])
def test_random_large_views_onto_each_other(rng, dtype):
    for _ in range(150):
        shape = large_shape(rng, rng.choice([3_000, 20_000]))
        repeated = tuple(1 if rng.random() < 0.15 else size for size in shape)
        (source_room, view_source), (room, view) = (random_view(rng, s) for s in (repeated, shape))
        if max(np.prod(source_room), np.prod(room)) < 1e6:
            source = view_source(random_bits(rng, source_room, dtype))
            target, expected = np.zeros((2, *room), dtype)
            view(expected)[...] = source
            jit(_assign)(view(target), source)
            assert target.tobytes() == expected.tobytes(), (shape, source.strides)


@pytest.mark.posix
def test_no_read_passes_either_end_of_an_array():
    code = """
        import ctypes, mmap, numba, numpy as np, numbakit as nk
        copy = numba.njit(lambda x: nk.strided_slice(x, ...))
        page, size = mmap.PAGESIZE, 48 * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
        x = memory[page:-page]
        x[:] = np.arange(size) % 251
        for start in (0, page + size):
            fence = ctypes.c_void_p(memory.ctypes.data + start)
            assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(page), 0) == 0
        for flat in (x, x.view("u4"), x[::-1], x[3:], x[:-3]):
            steps = flat[None, ::2], flat[None, ::-3]
            for view in (*steps, flat.reshape(-1, 3), flat.reshape(3, -1).T):
                for whole in (view, view[:, ::-1], np.broadcast_to(view[:, -1:], view.shape)):
                    assert (copy(whole) == whole).all()
        print("done")
    """
    assert run_python(code) == "done"


def test_overlap_gives_the_result_of_copying_first(rng):
    for _ in range(3000):
        x, shape = rng.random((6, 8)), rng.integers(1, 4, 2)
        expected = x.copy()
        starts, steps = (
            rng.integers(0, 2, (2, 2)) + rng.integers(0, 2, (2, 2)),
            rng.integers(1, 3, (2, 2)),
        )
        to, of = (
            tuple(slice(a, a + n * step, step) for a, n, step in zip(at, shape, by, strict=True))
            for at, by in zip(starts, steps, strict=True)
        )
        if x[to].shape == x[of].shape:
            flip = rng.choice([1, -1])
            expected[to] = x[of][::flip].copy()
            jit(_assign)(x[to], x[of][::flip])
            assert_same_bits(x, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nk.gather(x, x[0, ::-1], mode="wrap", out=x),
        lambda x: nk.gather_grad(x, x[1], x.shape, mode="wrap", out=x),
        lambda x: nk.scatter_add(x, x[1], x[::-1], mode="wrap"),
        lambda x: nk.strided_slice(x, S[::-1], out=x),
        lambda x: nk.strided_slice_grad(x[:2], S[1:3], x.shape, out=x),
        lambda x: nk.tile(x[1:3, 1:3], (2, 2), out=x),
        lambda x: (nk.tile_grad(x, (2, 1), (2, 4), out=x[1:3]), x)[1],
        lambda x: nk.concat((x[2:], x[:2]), out=x),
    ],
)
def test_every_output_may_overlap_the_inputs(rng, function):
    agreed_in_place(function, rng.integers(99, size=(4, 4)), "c")


@pytest.mark.parametrize("dtype", SUMMED)
def test_tile_and_its_gradient(rng, dtype):
    def gradient(out, grad, multiples):
        return nk.tile_grad(grad, multiples, out.shape, out=out)

    small = [(random_shape(rng, 2), random_shape(rng, 3)) for _ in range(40)]
    large = [((1, 1), (1, 700, 900)), ((1, 3), (2, 50_000, 1)), ((900, 1), (1, 1, 70))]
    for shape, multiples in [*small, *large, ((2, 1500), (3, 20, 2)), ((3, 1), (1, 9, 9000))]:
        x = anyhow(rng, reals(rng, shape, dtype))
        tiled = agreed(lambda x, multiples: nk.tile(x, multiples), x, multiples)
        assert_same_bits(tiled, np.tile(x, multiples))
        grad = anyhow(rng, reals(rng, tiled.shape, dtype))
        summed = agreed(lambda g, m, shape: nk.tile_grad(g, m, shape), grad, multiples, shape)
        assert_same_bits(agreed_in_place(gradient, x, rng.choice(LAYOUTS), grad, multiples), summed)
        is_float, (a, b, c) = grad.dtype.kind in "fc", multiples
        terms = grad.reshape(a, b, shape[0], c, shape[1])
        exact = terms.sum((0, 1, 3), np.result_type(dtype, "f8") if is_float else dtype)
        assert_near(summed, exact, 1e-4 * is_float)


@pytest.mark.parametrize("dtype", ["u1", "f8"])
def test_split_and_concat(rng, dtype):
    def join(out, parts, axis):
        return nk.concat(parts, axis, out=out)

    for shape in [*(random_shape(rng, 3) for _ in range(40)), (9000, 2, 3), (70, 300, 5)]:
        x, axis = anyhow(rng, random_bits(rng, shape, dtype)), int(rng.integers(-3, 3))
        points = np.sort(rng.integers(shape[axis] + 1, size=2))
        sizes = int(points[0]), -1, shape[axis] - int(points[1])
        parts = agreed(lambda x, sizes, axis: nk.split(x, axis=axis, sizes=sizes), x, sizes, axis)
        assert type(parts) is tuple
        assert_same_bits(parts, np.split(x, points, axis))
        for part in parts:
            assert_fresh(part, x)
        mixed = parts[0], laid_out(parts[1], "reversed"), parts[2]
        assert_same_bits(agreed(lambda parts, axis: nk.concat(parts, axis), mixed, axis), x)
        joined = agreed_in_place(
            join, np.zeros_like(x), rng.choice(LAYOUTS), numba.typed.List(parts), axis
        )
        assert_same_bits(joined, x)


def test_split_gives_a_list_if_the_count_is_not_constant_and_views_on_request():
    x = np.arange(24).reshape(4, 6)
    assert type(agreed(lambda x: nk.split(x, 3, 1), x)) is tuple
    assert type(agreed(lambda x, num: nk.split(x, num, 1), x, 3)) is list
    assert type(agreed(lambda x, sizes: nk.split(x, sizes=sizes), x, np.int32([3, 1]))) is list
    for axis, copy, shares in [
        (1, False, True),
        (1, None, False),
        (0, None, True),
        (0, True, False),
    ]:
        parts = agreed(lambda x, axis, copy: nk.split(x, 2, axis, copy=copy), x, axis, copy)
        assert_same_bits(parts, np.split(x, 2, axis))
        assert [np.shares_memory(part, x) for part in parts] == [shares] * 2


def test_concat_of_many_and_of_mixed_dtypes():
    def rejoin(x):
        return nk.concat([x[:, n : n + 1] for n in range(x.shape[1])], 1)

    x = np.arange(15_000).reshape(3, -1)
    assert_same_bits(agreed(rejoin, x), x)
    parts = np.int8([1, -2]), np.float32([0.5]), np.array([True])
    assert_same_bits(agreed(lambda parts: nk.concat(parts), parts), np.concatenate(parts))
    assert_same_bits(agreed(lambda x: nk.concat(x), x), x.ravel())


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f8", 1e-13)])
def test_gemm(rng, dtype, tolerance):
    def multiply(out, a, b, flags, alpha, beta):
        return nk.gemm(a, b, trans_a=flags[0], trans_b=flags[1], alpha=alpha, beta=beta, out=out)

    for _ in range(400):
        (m, k, n), flags = random_shape(rng, 3), tuple(rng.random(2) < 0.5)
        a, b, c = (reals(rng, shape, dtype) for shape in ((m, k), (k, n), (m, n)))
        alpha, beta = rng.choice([0, 1, -0.3], 2)
        given = anyhow(rng, a.T if flags[0] else a), anyhow(rng, b.T if flags[1] else b)
        start = c if beta else c * np.nan
        result = agreed_in_place(multiply, start, rng.choice(LAYOUTS), *given, flags, alpha, beta)
        scale = np.abs(a).max(initial=1) * np.abs(b).max(initial=1) * (k + 1)
        expected = alpha * a.astype(float) @ b + beta * c
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * scale)
    square = reals(rng, (9, 9), dtype)
    assert_near(agreed(lambda x: nk.gemm(x, x), square), square @ square, tolerance)
    agreed_in_place(lambda x: nk.gemm(x, x.T, beta=2, out=x), square, "c")
