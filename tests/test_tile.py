import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import numbakit as nk
from numbakit.backends import copying
from tests.arrays import (
    LAYOUTS,
    MOVED_DTYPES,
    SUMMED_DTYPES,
    Guarded,
    assert_fresh,
    assert_same,
    laid_out,
    random_array,
    random_bits,
)

pytestmark = pytest.mark.usefixtures("device")

layouts = st.sampled_from(LAYOUTS)
shapes = array_shapes(min_dims=0, max_dims=4, max_side=5) | array_shapes(min_side=0, max_side=2)

# shape, multiples
LARGE = [
    ((130, 70), (7, 5)),
    ((50_001, 1), (1, 8)),
    ((20_003, 2), (1, 5)),
    ((301, 3), (4, 101)),
    ((3, 4, 3, 4, 3, 2), (2,) * 6),
    ((1,), (300_007,)),
    ((3,), (100_003,)),
    ((1, 5_003), (61, 1)),
    ((1_003, 1), (1, 211)),
    ((7, 1), (1, 50_021)),
    ((100_003,), (2,)),
    ((301, 403), (1, 1)),
]


def sum_of_tiles(grad, multiples, shape):
    multiples = (1,) * (grad.ndim - len(multiples)) + tuple(multiples)
    sizes = (1,) * (grad.ndim - len(shape)) + shape
    wide = {"c": np.clongdouble, "i": np.int64, "u": np.int64}.get(grad.dtype.kind, np.float64)
    tiles = grad.astype(wide).reshape(
        [n for pair in zip(multiples, sizes, strict=True) for n in pair]
    )
    return np.asarray(tiles.sum(tuple(range(0, tiles.ndim, 2)))).reshape(shape).astype(grad.dtype)


def check_tile(shape, multiples, dtype, layout, out_layout):
    x = laid_out(random_array(np.random.default_rng(0), shape, dtype), layout)
    expected, result = np.tile(x, multiples), nk.tile(x, multiples)
    assert_same(result, expected)
    assert_fresh(result, x)
    out = Guarded(np.zeros_like(expected), out_layout)
    assert nk.tile(x, multiples, out=out.array) is out.array
    assert_same(out.array, expected)
    out.assert_intact()


def check_gradient(shape, multiples, dtype, layout, out_layout):
    tiled = np.tile(np.zeros(shape, bool), multiples).shape
    grad = laid_out(random_array(np.random.default_rng(0), tiled, dtype), layout)
    expected, result = sum_of_tiles(grad, multiples, shape), nk.tile_grad(grad, multiples, shape)
    assert_same(result, expected)
    assert_fresh(result, grad)
    out = Guarded(np.ones_like(expected), out_layout)
    assert nk.tile_grad(grad, multiples, shape, out=out.array) is out.array
    assert_same(out.array, expected)
    out.assert_intact()


@given(shapes, shapes, st.sampled_from(MOVED_DTYPES), layouts, layouts)
def test_tile_matches_numpy(shape, multiples, dtype, layout, out_layout):
    check_tile(shape, multiples, dtype, layout, out_layout)


@given(shapes, shapes, st.sampled_from(SUMMED_DTYPES), layouts, layouts)
def test_the_gradient_matches_numpy(shape, multiples, dtype, layout, out_layout):
    check_gradient(shape, multiples, dtype, layout, out_layout)


@pytest.mark.parametrize("sizes", LARGE, ids=str)
@pytest.mark.parametrize(("dtype", "layout"), [("f4", "c"), ("i1", "c"), ("c8", "fortran")])
@pytest.mark.large
def test_large_arrays(sizes, dtype, layout):
    check_tile(*sizes, dtype, layout, "c")
    check_gradient(*sizes, dtype, layout, "c")


@given(shapes, shapes)
def test_the_gradient_is_the_adjoint(shape, multiples):
    rng = np.random.default_rng(0)
    x = random_array(rng, shape, "f8")
    y = nk.tile(x, multiples)
    dy = random_array(rng, y.shape, "f8")
    assert np.vdot(y, dy) == np.vdot(x, nk.tile_grad(dy, multiples, shape))


@pytest.mark.parametrize(("shape", "multiples"), LARGE, ids=str)
@pytest.mark.large
def test_bits_depend_on_neither_threads_nor_gaps(rng, shape, multiples, on_each_thread_count):
    grad = rng.standard_normal(np.multiply(shape, multiples))
    results = on_each_thread_count(lambda: nk.tile_grad(grad, multiples, shape))
    results.append(nk.tile_grad(laid_out(grad, "stepped"), multiples, shape))
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.parametrize(
    ("shape", "multiples"),
    [
        ((1_100, 40), (3, 11)),
        ((17, 33), (70, 19)),
        ((40, 30, 20), (3, 1, 9)),
        ((60_001, 2), (1, 5)),
        ((3_001, 3), (4, 9)),
        ((3_001, 3), (9, 12)),
        ((1, 700, 40), (3, 2, 5)),
        ((1, 3), (100_003, 1)),
    ],
    ids=str,
)
@pytest.mark.large
def test_a_large_gradient_is_added_in_the_order_of_its_memory(rng, shape, multiples):
    grad = rng.standard_normal(np.multiply(shape, multiples), np.float32)
    expected = nk.tile_grad(grad, multiples, shape)
    np.testing.assert_allclose(expected, sum_of_tiles(grad, multiples, shape), atol=1e-4)
    padded, flipped = np.pad(grad, 1)[(slice(1, -1),) * grad.ndim], grad[::-1].copy()[::-1]
    for view in (grad, padded, flipped):
        for axes in itertools.permutations(range(grad.ndim)):
            out = Guarded(np.ones_like(expected.transpose(axes)), "stepped")
            turned = view.transpose(axes), [multiples[n] for n in axes], out.array.shape
            nk.tile_grad(*turned, out=out.array)
            assert out.array.tobytes() == expected.transpose(axes).tobytes()
            out.assert_intact()


@pytest.mark.parametrize("dtype", ["f4", "c8", ">f8", np.longdouble])
def test_gradients_whose_axes_are_turned_or_broadcast(rng, monkeypatch, dtype):
    monkeypatch.setattr(copying, "STAGED_BYTES", 0)  # so that a small one is read where it lies
    shape, multiples = (5, 7), (3, 4, 2)
    block = random_array(rng, (14, 3, 20), dtype).transpose(1, 2, 0)
    for kept in (np.s_[:], np.s_[:1], np.s_[:, :1], np.s_[..., :1], np.s_[::-1, ::-1]):
        grad = np.broadcast_to(block[kept], block.shape)
        assert_same(nk.tile_grad(grad, multiples, shape), sum_of_tiles(grad, multiples, shape))


def test_a_small_gradient_has_the_same_bits_in_any_layout(rng):
    grad = rng.standard_normal((90, 40))
    results = [nk.tile_grad(laid_out(grad, way), (30, 8), (3, 5)) for way in LAYOUTS]
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2**-22), ("f8", 1e-13)])
@pytest.mark.large
def test_tens_of_millions_of_terms(width, dtype, tolerance):
    grad = np.full(30_000_000, 0.1, dtype)
    total = nk.tile_grad(grad, len(grad) // width, width).astype(float)
    np.testing.assert_allclose(total, float(grad[0]) * (len(grad) // width), rtol=tolerance)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.large
def test_every_short_float_is_read_exactly(dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        assert_same(nk.tile_grad(values, 1, values.shape).astype("f4"), values.astype("f4"))
    assert nk.tile_grad(np.ones(4096, dtype), 4096, ()) == 4096


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ">f2"])
@pytest.mark.large
def test_sums_of_short_floats_are_rounded_as_numpy_rounds(rng, dtype):
    pairs = random_bits(rng, (2, 200_000), dtype)
    with np.errstate(all="ignore"):
        expected = (pairs[0].astype("f4") + pairs[1].astype("f4")).astype(dtype).astype("f4")
        assert_same(nk.tile_grad(pairs, (2, 1), (200_000,)).astype("f4"), expected)


def test_nan_and_infinity_stay_in_their_own_sums():
    grad = np.ones((1000, 3), np.float32)
    grad[5, 0], grad[999, 1] = math.nan, math.inf
    assert_same(nk.tile_grad(grad, (1000, 1), (1, 3)), np.float32([[math.nan, math.inf, 1000]]))


def test_a_multiple_of_zero():
    assert nk.tile([1.0, 2.0], [0]).shape == (0,)
    assert nk.tile_grad(np.zeros(0), [0], (2,)).tolist() == [0, 0]


def test_the_highest_rank():
    x = np.arange(4).reshape(2, *[1] * 62, 2)
    assert nk.tile_grad(nk.tile(x, 3), 3, x.shape).ravel().tolist() == [0, 3, 6, 9]


def test_overlap_is_as_if_inputs_were_copied():
    a = np.arange(6)
    assert nk.tile(a[2:0:-1], 3, out=a).tolist() == [2, 1] * 3
    a = np.arange(20_000)
    assert_same(nk.tile_grad(a, 2, 10_000, out=a[10_000:][::-1]), np.arange(10_000) * 2 + 10_000)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nk.tile([1], [2, -1]), ValueError, r"multiples = \(2, -1\) has a negative"),
        (lambda: nk.tile([1], 1.5), TypeError, "multiples must be an integer, not 1.5"),
        (lambda: nk.tile([1], [True]), TypeError, "multiples must be an integer, not True"),
        (lambda: nk.tile([1], [2**40] * 2), ValueError, "too large to address"),
        (lambda: nk.tile([1], 2, out=np.zeros(3, int)), ValueError, r"out has shape \(3,\)"),
        (lambda: nk.tile_grad([1] * 5, 2, 3), ValueError, r"grad has shape \(5,\).* to \(6,\)"),
        (lambda: nk.tile_grad([True], 1, 1), TypeError, "grad must hold.*bool"),
    ],
)
def test_refuses(call, error, message):
    with pytest.raises(error, match=message):
        call()
