"""Lookups along several axes, `fill_value` and `scatter`, against NumPy and TensorFlow."""

import numpy as np
import pytest

import numbakit as nk
from tests.arrays import (
    LAYOUTS,
    MOVED_DTYPES,
    Guarded,
    assert_near,
    assert_same,
    laid_out,
    peak_bytes,
    random_array,
)
from tests.compiled import agreed, agreed_in_place, assert_refused
from tests.conftest import slow
from tests.test_gather import MODES

pytestmark = pytest.mark.usefixtures("device")

UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum}
REALS = ["f4", "i8", "u1", "f2", "?", ">f8", "i2", "g"]


def drawn_indices(rng, size, shape, mode, dtype="i8"):
    reach = {"raise": (-size, size), "strict": (0, size)}.get(mode, (-size - 2, 2 * size + 2))
    low = 0 if np.dtype(dtype).kind == "u" else reach[0]
    return rng.integers(low, reach[1], shape).astype(dtype)


def resolved(indices, size, mode):
    """The rows, and which of the indices name one."""
    indices = indices.astype(np.int64)
    is_found = (indices >= 0) & (indices < size) if mode == "fill" else np.ones(indices.shape, bool)
    return indices % size if mode in ("raise", "wrap") else indices.clip(0, size - 1), is_found


class Case:
    """A table with a batch, axes before and after the indexed ones, and indices that broadcast."""

    def __init__(self, seed, dtypes):
        self.rng = rng = np.random.default_rng(seed)

        def some_sizes(least, most):
            return tuple(rng.choice([1, 2, 3, 5], rng.integers(least, most + 1)).tolist())

        self.dtype, self.mode = np.dtype(dtypes[seed % len(dtypes)]), MODES[seed % 5]
        batch, before, self.sizes = some_sizes(0, 1), some_sizes(0, 1), some_sizes(1, 3)
        own = [(), (0,), (7,), (2, 9)][rng.integers(4)]
        self.shape = batch + before + self.sizes + [(), (3,), (2, 2), (37,)][rng.integers(4)]
        self.first, self.batch, self.index_shape = len(batch + before), len(batch), batch + own
        axis = tuple(range(self.first, self.first + len(self.sizes)))
        self.options = {"axis": axis, "batch_dims": self.batch, "mode": self.mode}
        shapes = [self.index_shape]
        shapes += [self.index_shape[rng.integers(3) :] for _ in self.sizes[1:]]
        kinds = rng.choice(["i8", "i8", "i4", "u1"][: 4 if seed > 10 else 1], len(shapes))
        self.coordinates = [
            drawn_indices(rng, *each, self.mode, kind)
            for *each, kind in zip(self.sizes, shapes, kinds, strict=True)
        ]
        self.indices = tuple(map(self.anyhow, self.coordinates))
        if seed % 3 == 0:
            self.indices = self.anyhow(np.stack(np.broadcast_arrays(*self.coordinates), -1))
        rest = self.shape[axis[-1] + 1 :]
        self.rows_shape = batch + before + own + rest

    def anyhow(self, values):
        return laid_out(values, self.rng.choice(LAYOUTS))

    def pairs(self):
        """For each lookup that names a row, in order, its keys in the table and in the rows."""
        spread = np.broadcast_arrays(*self.coordinates)
        named = [resolved(*each, self.mode) for each in zip(spread, self.sizes, strict=True)]
        between = (slice(None),) * (self.first - self.batch)
        for at in np.ndindex(self.index_shape):
            if all(is_found[at] for _, is_found in named):
                start = at[: self.batch] + between
                yield (
                    (*start, *(rows[at] for rows, _ in named), ...),
                    (*start, *at[self.batch :], ...),
                )


def seeds(count, quick):
    return pytest.mark.parametrize("seed", [*range(quick), *slow(range(quick, count))])


@seeds(90, 3)
def test_gather(seed):
    case = Case(seed, ["f4"] if seed < 6 else MOVED_DTYPES)
    table = random_array(case.rng, case.shape, case.dtype)
    filling = random_array(case.rng, (), case.dtype) if seed % 2 else 0
    expected = np.zeros(case.rows_shape, case.dtype)
    if seed % 2:
        expected[...] = filling
    for in_table, in_rows in case.pairs():
        expected[in_rows] = table[in_table]
    given = case.anyhow(table), case.indices
    assert_same(nk.gather(*given, fill_value=filling, **case.options), expected)
    out = Guarded(random_array(case.rng, case.rows_shape, case.dtype), LAYOUTS[seed % 6])
    assert nk.gather(*given, fill_value=filling, out=out.array, **case.options) is out.array
    assert_same(out.array, expected)
    out.assert_intact()


@seeds(50, 1)
@pytest.mark.parametrize("reduce", ["set", "sum", "max", "min"])
def test_scatter(seed, reduce):
    dtypes = {"set": MOVED_DTYPES, "sum": ["f4", "i2", "c8", "f2", "g"]}.get(reduce, REALS)
    case = Case(seed, ["f4"] if seed < 2 else dtypes)
    table, rows = (random_array(case.rng, s, case.dtype) for s in (case.shape, case.rows_shape))
    if case.dtype.kind == "f":
        table.flat[::11], rows.flat[::13] = np.nan, np.nan
    target, expected = Guarded(table, LAYOUTS[seed % 6]), table.copy()
    for in_table, in_rows in case.pairs():
        fold = UFUNCS.get(reduce, lambda old, new: new)
        with np.errstate(invalid="ignore"):
            expected[in_table] = fold(expected[in_table], rows[in_rows])
    given = target.array, case.indices, case.anyhow(rows)
    assert nk.scatter(*given, reduce=reduce, **case.options) is target.array
    assert_same(target.array, expected)
    target.assert_intact()


@seeds(20, 1)
def test_the_gradient_and_scatter_add(seed):
    case = Case(seed, ["f4"] if seed < 2 else ["f8", "i4", "f2"])
    rows, expected = random_array(case.rng, case.rows_shape, case.dtype), np.zeros(case.shape)
    for in_table, in_rows in case.pairs():
        expected[in_table] += rows[in_rows]
    expected = expected.astype(case.dtype)
    assert_same(nk.gather_grad(rows, case.indices, case.shape, **case.options), expected)
    assert_same(nk.scatter_add(expected.copy(), case.indices, rows, **case.options), 2 * expected)


@pytest.mark.large
@pytest.mark.slow
@pytest.mark.parametrize("reduce", ["set", "sum", "max", "min"])
@pytest.mark.parametrize(
    "shape", [(20, 30), (700, 900), (50, 60, 17), (1000,), (300, 1, 600), (90_000,)], ids=str
)
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_many_updates_on_any_threads(rng, on_each_thread_count, shape, reduce, dtype):
    count = 2000 if shape[-1] == 600 else 150_000 if shape[0] < 5000 else 30_000
    indices = tuple(rng.integers(-size, size, count) for size in shape[:2])
    if len(shape) == 1:
        indices = (indices[0] % shape[0],)
    table = rng.standard_normal(shape).astype(dtype)
    rows, expected = rng.standard_normal((count, *shape[2:])).astype(dtype), table.astype("f8")
    (np.ndarray.__setitem__ if reduce == "set" else UFUNCS[reduce].at)(expected, indices, rows)
    axis = tuple(range(len(indices)))
    one, all_ = on_each_thread_count(
        lambda: nk.scatter(table.copy(), indices, rows, axis, reduce=reduce)
    )
    assert one.tobytes() == all_.tobytes()
    assert_near(one, expected, 0 if reduce != "sum" else 1e-6 if dtype == "f4" else 2**-11)


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "axes"), [((9, 11, 3), (0, 1)), ((5, 7, 6), (0, 1, 2)), ((3, 9, 8), (1, 2))]
)
def test_many_points_of_a_grid_with_few_channels(rng, shape, axes):
    grid = random_array(rng, shape, "f4")
    points = tuple(rng.integers(shape[axis], size=1_003) for axis in axes)
    key = (slice(None),) * axes[0] + points
    for index in (0, -2):  # the second leaves the later points to the general kernel
        points[0][600] = index
        assert_same(rows := nk.gather(grid, points, axes), grid[key])
        np.add.at(expected := np.zeros_like(grid), key, rows)
        assert_same(nk.gather_grad(rows, points, shape, axes), expected)
    for n, axis in reversed(list(enumerate(axes))):
        points[n][300] = shape[axis]
        with pytest.raises(IndexError, match=rf"indices\[{n}\]\[300\] = {shape[axis]} is not in"):
            nk.gather(grid, points, axes)


@pytest.mark.host_only
@pytest.mark.slow
def test_against_tensorflow(tf, rng):
    table = rng.standard_normal((3, 5, 6, 2), np.float32)
    indices = rng.integers(5, size=(3, 40, 2))
    assert_same(nk.gather(table[0], indices, (0, 1)), tf.gather_nd(table[0], indices).numpy())
    rows = nk.gather(table, indices, (1, 2), batch_dims=1)
    assert_same(rows, tf.gather_nd(table, indices, batch_dims=1).numpy())
    summed = tf.scatter_nd(indices, rows, (5, 6, 2)).numpy()
    assert_near(nk.gather_grad(rows, indices, (5, 6, 2), (0, 1)), summed, 1e-6)
    most = tf.tensor_scatter_nd_max(table[0], indices, rows).numpy()
    assert_same(nk.scatter(table[0].copy(), indices, rows, (0, 1), reduce="max"), most)


@pytest.mark.host_only
def test_no_flat_indices_are_made(rng):
    grid, (rows, columns) = np.zeros((2000, 2000), "f4"), rng.integers(2000, size=(2, 400_000))
    assert peak_bytes(lambda: nk.scatter_add(grid, (rows, columns), 1, (0, 1))) < 100_000


def test_coordinates_that_lie_in_the_target():
    x = np.array([[1, 0], [0, 1]])
    assert nk.gather(x, (x, x[::-1]), (0, 1), out=x).tolist() == [[0, 0], [0, 0]]
    x = np.array([[1, 0], [0, 1]])
    assert nk.scatter(x, (x[0], x[0]), [7, 0], (0, 1)).tolist() == [[0, 0], [0, 7]]


def test_an_axis_with_no_rows():
    filled = nk.gather(np.zeros((2, 0)), ([1], [0]), (0, 1), mode="fill", fill_value=7)
    assert filled.tolist() == [7]
    with pytest.raises(IndexError, match=r"indices\[1\]\[0\] = 0 is not in \[0, 0\)"):
        nk.gather(np.zeros((2, 0)), ([1], [0]), (0, 1), mode="clip")


BAD = np.array([[0, 1], [1, 4], [3, 9]])
REFUSED = [
    (BAD, (0, 1), IndexError, r"indices\[1, 1\] = 4 is not in \[-4, 4\)"),
    (tuple(BAD.T), (0, 1), IndexError, r"indices\[1\]\[1\] = 4 is not in \[-4, 4\)"),
    ((BAD[:, :1], BAD[0]), (-2, -1), IndexError, r"indices\[0\]\[2, 0\] = 3 is not in \[-3, 3\)"),
    ((BAD[:2, :1], BAD[2]), (0, 1), IndexError, r"indices\[1\]\[1\] = 9 is not"),
    (BAD, (1, 0), ValueError, r"axis = \(1, 0\) must name consecutive axes"),
    (BAD, (1, 2), np.exceptions.AxisError, "axis 2 is out of bounds"),
    (BAD.T, (0, 1), ValueError, r"shape \(\.\.\., 2\), not \(2, 3\)"),
    (tuple(BAD), (0, 1), ValueError, "a tuple of 2 arrays, not of 3"),
    ((BAD[0], BAD[:, 0]), (0, 1), ValueError, r"indices\[1\] of shape \(3,\) does not broadcast"),
    (BAD, (), ValueError, "at least one axis"),
    ((BAD[0], BAD[0] / 2), (0, 1), TypeError, r"indices\[1\] must be integers"),
]


@pytest.mark.parametrize(("indices", "axis", "kind", "message"), REFUSED)
def test_errors_leave_the_target_untouched(indices, axis, kind, message):
    table = np.ones((3, 4), "f4")
    for call in (nk.gather, lambda *given: nk.scatter(*given[:2], 5, given[2])):
        with pytest.raises(kind, match=message):
            call(table, indices, axis)
    assert (table == 1).all()


def test_bad_reductions_and_fillings():
    for call, kind, message in (
        (lambda: nk.scatter(np.ones(2), [0], 1, reduce="mean"), ValueError, "reduce = 'mean'"),
        (lambda: nk.scatter(np.ones(2, "c8"), [0], 1, reduce="max"), TypeError, "not complex64"),
        (
            lambda: nk.gather(BAD, [0], mode="fill", fill_value=0.5),
            TypeError,
            "fill_value of dtype",
        ),
        (lambda: nk.gather(np.ones(2, "u1"), [0], fill_value=-1), ValueError, "fill_value = -1"),
        (lambda: nk.gather(BAD, [0], fill_value=BAD[:, 0]), ValueError, "fill_value of shape"),
    ):
        with pytest.raises(kind, match=message):
            call()


@pytest.mark.host_only
@pytest.mark.slow
def test_inside_njit(rng):
    table, rows = rng.standard_normal((5, 6, 3)), rng.standard_normal((4, 7, 3))
    at = rng.integers(-1, 5, (4, 1)), rng.integers(7, size=7).astype("u1")
    stacked = np.stack(np.broadcast_arrays(*at), -1)
    agreed(lambda t, at: nk.gather(t, at, (0, 1), mode="fill", fill_value=np.inf), table, at)
    agreed(lambda t, at: nk.gather(t, at, (1, 2), mode="wrap"), table, stacked)
    agreed(lambda g, at: nk.gather_grad(g, at, (5, 6, 3), (0, 1), mode="clip"), rows, at)

    def scatter(target, at, rows, reduce):
        return nk.scatter(target, at, rows, (0, 1), reduce=reduce, mode="fill")

    for reduce in ("set", "sum", "max", "min"):
        agreed_in_place(scatter, table, "stepped", at, rows, reduce)
    assert_refused(ValueError, "reduce = 'mean'", scatter, table, at, rows, "mean")
    assert_refused(TypeError, "not complex128", scatter, table + 0j, at, rows, "max")
    for indices, axis, kind, message in REFUSED:
        assert_refused(
            kind,
            message,
            lambda t, at, axis: nk.gather(t, at, axis),
            np.ones((3, 4)),
            indices,
            axis,
        )


@pytest.mark.parametrize("coordinate", [0, 1, 2])
def test_each_coordinate_of_many_points_is_checked_before_any_write(rng, coordinate):
    table = np.zeros(shape := (40, 7, 30), np.float32)
    points = tuple(rng.integers(size, size=1000) for size in shape)
    points[coordinate][900] = size = shape[coordinate]
    with pytest.raises(IndexError, match=rf"indices\[{coordinate}\]\[900\] = {size} is not"):
        nk.scatter(table, points, 1, (0, 1, 2))
    assert not table.any()
