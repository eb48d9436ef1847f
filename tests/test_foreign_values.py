"""Arguments that are not NumPy arrays: tensors, Python's numbers, tuples, columns, sparse data."""

import numpy as np
import pytest
import scipy.sparse

import numbakit as nk
from tests.arrays import assert_same
from tests.compiled import agreed_in_place, assert_refused
from tests.conftest import peer

ONES = np.ones((2, 2), np.float32)
WRITES = {
    "gather": lambda x: nk.gather(ONES, [1, 0], out=x),
    "gather_grad": lambda x: nk.gather_grad(ONES, [1, 0], (2, 2), out=x),
    "scatter_add": lambda x: nk.scatter_add(x, [0], 5.0),
    "strided_slice": lambda x: nk.strided_slice(ONES, ..., out=x),
    "strided_slice_grad": lambda x: nk.strided_slice_grad(ONES[0], 0, (2, 2), out=x),
    "strided_slice_assign": lambda x: nk.strided_slice_assign(x, 0, 5),
    "tile": lambda x: nk.tile(ONES[0], (2, 1), out=x),
    "tile_grad": lambda x: nk.tile_grad(ONES, 1, (2, 2), out=x),
    "concat": lambda x: nk.concat([ONES[:1], ONES[1:]], out=x),
    "gemm": lambda x: nk.gemm(ONES, ONES, out=x),
}


@pytest.mark.parametrize("through", [lambda x: x, lambda x: x.detach().T], ids=["itself", "view"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_autograd_sees_a_write(torch, write, through):
    w, x = torch.ones(2, 2, requires_grad=True), torch.zeros(2, 2)
    loss = (w * x).sum()
    write(through(x))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autograd_sees_a_large_cast(torch):
    x = torch.zeros(400_000)
    nk.strided_slice_assign(x, ..., np.ones(400_000))
    assert (x._version, x.min()) == (1, 1)


def test_autograd_ignores_reads_and_refused_writes(torch):
    w, x = torch.ones(2, 2, requires_grad=True), torch.full((2, 2), 3.0)
    loss = (w * x).sum()
    nk.gather(x, [0], out=torch.empty(1, 2))
    with pytest.raises(IndexError):
        nk.scatter_add(x, [2], 1.0)
    with pytest.raises(ValueError, match="does not broadcast"):
        nk.strided_slice_assign(x, 0, [1, 2, 3])
    loss.backward()
    assert w.grad.tolist() == [[3, 3], [3, 3]]


def test_an_inference_tensor_can_be_written(torch):
    with torch.inference_mode():
        assert nk.scatter_add(torch.zeros(2), [1], 5.0).tolist() == [0, 5]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("u1", (124, 116, 104)),
        ("u2", [[0], [65535]]),
        ("u4", range(3)),
        ("i1", [-128, True, 127]),
        ("u8", [2**64 - 1, 2**60 + 1, 0]),
        ("f8", [2**70, 1, -1]),
    ],
)
def test_python_integers_are_written_as_numpy_writes_them(dtype, value):
    expected = np.zeros((2, 3), dtype)
    expected[...] = value
    assert_same(nk.strided_slice_assign(np.zeros((2, 3), dtype), ..., value), expected)
    assert_same(nk.scatter_add(np.zeros((2, 3), dtype), [0, 1], value), expected)


@pytest.mark.parametrize(
    ("dtype", "value", "culprit"),
    [
        ("i1", [300, 1], 300),
        ("u1", (1, -1), -1),
        ("i4", [[2**31, 0]], 2**31),
        ("i8", [2**63, 1], 2**63),
        ("i8", [2**63, -1], 2**63),
        ("u8", [1, 2**64], 2**64),
        ("f8", [1, 2**2000], 2**2000),
    ],
    ids=lambda value: str(value)[:12],
)
def test_python_integers_that_do_not_fit(dtype, value, culprit):
    x = np.zeros((1, 2), dtype)
    with pytest.raises(ValueError, match=f"^value = {culprit} does not fit {x.dtype}$"):
        nk.strided_slice_assign(x, ..., value)
    with pytest.raises(ValueError, match=f"^updates = {culprit} does not fit {x.dtype}$"):
        nk.scatter_add(x, [0], value)
    assert not x.any()


def test_a_long_list_is_checked_too():
    x = np.zeros(300_000, np.int32)
    with pytest.raises(ValueError, match="value = 4294967296 does not fit int32"):
        nk.strided_slice_assign(x, ..., [1] * 299_999 + [2**32])
    with pytest.raises(TypeError, match="value of dtype float64 cannot be cast to int32"):
        nk.strided_slice_assign(x, np.s_[:2], [1, 2.0])
    assert not x.any()


@pytest.mark.slow
def test_python_integers_inside_njit():
    x = np.zeros((2, 3), np.uint8)
    colour = agreed_in_place(lambda x: nk.strided_slice_assign(x, 0, (124, 116, 104)), x, "c")
    assert colour.tolist() == [[124, 116, 104], [0, 0, 0]]
    for assign in (
        lambda x, n: nk.strided_slice_assign(x, 0, (1, n, 2)),
        lambda x, n: nk.strided_slice_assign(x, 0, [1, n, 2]),
    ):
        assert_refused(ValueError, "value = 300 does not fit int8", assign, x.view("i1"), 300)


LOOKUPS = {
    "gather": lambda x, at: nk.gather(x, at),
    "gather along an axis": lambda x, at: nk.gather(x, at, 1),
    "gather_grad": lambda x, at: nk.gather_grad(x, at, (2, 2)),
    "scatter": lambda x, at: nk.scatter(x, at, 0),
    "scatter_add": lambda x, at: nk.scatter_add(x, at, 1),
    "gather_reduce": lambda x, at: nk.gather_reduce(x, at),
    "gather_reduce_grad": lambda x, at: nk.gather_reduce_grad(x, x, at),
}
ROW = np.array([1, 0])


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize(
    ("indices", "axes"),
    [((ROW, ROW), "0, 1"), (((0, 1), (1, 1)), "0, 1"), ((1, ROW), "0, 1"), ((ROW,), "0,")],
    ids=["arrays", "tuples", "mixed", "one"],
)
def test_a_tuple_of_index_arrays_needs_as_many_axes(name, indices, axes):
    both_spellings = rf"axis=\({axes}\).* np\.stack\(indices\)"
    assert_refused(TypeError, both_spellings, LOOKUPS[name], ONES.copy(), indices)


def test_a_tuple_of_index_lists_needs_as_many_axes():
    assert_refused(TypeError, "np.stack", lambda x: nk.gather(x, ([0, 1], [1, 1])), ONES)


@pytest.mark.parametrize("indices", [(2, 0), (np.int64(2), np.array(0)), [[2, 0]], [ROW * 2]])
def test_other_sequences_index_one_axis(indices):
    assert nk.gather([5, 6, 7], indices).ravel().tolist() == [7, 5]
    assert nk.gather_reduce([5, 6, 7], indices).item() == 12


def test_columns_that_numpy_would_round():
    pd, big = peer("pandas"), 2**60 + 1
    column = pd.Series([big, None], dtype="Int64")
    for value in (
        column,
        column.array,
        column.astype("UInt64"),
        pd.Categorical([big, None]),
        pd.DataFrame({"id": [big, 1], "score": [0.5, 1.5]}),
    ):
        with pytest.raises(TypeError, match=rf"params holds {big}.*missing values.*fillna"):
            nk.gather(value, [0])
    assert nk.gather(column.fillna(0), [0]).tolist() == [big]
    assert nk.gather(column.astype(object).to_numpy(), [0]).tolist() == [big]
    for exact in (pd.Series([3, None], dtype="Int64"), pd.Series([1e300, None], dtype="Float64")):
        assert nk.gather(exact, [0]).tolist() == [exact[0]]


def test_missing_indices():
    indices = peer("pandas").Series([1, None], dtype="Int64")
    with pytest.raises(TypeError, match=r"missing values.*indices\.fillna\(-1\), with mode='fill'"):
        nk.gather([5, 6], indices)
    assert nk.gather([5, 6], indices.fillna(-1), mode="fill").tolist() == [6, 0]


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.coo_array])
def test_sparse_matrices(kind):
    matrix = kind(np.eye(3))
    for call in (
        lambda x: nk.gather(x, [0]),
        lambda x: nk.tile(x, 2),
        lambda x: nk.concat([x, x]),
        lambda x: nk.gemm(np.eye(3), x),
        lambda x: nk.GRU(3, 2)(x)[0],
    ):
        with pytest.raises(TypeError, match=rf"is a sparse {kind.__name__}.*\.toarray\(\)"):
            call(matrix)
        assert call(matrix.toarray()).any()


@pytest.mark.parametrize("mask", [np.array([True, False, True]), [True, False, True]])
def test_masks(mask):
    x = np.arange(3)
    for call in (nk.strided_slice, nk.gather, lambda x, key: nk.strided_slice_assign(x, key, 0)):
        with pytest.raises(TypeError, match=r"boolean mask.*np\.flatnonzero\(mask\)"):
            call(x, mask)
    assert_same(nk.gather(x, np.flatnonzero(mask)), x[mask])
