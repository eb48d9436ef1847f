"""gather, gather_grad and scatter_add against plain NumPy."""

import itertools
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakit as nk
from tests.arrays import (
    LAYOUTS,
    MOVED_DTYPES,
    SUMMED_DTYPES,
    Guarded,
    assert_fresh,
    assert_near,
    assert_same,
    laid_out,
    peak_bytes,
    random_array,
    random_bits,
)

pytestmark = pytest.mark.usefixtures("device")

MODES = ["raise", "strict", "fill", "clip", "wrap"]
INDEX_DTYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i2", ">u8"]


class Case(NamedTuple):
    shape: tuple
    indices: np.ndarray
    axis: int
    batch_dims: int = 0
    mode: str = "raise"

    @property
    def options(self):
        return {"axis": self.axis, "batch_dims": self.batch_dims, "mode": self.mode}

    def sources(self):
        """For each element of the result, its flat position in the table, or -1."""
        shape, indices, axis, batch, mode = self
        size, rows = shape[axis], indices.astype(object)
        if mode == "clip":
            rows = np.clip(rows, 0, size - 1)
        elif mode == "fill":
            rows = np.where((rows >= 0) & (rows < size), rows, size)
        elif indices.size:
            rows = rows % size
        rows = np.asarray(rows, np.int64)
        padding = [(0, n == axis) for n in range(len(shape))]
        numbers = np.pad(np.arange(math.prod(shape)).reshape(shape), padding, constant_values=-1)
        result = np.empty(shape[:axis] + rows.shape[batch:] + shape[axis + 1 :], np.int64)
        for entry in np.ndindex(shape[:batch]):
            result[entry] = numbers[entry].take(rows[entry], axis - batch)
        return result

    def gathered(self, table):
        padded = np.concatenate([table.ravel(), np.zeros(1, table.dtype)], dtype=table.dtype)
        return padded[self.sources(), ...]

    def scattered(self, table, rows):
        wide = np.complex128 if table.dtype.kind == "c" else np.float64
        wide = np.int64 if table.dtype.kind in "iu" else wide
        sums = np.append(table.astype(wide), 0)
        np.add.at(sums, self.sources().ravel(), rows.astype(wide).ravel())
        return sums[:-1].reshape(self.shape).astype(table.dtype)


def random_case(rng, shape, index_shape, axis, batch_dims=0, mode="raise", dtype="i8", layout="c"):
    size, limits = shape[axis], np.iinfo(dtype)
    low, high = {"raise": (-size, size), "strict": (0, size)}.get(mode, (-size - 3, 2 * size + 3))
    indices = rng.integers(max(low, limits.min), min(high, limits.max + 1), index_shape)
    indices = np.asarray(indices).astype(dtype)
    if mode not in ("raise", "strict") and indices.size > 2:
        indices.flat[0], indices.flat[1] = limits.min, limits.max
    return Case(shape, laid_out(indices, layout), axis, batch_dims, mode)


@st.composite
def cases(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))

    def sizes(most):
        return tuple(map(int, rng.choice([0, 1, 2, 2, 3, 3, 5, 9, 9, 17], rng.integers(most + 1))))

    batch, before, after, lookups = sizes(2)[:1] + sizes(1), sizes(1), sizes(2), sizes(2)
    shape = (*batch, *before, int(rng.integers(1, 9)), *after)
    axis = len(batch) + len(before)
    choices = (rng.choice(options) for options in (MODES, INDEX_DTYPES, LAYOUTS))
    return rng, random_case(rng, shape, batch + lookups, axis, len(batch), *map(str, choices))


def check_gather(case, table, out_layout):
    expected = case.gathered(table)
    result = nk.gather(table, case.indices, **case.options)
    assert_same(result, expected)
    assert_fresh(result, table)
    out = Guarded(np.ones_like(expected), out_layout)
    assert nk.gather(table, case.indices, **case.options, out=out.array) is out.array
    assert_same(out.array, expected)
    out.assert_intact()


def check_sums(rng, case, dtype, rows_layout, table_layout):
    rows = laid_out(random_array(rng, case.sources().shape, dtype), rows_layout)
    start = random_array(rng, case.shape, dtype)
    gradient = case.scattered(np.zeros_like(start), rows)
    result = nk.gather_grad(rows, case.indices, case.shape, **case.options)
    assert_same(result, gradient)
    assert_fresh(result, rows)

    table = Guarded(start, table_layout)
    assert nk.scatter_add(table.array, case.indices, rows, **case.options) is table.array
    assert_same(table.array, case.scattered(start, rows))
    nk.gather_grad(rows, case.indices, case.shape, **case.options, out=table.array)
    assert_same(table.array, gradient)
    table.assert_intact()


layouts = st.sampled_from(LAYOUTS)


@given(cases(), st.sampled_from(MOVED_DTYPES), layouts, layouts)
def test_gather_matches_numpy(drawn, dtype, layout, out_layout):
    rng, case = drawn
    check_gather(case, laid_out(random_array(rng, case.shape, dtype), layout), out_layout)


@given(cases(), st.sampled_from(SUMMED_DTYPES), layouts, layouts)
@pytest.mark.not_on_sycl
def test_sums_match_numpy(drawn, dtype, rows_layout, table_layout):
    check_sums(*drawn, dtype, rows_layout, table_layout)


@pytest.mark.large
def test_every_row_width(rng):
    for width in [*range(1, 140), 255, 256, 257, 2047, 2048, 2049, 5000]:
        case = random_case(rng, (7, width), (11,), 0, mode="fill")
        check_gather(case, random_bits(rng, case.shape, "u1"), "c")
        check_sums(rng, case, "i1", "c", "c")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("count", "rows"), [(3, 101), (8, 40), (21, 19), (300, 1)])
@pytest.mark.large
@pytest.mark.slow
def test_narrow_columns(rng, count, rows, mode):
    for width in range(1, 18):
        case = random_case(rng, (rows, 70, width), (count,), 1, mode=mode)
        case.indices[: count // 2] = rng.integers(70, size=count // 2)  # so that a taker begins
        check_gather(case, random_bits(rng, case.shape, "u1"), "c")
        if width <= 4:
            check_sums(rng, case, "f4", "c", "c")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.host_only
def test_evenly_spaced_columns(rng, mode):
    table = random_bits(rng, (5, 4, 2), "u2")
    for first, step, count in itertools.product(range(-5, 6), range(-3, 4), (1, 2, 3)):
        columns = first + step * np.arange(count)
        if mode in ("raise", "strict") and not set(columns) <= set(
            range(-4 * (mode == "raise"), 4)
        ):
            with pytest.raises(IndexError):
                nk.gather(table, columns, 1, mode=mode)
        else:
            expected = Case(table.shape, columns, 1, 0, mode).gathered(table)
            assert_same(nk.gather(table, columns, 1, mode=mode), expected)


@pytest.mark.parametrize("mode", ["raise", "fill"])
@pytest.mark.parametrize("count", [0, 127, 128, 129, 3000])
@pytest.mark.large
@pytest.mark.not_on_sycl
def test_few_rows_of_a_large_float16_table(rng, mode, count):
    check_sums(rng, random_case(rng, (2, 4001, 9), (count,), 1, mode=mode), "f2", "c", "c")


# Each reaches another way to share out the work: shape, index shape, axis, batch_dims.
LARGE = [
    ((70_001,), (50_003,), 0, 0),
    ((13,), (150_001,), 0, 0),
    ((30, 33), (9_001,), 0, 0),
    ((40_009, 19), (57, 203), 0, 0),
    ((9, 70_001), (5,), 0, 0),
    ((50, 1_500), (150,), 0, 0),
    ((301, 1_003), (1_100,), 1, 0),
    ((30_011, 11), (3,), 1, 0),
    ((2_003, 97), (2_003, 31), 1, 1),
    ((7, 45, 301, 3), (7, 211), 2, 1),
]


@pytest.mark.parametrize("sizes", LARGE, ids=str)
@pytest.mark.parametrize(
    ("mode", "layout"), [("strict", "c"), ("fill", "fortran"), ("raise", "reversed")]
)
@pytest.mark.large
def test_large_inputs(rng, sizes, mode, layout):
    case = random_case(rng, *sizes, mode)
    check_gather(case, laid_out(random_bits(rng, case.shape, "u4"), layout), "c")
    check_sums(rng, case, "f4", "c", layout)


@pytest.mark.parametrize("sizes", LARGE, ids=str)
@pytest.mark.large
@pytest.mark.not_on_sycl
def test_float_sums_keep_their_bits(rng, sizes, on_each_thread_count):
    case = random_case(rng, *sizes)
    rows = rng.standard_normal(case.sources().shape, np.float32)
    one, many = on_each_thread_count(
        lambda: nk.gather_grad(rows, case.indices, case.shape, **case.options),
        may_be_shared=sizes != LARGE[0],  # too few single items to repay copies of the table
    )
    assert one.tobytes() == many.tobytes()
    assert_near(one, case.scattered(np.zeros(case.shape), rows), 1e-5)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("size", [1, 10_000])
@pytest.mark.large
def test_short_floats_accumulate_in_float32(dtype, size):
    assert nk.gather_grad(np.ones(4096, dtype), np.zeros(4096, int), size)[0] == 4096


def test_default_and_negative_axes(rng):
    table, indices = rng.random((3, 4, 5)), rng.integers(4, size=(3, 2))
    expected = Case(table.shape, indices, 1, 1).gathered(table)
    assert_same(nk.gather(table, indices, batch_dims=1), expected)
    assert_same(nk.gather(table, indices, -2, batch_dims=-1), expected)
    assert_same(nk.gather(table, 2, np.int8(-1)), table[..., 2])


def test_the_highest_rank(rng):
    table = rng.random((2, *[1] * 61, 3, 2))
    assert_same(nk.gather(table, [2, 0], 62), table.take([2, 0], 62))
    assert_same(nk.gather_grad(table, [2, 1, 0], table.shape, 62), table[..., ::-1, :])


def test_broadcast_and_read_only_inputs():
    table, indices = np.broadcast_to(np.arange(3), (4, 3)), np.broadcast_to([2], (5,))
    assert_same(nk.gather(table, indices, 1), np.full((4, 5), 2))
    assert nk.scatter_add(np.zeros((3, 2)), indices, [1, 2]).tolist() == [[0, 0], [0, 0], [5, 10]]


@pytest.mark.host_only
def test_a_strided_table_is_not_copied():
    table = np.zeros((2000, 2000), np.float32).T[::2]
    assert peak_bytes(lambda: nk.gather(table, [5, 1])) < 50_000


@pytest.mark.large
@pytest.mark.not_on_sycl
def test_offsets_past_32_bits():
    table = np.zeros((32770, 65536), np.uint8)
    table[-1, -1] = 7
    assert nk.gather(table, np.array([32769], np.int32))[0, -1] == 7
    nk.scatter_add(table.reshape(-1), [table.size - 1], 2)
    assert nk.gather(table, [-1], axis=1)[-1, 0] == 9


def test_narrow_unsigned_indices():
    assert nk.gather(np.arange(250), np.uint8([127, 128, 249])).tolist() == [127, 128, 249]


def test_negative_indices_in_a_scatter():
    indices = np.array([-1, 0, -1])
    assert nk.scatter_add(np.zeros(4), indices, [1, 2, 4]).tolist() == [2, 0, 0, 5]
    assert indices.tolist() == [-1, 0, -1]


@pytest.mark.parametrize("mode", MODES)
def test_an_empty_axis(mode):
    table = np.ones((0, 3))
    assert nk.gather(table, [], mode=mode).shape == (0, 3)
    if mode == "fill":
        assert nk.gather(table, [0], mode=mode).tolist() == [[0, 0, 0]]
    else:
        with pytest.raises(IndexError, match=r"indices\[0\] = 0 is not in \[0, 0\)"):
            nk.gather(table, [0], mode=mode)


def test_gradient_with_an_axis_past_the_batch():
    gradient = nk.gather_grad([[1, 2, 3], [4, 5, 6]], [1, 0], (2, 3, 2), 2, batch_dims=1)
    assert gradient.tolist() == [[[0, 1], [0, 2], [0, 3]], [[4, 0], [5, 0], [6, 0]]]


def test_swapped_bytes():
    assert nk.gather(np.array([1, 256], ">i4"), np.array([1, 0], ">i8")).tolist() == [256, 1]


def test_overlap_is_as_if_inputs_were_copied():
    order = [2, 0, 3, 1]
    a = np.array(order)
    assert nk.gather(a, [3, 2, 1, 0], out=a).tolist() == [1, 3, 0, 2]
    a = np.array(order)
    assert nk.gather([10, 11, 12, 13], a[::-1], out=a).tolist() == [11, 13, 10, 12]
    a = np.array(order)
    assert nk.scatter_add(a, a, a).tolist() == [2, 1, 5, 4]
    a = np.array(order)
    assert nk.gather_grad(a, a, 4, out=a).tolist() == [0, 1, 2, 3]


@pytest.mark.host_only
def test_memory_maps(tmp_path):
    table = np.memmap(tmp_path / "table", np.float32, "w+", shape=(3, 2))
    assert nk.scatter_add(table, [1], 5) is table
    assert_same(nk.gather(table, [1]), np.float32([[5, 5]]))


@pytest.mark.host_only
def test_torch_tensors(torch):
    table = torch.arange(6.0).reshape(3, 2)
    assert_same(nk.gather(table, torch.tensor([2])), np.float32([[4, 5]]))
    assert nk.scatter_add(table, [0], 1) is table
    assert table[0].tolist() == [1, 2]
    assert nk.gather(table.bfloat16(), [2]).dtype == ml_dtypes.bfloat16
    assert nk.gather(torch.tensor([1j]).conj(), 0) == -1j
    with pytest.raises(TypeError, match="target is a tensor that NumPy cannot read"):
        nk.scatter_add(torch.tensor([1j]).conj(), 0, 1)
    with pytest.raises(TypeError, match=r"params holds.*detach"):
        nk.gather([torch.ones(2, requires_grad=True)], [0])
    with pytest.raises(TypeError, match=r"params\.detach\(\)"):
        nk.gather(table.requires_grad_(), [0])


@given(drawn=cases())
@pytest.mark.host_only
def test_gather_matches_tensorflow(tf, drawn):
    rng, case = drawn
    table = random_array(rng, case.shape, "f4")
    indices = rng.integers(case.shape[case.axis], size=case.indices.shape)
    expected = tf.raw_ops.GatherV2(
        params=table, indices=indices, axis=case.axis, batch_dims=case.batch_dims
    )
    result = nk.gather(table, indices, case.axis, batch_dims=case.batch_dims, mode="strict")
    assert_same(result, np.asarray(expected))
