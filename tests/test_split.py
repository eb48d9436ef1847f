import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.exceptions import AxisError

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

layouts = st.sampled_from(LAYOUTS)
others = st.lists(st.sampled_from([2, 1, 3, 7, 0]), max_size=2).map(tuple)


def check_both(before, sizes, after, dtype, layout, out_layout):
    rng, axis = np.random.default_rng(0), len(before)
    x = laid_out(random_array(rng, (*before, sum(sizes), *after), dtype), layout)
    expected = np.split(x, np.cumsum(sizes[:-1], dtype=int), axis)
    parts = nk.split(x, sizes=sizes, axis=axis - x.ndim)
    assert type(parts) is tuple
    for part, view in zip(parts, expected, strict=True):
        assert_same(part, view)
        assert_fresh(part, x)

    mixed = [
        view if n % 3 == 1 else part
        for n, (part, view) in enumerate(zip(parts, expected, strict=True))
    ]
    whole, result = np.concatenate(mixed, axis), nk.concat(mixed, axis)
    assert_same(result, whole)
    assert_fresh(result, *mixed[:3])
    out = Guarded(np.zeros_like(whole), out_layout)
    assert nk.concat(mixed, axis, out=out.array) is out.array
    assert_same(out.array, whole)
    out.assert_intact()


@given(
    others,
    st.lists(st.integers(0, 9), min_size=1, max_size=5),
    others,
    st.sampled_from(MOVED_DTYPES),
    layouts,
    layouts,
)
def test_match_numpy(before, sizes, after, dtype, layout, out_layout):
    check_both(before, sizes, after, dtype, layout, out_layout)


@pytest.mark.parametrize(
    ("before", "sizes", "after"),
    [
        ((100_003,), [1, 1, 1, 1], ()),
        ((30_011,), [2, 0, 5, 1], ()),
        ((1_003,), [4] * 256, ()),
        ((301,), list(range(70)), ()),
        ((203,), [700, 3, 501], ()),
        ((), [1_000, 1, 37, 999], (203,)),
        ((31, 33), [9, 20, 1], (7,)),
        ((3,), [1, 2] * 4_500, ()),
    ],
    ids=lambda value: str(value)[:12],
)
@pytest.mark.parametrize(("dtype", "layout"), [("f4", "c"), ("u1", "c"), ("f8", "fortran")])
@pytest.mark.large
def test_large_arrays(before, sizes, after, dtype, layout):
    check_both(before, sizes, after, dtype, layout, "unaligned")


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize(("count", "dtype"), [(4, "f4"), (3, "u1"), (7, "i2"), (9, "f8")])
def test_single_columns_are_interleaved(rng, count, dtype):
    columns = [random_array(rng, (5_003, 1), dtype) for _ in range(count)]
    out = Guarded(np.zeros((5_003, count), dtype), "c")
    assert_same(nk.concat(columns, 1, out=out.array), np.concatenate(columns, 1))
    out.assert_intact()


def test_each_is_the_adjoint_of_the_other(rng):
    x, dy = random_array(rng, (3, 7), "f8"), [random_array(rng, (3, n), "f8") for n in (2, 5)]
    parts = nk.split(x, sizes=[2, 5], axis=1)
    assert sum(map(np.vdot, parts, dy)) == np.vdot(x, nk.concat(dy, 1))


@pytest.mark.parametrize(
    ("options", "lengths"),
    [({"num": 3}, [2, 2, 2]), ({"sizes": [1, -1, 2]}, [1, 3, 2]), ({"sizes": [6, -1]}, [6, 0])],
)
def test_equal_parts_and_the_rest(options, lengths):
    assert list(map(len, nk.split(np.arange(6), **options))) == lengths


@pytest.mark.host_only
def test_views():
    x = np.arange(24).reshape(4, 6)
    for axis, copy, is_view in (
        (0, False, True),
        (1, False, True),
        (0, None, True),
        (1, None, False),
    ):
        parts = nk.split(x, 2, axis, copy=copy)
        assert [np.shares_memory(part, x) for part in parts] == [is_view] * 2
        assert_same(nk.concat(parts, axis), x)


@pytest.mark.parametrize(
    "dtypes",
    [("i1", "u1"), ("f4", "i8"), ("f2", "c8"), ("c8", "f8"), ("?", "u8"), ("S2", "U1"), ("?", "O")],
)
def test_concat_promotes(device, dtypes):
    if device != "cpu" and "S2" in dtypes:
        pytest.skip("only the CPU casts strings")
    parts = [np.arange(3).astype(dtype) for dtype in dtypes]
    expected = np.concatenate(parts)
    assert_same(nk.concat(iter(parts)), expected)
    assert_same(nk.concat(parts, out=np.zeros_like(expected)), expected)


def test_concat_over_its_own_parts():
    a = np.arange(5)
    assert nk.concat([a[3:], a[:3]], out=a).tolist() == [3, 4, 0, 1, 2]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sizes": [5]}, ValueError, r"sizes = \(5,\) do not add up to the axis's size, 6"),
        ({"sizes": [7, -1]}, ValueError, "do not add up"),
        ({"sizes": []}, ValueError, "do not add up"),
        ({"sizes": [-1, -1]}, ValueError, "may hold one -1"),
        ({"sizes": [8, -2]}, ValueError, "no other negative"),
        ({"num": 4}, ValueError, "num = 4 must be a positive divisor of the axis's size, 6"),
        ({"num": 0}, ValueError, "num = 0 must be a positive divisor"),
        ({"num": [2, 4]}, TypeError, r"not \[2, 4\].*sizes="),
        ({"num": 2.0}, TypeError, "num must be an integer, not 2.0"),
        ({}, TypeError, "either num or sizes"),
        ({"num": 1, "sizes": [6]}, TypeError, "either num or sizes"),
        ({"num": 2, "axis": 1}, AxisError, "axis 1 is out of bounds"),
        ({"num": 2, "copy": "no"}, TypeError, "copy must be True or False, not 'no'"),
        ({"num": 10**12, "x": []}, ValueError, "too many parts"),
    ],
)
def test_split_refuses(options, error, message):
    with pytest.raises(error, match=message):
        nk.split(**{"x": np.arange(6), **options})


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ([], ValueError, "arrays is empty"),
        (5, TypeError, "arrays must be a sequence of arrays, not int"),
        ([1, 2], AxisError, "dimension 0"),
        ([np.ones((1, 2)), np.ones((0, 3))], ValueError, r"arrays\[1\] has shape \(0, 3\)"),
        ([np.ones((1, 2)), np.ones(2)], ValueError, r"arrays\[1\] has shape \(2,\)"),
        ([np.ones(1), np.zeros(1, "M8[s]")], TypeError, "no common dtype: float64, datetime64"),
        ([np.broadcast_to(False, 2**62)] * 2, ValueError, "too large to address"),
    ],
)
def test_concat_refuses(arrays, error, message):
    with pytest.raises(error, match=message):
        nk.concat(arrays)


def ragged(rng, row_shape, dtype, longest=5):
    return [random_array(rng, (n, *row_shape), dtype) for n in rng.integers(longest, size=40)]


@pytest.mark.host_only
@pytest.mark.parametrize("dtype", MOVED_DTYPES, ids=str)
@pytest.mark.parametrize("row_shape", [(), (3,), (2, 0), (1, 7)])
def test_many_parts_end_to_end(rng, row_shape, dtype):
    parts = ragged(rng, row_shape, dtype)
    for axis in (0, -1 - len(row_shape)):
        assert_same(whole := nk.concat(parts, axis), np.concatenate(parts))
        assert_fresh(whole, *parts)


@pytest.mark.host_only
@pytest.mark.parametrize("at", [0, 17, 39])
def test_one_unlike_part_among_many(rng, at):
    parts, plain = ragged(rng, (3,), "f4"), random_array(rng, (4, 3), "f4")
    unlike = plain.T.copy().T, plain[::-1], plain.astype("i4"), plain.astype(">f4"), plain.tolist()
    for part in unlike:
        parts[at] = part
        assert_same(nk.concat(parts), np.concatenate(parts))
    for part in plain.ravel(), plain.reshape(3, 4), plain[..., None], np.float32(1), None:
        parts[at] = part
        with pytest.raises((ValueError, AxisError), match=r"arrays\[|axis 0"):
            nk.concat(parts)
    parts[at] = np.ma.array(plain)
    with pytest.raises(TypeError, match=rf"arrays\[{at}\] is a masked array"):
        nk.concat(parts)


@pytest.mark.host_only
def test_threads_share_many_parts(rng, on_each_thread_count):
    parts = ragged(rng, (5,), "i2", longest=300)
    for whole in on_each_thread_count(lambda: nk.concat(parts)):
        assert_same(whole, np.concatenate(parts))
