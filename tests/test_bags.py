"""gather_reduce and its gradient, against a loop over the bags, SciPy and PyTorch."""

import itertools
import threading

import ml_dtypes
import numpy as np
import pytest
from scipy import sparse

import numbakit as nk
from tests.arrays import (
    LAYOUTS,
    Guarded,
    assert_fresh,
    assert_near,
    assert_same,
    laid_out,
    peak_bytes,
    random_array,
)
from tests.compiled import agreed, agreed_in_place, assert_refused
from tests.conftest import slow
from tests.test_coordinates import drawn_indices, resolved, seeds
from tests.test_gather import MODES

pytestmark = pytest.mark.usefixtures("device")

REDUCTIONS = ["sum", "mean", "max", "min"]
reductions = pytest.mark.parametrize("reduce", REDUCTIONS)
DTYPES = {
    "sum": ["f4", "f8", "i2", "c8", "f2", "u8", ml_dtypes.bfloat16, ">f4"],
    "mean": ["f4", "f8", "c16", "f2"],
    "max": ["f4", "i1", "f2", "u8", "?", "f8"],
    "min": ["f4", "i8", ">f8", "?", "u2"],
}


def by_loop(table, grad, indices, bounds, reduce, weights=None, mode="raise"):
    """The result and the gradient, each bag from its own gathered rows."""
    rows, is_found = resolved(indices.ravel(), len(table), mode)
    wide = {"c": "c16", "i": table.dtype, "u": table.dtype, "b": bool}.get(table.dtype.kind, "f8")
    table = table.astype(wide)
    factors = np.ones(len(rows), wide) if weights is None else weights.ravel().astype(wide)
    result = np.zeros((len(bounds) - 1, *table.shape[1:]), wide)
    gradient = np.zeros(table.shape, np.result_type(grad.dtype.type(0).item(), 0.0))
    for bag, own in enumerate(grad.reshape(result.shape).astype(gradient.dtype)):
        span = np.arange(bounds[bag], bounds[bag + 1], dtype=int)
        span = span[is_found[span]]
        chosen, scale = table[rows[span]], factors[span].reshape(-1, *[1] * own.ndim)
        if not len(span):
            continue
        if reduce in ("max", "min"):
            result[bag] = getattr(chosen, reduce)(axis=0)
            first = rows[span][getattr(chosen, f"arg{reduce}")(axis=0)]
            np.add.at(gradient, (first, *np.indices(own.shape)), own)
        else:
            total, count = (chosen * scale).sum(axis=0), len(span) if reduce == "mean" else 1
            result[bag] = total / count if reduce == "mean" else total
            np.add.at(gradient, rows[span], scale * own / count)
    return result, gradient


def check(actual, expected, dtype, reduce):
    expected = expected.reshape(actual.shape).astype(dtype)
    assert actual.dtype == dtype
    if reduce != "mean":  # the numbers are small integers
        return assert_same(actual, expected)
    tolerance = 4 * float(np.finfo(dtype).eps)
    return np.testing.assert_allclose(actual, expected, tolerance, tolerance * 16)


@seeds(60, 1)
@reductions
def test_random_bags(seed, reduce):
    rng, mode = np.random.default_rng(seed), MODES[seed % 5]
    dtype = np.dtype("f4" if seed < 3 else DTYPES[reduce][seed // 3 % len(DTYPES[reduce])])
    row_shape = [(3,), (), (2, 3), (37,), (0,)][rng.integers(5) if seed > 2 else 0]
    table = random_array(rng, (rng.integers(1, 9), *row_shape), dtype)
    if dtype.kind == "f":
        table.flat[5::17] = np.nan
    index_dtype = rng.choice(["i8", "u2", ">i4"]) if seed > 2 else "i8"
    if seed % 3 == 0:  # the last axis
        shape = [(4, 3), (5,), (2, 3, 1), (3, 0), (0, 2)][seed // 3 % 5]
        indices, offsets = drawn_indices(rng, len(table), shape, mode, index_dtype), None
        outer = shape[:-1]
        bounds = np.arange(np.prod(outer, dtype=int) + 1) * shape[-1]
    else:
        count = len(table) if seed % 3 == 1 else rng.integers(45)
        indices = drawn_indices(rng, len(table), (count,), mode, index_dtype)
        indices = np.arange(count) if seed % 3 == 1 else indices
        bounds = np.sort(rng.integers(count + 1, size=rng.integers(1, 9)))
        offsets, outer = laid_out(bounds.astype(index_dtype), LAYOUTS[seed % 6]), (len(bounds) - 1,)
    weights = None
    if reduce in ("sum", "mean") and seed % 2:
        kinds = ["i8", "?"] if dtype.kind in "iu" else ["f4", "f8", "f2", "i1"]
        weights = random_array(rng, indices.shape, rng.choice(kinds) if seed > 2 else "f4")
    grad_dtype = dtype if dtype.kind not in "biu" else np.dtype("f4")
    grad = random_array(rng, outer + row_shape, grad_dtype)
    result, gradient = by_loop(table, grad, indices, bounds, reduce, weights, mode)

    def anyhow(values):
        return None if values is None else laid_out(values, rng.choice(LAYOUTS))

    given = anyhow(table), None if seed % 3 == 1 else anyhow(indices), offsets
    options = {"reduce": reduce, "weights": anyhow(weights), "mode": mode}
    found = nk.gather_reduce(*given, **options)
    assert found.shape == grad.shape
    assert_fresh(found, given[0])
    check(found, result, dtype, reduce)
    out = Guarded(random_array(rng, found.shape, dtype), LAYOUTS[seed % 6])
    assert nk.gather_reduce(*given, out=out.array, **options) is out.array
    assert_same(out.array, found)
    out.assert_intact()
    if dtype.kind != "u" or weights is None:  # or the loop's weights have wrapped around
        found = nk.gather_reduce_grad(anyhow(grad), *given, **options)
        assert found.shape == table.shape
        check(found, gradient, grad_dtype, reduce)


@pytest.mark.large
@reductions
@pytest.mark.parametrize("width", [3, *slow([1, 64, 300])])
@pytest.mark.parametrize("mode", ["raise", *slow(["fill"])])
def test_a_huge_bag_among_small_ones(rng, on_each_thread_count, reduce, width, mode):
    lengths = rng.poisson(3, 3000)
    lengths[[0, 1000, 1001, 2999]] = 2500, 40_000, 9000, 5000
    offsets = np.cumsum([5, *lengths])
    table, grad = (rng.standard_normal((n, width), np.float32) for n in (5000, 3000))
    indices = drawn_indices(rng, 5000, offsets[-1] + 3, mode)
    weights = rng.random(len(indices), np.float32) if reduce in ("sum", "mean") else None
    options = {"reduce": reduce, "weights": weights, "mode": mode}
    expected = by_loop(table, grad, indices, offsets, **options)
    indices[:5] = indices[-3:] = 10**9  # in no bag
    calls = (
        lambda: nk.gather_reduce(table, indices, offsets, **options),
        lambda: nk.gather_reduce_grad(grad, table, indices, offsets, **options),
    )
    for call, right in zip(calls, expected, strict=True):
        one, all_ = on_each_thread_count(call)
        assert one.tobytes() == all_.tobytes()
        assert_near(one, right, 1e-5)


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize(("reduce", "width"), [("sum", 3), ("mean", 1), ("max", 4)])
def test_many_bags_of_narrow_rows(rng, on_each_thread_count, reduce, width):
    table, bounds = random_array(rng, (50, width), "f4"), np.cumsum(rng.poisson(2, 400)) + 3
    indices = rng.integers(50, size=bounds[-1] + 2)
    weights = None if reduce == "max" else random_array(rng, indices.shape, "f4")

    def call():
        return nk.gather_reduce(table, indices, bounds, reduce=reduce, weights=weights)

    for index in (49, -7):  # the second leaves the later bags to the general kernel
        indices[500] = index
        expected, _ = by_loop(table, np.zeros((399, width)), indices, bounds, reduce, weights)
        for result in on_each_thread_count(call):
            check(result, expected, table.dtype, reduce)
    indices[500] = 50
    with pytest.raises(IndexError, match=r"indices\[500\] = 50 is not in"):
        call()


@pytest.mark.host_only
def test_a_huge_bag_is_shared_out_and_its_rows_are_never_stored(monkeypatch):
    from numbakit.backends.cpu.lookup import bags

    table, indices = np.ones((100, 3), "f4"), np.zeros(1 << 20, np.int64)
    assert peak_bytes(lambda: nk.gather_reduce(table, indices, [0, 1, len(indices)])) < 50_000
    shares = []

    def note(pairs, rows, shared, spares, fold, replaces):
        shares.extend(spares[shared[0] >= 0, 0])

    monkeypatch.setattr(bags, "fold_rows", note)
    nk.gather_reduce(table, indices, [0, 1, len(indices)])
    assert shares == [len(indices) / 64] * 63


@pytest.mark.large
@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f8", "f2"])
@pytest.mark.parametrize("shape", [(50, 40_000, 8), (3000, 200, 5), (3, 9, 70_000)], ids=str)
def test_a_csr_product(rng, on_each_thread_count, shape, dtype):
    bags, rows, width = shape
    matrix = sparse.random_array((bags, rows), density=min(10 / rows, 0.6), format="csr", rng=rng)
    table, grad = (rng.standard_normal((n, width)).astype(dtype) for n in (rows, bags))
    given, tolerance = (table, matrix.indices, matrix.indptr), 1e-14 if dtype == "f8" else 2**-10
    for found in on_each_thread_count(lambda: nk.gather_reduce(*given, weights=matrix.data)):
        assert_near(found, matrix @ table.astype("f8"), tolerance)
    found = nk.gather_reduce_grad(grad, *given, weights=matrix.data)
    assert_near(found, matrix.T @ grad.astype("f8"), tolerance)


@pytest.mark.host_only
@pytest.mark.slow
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_against_embedding_bag(torch, rng, reduce):
    table, grad = rng.standard_normal((30, 20)), rng.standard_normal((200, 20))
    offsets = np.cumsum([0, *rng.poisson(2, 200)])
    indices = rng.integers(30, size=offsets[-1])
    weights = rng.random(len(indices)) if reduce == "sum" else None
    tensor = torch.tensor(table, requires_grad=True)
    expected = torch.nn.functional.embedding_bag(
        torch.tensor(indices),
        tensor,
        torch.tensor(offsets),
        mode=reduce,
        per_sample_weights=None if weights is None else torch.tensor(weights),
        include_last_offset=True,
    )
    expected.backward(torch.tensor(grad))
    given, options = (table, indices, offsets), {"reduce": reduce, "weights": weights}
    assert_near(nk.gather_reduce(*given, **options), expected.detach().numpy(), 1e-14)
    assert_near(nk.gather_reduce_grad(grad, *given, **options), tensor.grad.numpy(), 1e-14)


def test_out_may_be_an_argument():
    table = np.array([[1.0, 2], [10, 20]], "f4")
    assert nk.gather_reduce(table, [[1, 1], [0, 1]], out=table).tolist() == [[20, 40], [11, 22]]
    nk.gather_reduce_grad(table, table, [[1, 1], [0, 1]], out=table)
    assert table.tolist() == [[11, 22], [51, 102]]


AT = np.array([0, 2, 1, 5, -7])
REFUSED = [
    (AT, np.array([0, 3, 5]), IndexError, r"indices\[3\] = 5 is not in \[-3, 3\)"),
    (AT, np.array([0, 3, 2]), ValueError, r"offsets\[2\] = 2 is not in \[3, 5\]"),
    (AT, np.array([-1, 2, 3]), ValueError, r"offsets\[0\] = -1 is not in \[0, 5\]"),
    (AT, np.array([0, 2, 6]), ValueError, r"offsets\[2\] = 6 is not in \[2, 5\]"),
    (AT, AT[:0], ValueError, r"offsets must have shape \(bags \+ 1,\), not \(0,\)"),
    (AT[None], AT[:2], ValueError, r"indices must have one axis, not shape \(1, 5\)"),
    (AT, AT / 1, TypeError, "offsets must be integers"),
    (None, None, TypeError, "indices = None needs offsets"),
    (np.array(0), None, ValueError, "indices must have an axis"),
]


@pytest.mark.parametrize(("indices", "offsets", "kind", "message"), REFUSED)
@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_errors_leave_out_untouched(indices, offsets, kind, message, reduce):
    table, out = np.ones((3, 3), "f4"), np.full((3, 3), 7, "f4")
    with pytest.raises(kind, match=message):
        nk.gather_reduce(table, indices, offsets, reduce=reduce, out=out[:2])
    with pytest.raises(kind, match=message):
        nk.gather_reduce_grad(table[:2], table, indices, offsets, reduce=reduce, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("table", "options", "kind", "message"),
    [
        (np.ones(3), {"reduce": "set"}, ValueError, "reduce = 'set' is not one of .*'mean'"),
        (np.ones(3, int), {"reduce": "mean"}, TypeError, "params must hold floats .* not int64"),
        (np.ones(3, "c8"), {"reduce": "min"}, TypeError, "params must hold real numbers"),
        (np.ones(3), {"reduce": "max", "weights": AT[:2]}, ValueError, "weights need reduce"),
        (np.ones(3), {"weights": AT}, ValueError, r"weights of shape \(5,\) does not broadcast"),
        (np.ones(3, int), {"weights": AT[:2] / 2}, TypeError, "weights .* must be integers"),
        (np.ones(3), {"weights": AT[:2] * 1j}, TypeError, "weights .* must be real numbers"),
        (np.array(1.0), {}, ValueError, "params must have an axis of rows"),
        (np.ones(3, "g"), {}, TypeError, f"does not take params of {np.dtype('g')}"),
    ],
)
def test_bad_options(table, options, kind, message):
    with pytest.raises(kind, match=message):
        nk.gather_reduce(table, [0, 1], **options)


@pytest.mark.host_only
@pytest.mark.slow
def test_offsets_and_indices_that_another_thread_changes(rng):
    table, indices = np.ones((50, 16), "f4"), rng.integers(50, size=100_000)
    offsets, is_done, outcomes = np.arange(0, 100_001, 100), threading.Event(), set()

    def spoil():
        for array, wild in itertools.cycle(
            itertools.product((offsets, indices), (2**62, -(2**62)))
        ):
            if is_done.is_set():
                return
            right, array[500] = array[500], wild
            is_done.wait(1e-4)
            array[500] = right
            is_done.wait(1e-3)

    (spoiler := threading.Thread(target=spoil)).start()
    try:
        for _ in range(1000):
            try:
                outcomes.update(np.unique(nk.gather_reduce(table, indices, offsets)).tolist())
            except (IndexError, ValueError) as error:
                outcomes.add(str(error)[:12])
    finally:
        is_done.set()
        spoiler.join()
    assert {100} < outcomes <= {100, "offsets[500]", "indices[500]"}


@pytest.mark.host_only
@pytest.mark.slow
def test_inside_njit(rng):
    table, grad = rng.standard_normal((50, 2, 9)), rng.standard_normal((30, 2, 9))
    offsets = np.cumsum([0, *rng.poisson(2, 29), 40_000]).astype("i4")
    indices, weights = rng.integers(-1, 52, offsets[-1]), rng.random(offsets[-1], np.float32)

    def forward(out, table, indices, offsets, reduce):
        return nk.gather_reduce(table, indices, offsets, reduce=reduce, mode="fill", out=out)

    def backward(grad, table, indices, offsets, reduce):
        return nk.gather_reduce_grad(grad, table, indices, offsets, reduce=reduce, mode="fill")

    for reduce in REDUCTIONS:
        agreed_in_place(forward, grad, "stepped", table, indices, offsets, reduce)
        agreed(backward, grad.T.copy().T, table, indices, offsets, reduce)
    given = table, indices, offsets, weights
    agreed(lambda t, i, o, w: nk.gather_reduce(t, i, o, weights=w, mode="wrap"), *given)
    agreed(lambda t, o: nk.gather_reduce(t, None, o, reduce="max"), table, offsets[:9])
    agreed(lambda t, i: nk.gather_reduce(t, i, mode="clip"), table, indices[:24].reshape(2, 3, 4))
    for at, bounds, kind, message in REFUSED:
        assert_refused(
            kind, message, lambda t, i, o: nk.gather_reduce(t, i, o), table[:3], at, bounds
        )
