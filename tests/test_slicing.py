import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices
from numpy.lib.stride_tricks import as_strided

import numbakit as nk
from tests.arrays import (
    LAYOUTS,
    MOVED_DTYPES,
    Guarded,
    assert_fresh,
    assert_same,
    laid_out,
    random_array,
)

pytestmark = pytest.mark.usefixtures("device")

S = np.s_
layouts = st.sampled_from(LAYOUTS)
shapes_and_keys = array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=6).flatmap(
    lambda shape: st.tuples(st.just(shape), basic_indices(shape, allow_newaxis=True))
)


def check_all_three(shape, key, dtype, layout, out_layout):
    rng, whole_key = np.random.default_rng(0), np.index_exp[key]
    whole_key += () if ... in whole_key else (...,)
    x = laid_out(random_array(rng, shape, dtype), layout)
    part = x[whole_key]
    result = nk.strided_slice(x, key)
    assert_same(result, part)
    assert_fresh(result, x)
    out = Guarded(np.zeros_like(part), out_layout)
    assert nk.strided_slice(x, key, out=out.array) is out.array
    assert_same(out.array, part)
    out.assert_intact()

    value = laid_out(random_array(rng, part.shape, dtype), layout)
    target, assigned, gradient = Guarded(x, out_layout), x.copy(), np.zeros(shape, dtype)
    assigned[whole_key] = gradient[whole_key] = value
    assert nk.strided_slice_assign(target.array, key, value) is target.array
    assert_same(target.array, assigned)
    assert_same(nk.strided_slice_grad(value, key, shape), gradient)
    assert nk.strided_slice_grad(value, key, shape, out=target.array) is target.array
    assert_same(target.array, gradient)
    target.assert_intact()


@given(shapes_and_keys, st.sampled_from(MOVED_DTYPES), layouts, layouts)
def test_match_numpy(shape_and_key, dtype, layout, out_layout):
    check_all_three(*shape_and_key, dtype, layout, out_layout)


@given(basic_indices((23, 47, 61), allow_newaxis=True), layouts, layouts)
@pytest.mark.large
def test_large_arrays(key, layout, out_layout):
    check_all_three((23, 47, 61), key, "f8", layout, out_layout)


@pytest.mark.parametrize("key", [S[::2, ::2, ::2], S[..., -1], S[1:-1, 5:, 1:], S[-2::-7, None, 3]])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
@pytest.mark.large
def test_gradients_that_are_zeroed_around(key, dtype):
    check_all_three((601, 603, 3), key, dtype, "c", "c")


@given(shapes_and_keys)
def test_the_gradient_is_the_adjoint(shape_and_key):
    (shape, key), rng = shape_and_key, np.random.default_rng(0)
    x = random_array(rng, shape, "f8")
    y = nk.strided_slice(x, key)
    dy = random_array(rng, y.shape, "f8")
    assert np.vdot(y, dy) == np.vdot(x, nk.strided_slice_grad(dy, key, shape))


@pytest.mark.large
def test_rank_20_and_the_highest_rank(rng):
    x = random_array(rng, (2,) * 20, "i1")
    key = S[::-1, :] * 10
    assert_same(nk.strided_slice(x, key), x[key])
    x = x[(0,) * 18].reshape(2, *[1] * 62, 2)
    assert_same(nk.strided_slice(x, S[::-1]), x[::-1])


def test_values_broadcast_and_are_cast():
    x = np.zeros((2, 3), np.uint8)
    nk.strided_slice_assign(x, 0, 7)
    nk.strided_slice_assign(x, S[:, 1:], np.uint16([[[[1], [2]]]]))
    assert x.tolist() == [[7, 1, 1], [0, 2, 2]]


@pytest.mark.large
def test_a_large_value_is_cast_even_over_itself():
    x = np.arange(400_000, dtype=np.int32)
    expected = x.view(np.uint32)[::-1].astype(np.int32)
    assert_same(nk.strided_slice_assign(x, ..., x.view(np.uint32)[::-1]), expected)


def test_numpy_integers_and_huge_bounds_in_a_key():
    x = np.arange(6).reshape(2, 3)
    assert nk.strided_slice(x, (np.int8(1), np.array(-1))) == 5
    assert nk.strided_slice(x, S[-(10**30) : 10**30, :: 2**62]).tolist() == [[0], [3]]


def test_overlap_is_as_if_inputs_were_copied():
    a = np.arange(12).reshape(2, 6)
    assert nk.strided_slice_assign(a, S[1, 2:6], a[1, 1:5])[1].tolist() == [6, 7, 7, 8, 9, 10]
    a = np.arange(100_000)
    assert_same(nk.strided_slice(a, S[::-1], out=a), np.arange(100_000)[::-1])
    a = np.arange(1, 5)
    assert nk.strided_slice_grad(a[:2], S[1::2], 4, out=a).tolist() == [0, 1, 0, 2]


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (S[::0], ValueError, r"key \[::0\] on shape \(2, 3\): slice step cannot be zero"),
        (S[..., 0, ...], IndexError, r"key \[\.\.\., 0, \.\.\.\].*single ellipsis"),
        (S[0, 3], IndexError, r"key \[0, 3\] on shape \(2, 3\): index 3 is out of bounds"),
        (2**70, IndexError, r"key \[1180591620717411303424\]"),
        (S[0, 0, 0], IndexError, "too many indices"),
        (S[0.5:], TypeError, r"key \[0.5:\]"),
        ([0, 1], TypeError, r"key holds \[0, 1\].*use gather"),
        (S[:, np.array([0])], IndexError, r"key holds array\(\[0\]\)"),
        (True, TypeError, "key holds True"),
        (1.0, TypeError, "key holds 1.0"),
    ],
)
def test_bad_keys(key, error, message):
    x = np.ones((2, 3))
    for call in (
        lambda: nk.strided_slice(x, key),
        lambda: nk.strided_slice_assign(x, key, 0),
        lambda: nk.strided_slice_grad(0.0, key, x.shape, out=x),
    ):
        with pytest.raises(error, match=message):
            call()
        assert x.all()


def test_bad_values_and_targets():
    x = np.ones((2, 3), np.int32)
    with pytest.raises(ValueError, match=r"value of shape \(3, 2\) does not broadcast to \(2, 3\)"):
        nk.strided_slice_assign(x, ..., 0 * x.T)
    with pytest.raises(TypeError, match="value of dtype float64 cannot be cast to int32"):
        nk.strided_slice_assign(x, 0, 0.5)
    with pytest.raises(ValueError, match=r"grad has shape \(1,\), but key selects \(3,\)"):
        nk.strided_slice_grad(x[0, :1], 0, x.shape, out=x)
    with pytest.raises(ValueError, match="x overlaps itself"):
        nk.strided_slice_assign(as_strided(x, (2, 3), (4, 4)), ..., 0)
    with pytest.raises(ValueError, match="too large to address"):
        nk.strided_slice_grad(0.0, (0, 0), (2**40, 2**40))
    assert x.all()


@pytest.mark.host_only
def test_targets_that_cannot_be_written():
    with pytest.raises(ValueError, match="x is read-only"):
        nk.strided_slice_assign(np.broadcast_to(1, 3), 0, 0)
    with pytest.raises(TypeError, match="x is written in place"):
        nk.strided_slice_assign([1], 0, 0)


def test_open_ended_reversal():
    x = np.arange(6)
    assert nk.strided_slice(x, nk.slice_key([3], [0], [-1], end_mask=1)).tolist() == [3, 2, 1, 0]
    assert nk.strided_slice(x, nk.slice_key([3], [-1], [-1])).tolist() == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strides": [1, 0]}, r"strides\[1\] must not be zero"),
        ({"strides": [-1, 1], "shrink_axis_mask": 1}, r"strides\[0\] = -1 must be positive"),
        ({"ellipsis_mask": 0b1001}, "ellipsis_mask = 0b1001 asks for more than one"),
        ({"end": [1]}, r"end = \(1,\).*differ in length"),
        ({"end_mask": -1}, "end_mask = -1 must not be negative"),
    ],
)
@pytest.mark.host_only
def test_bad_specs(changes, message):
    with pytest.raises(ValueError, match=message):
        nk.slice_key(**{"begin": [0, 0], "end": [1, 1], **changes})


@pytest.mark.host_only
def test_masks_match_tensorflow(tf, rng):
    valid = 0
    for _ in range(1000):
        shape, length = tuple(rng.integers(5, size=rng.integers(5))), rng.integers(5)
        x, (begin, end) = rng.random(shape), rng.integers(-5, 6, (2, length))
        spec = {
            "begin": begin,
            "end": end,
            "strides": rng.choice([-2, -1, 0, 1, 1, 1, 2, 3], length),
        }
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis"):
            spec[f"{name}_mask"] = int(rng.integers(32) & rng.integers(32) & rng.choice([31, 2]))
        try:
            expected = np.asarray(tf.raw_ops.StridedSlice(input=x, **spec))
        except (tf.errors.InvalidArgumentError, ValueError):
            with pytest.raises((ValueError, IndexError)):
                nk.strided_slice(x, nk.slice_key(**spec))
            continue
        key, valid = nk.slice_key(**spec), valid + 1
        assert_same(nk.strided_slice(x, key), expected)
        gradient = tf.raw_ops.StridedSliceGrad(shape=np.int64(shape), dy=expected, **spec)
        assert_same(nk.strided_slice_grad(expected, key, shape), np.asarray(gradient))
    assert valid > 300
