"""Bad arguments to gather, gather_grad and scatter_add."""

import contextlib
import pickle
import threading

import numpy as np
import pytest
from numpy.exceptions import AxisError
from numpy.lib.stride_tricks import as_strided

import numbakit as nk
from tests.arrays import LAYOUTS, Guarded, laid_out

pytestmark = pytest.mark.usefixtures("device")

TABLE = np.broadcast_to(np.zeros((3, 2)), (3, 2))  # read-only


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": [[0, 1, 7]]}, IndexError, r"indices\[0, 2\] = 7 is not in \[-3, 3\)"),
        ({"indices": -4}, IndexError, r"indices = -4 is not in \[-3, 3\)"),
        ({"indices": [-1], "mode": "strict"}, IndexError, r"= -1 is not in \[0, 3\)"),
        ({"indices": np.uint64([2**64 - 1])}, IndexError, "= 18446744073709551615 is not"),
        ({"indices": [-(2**63)] * 20}, IndexError, "= -9223372036854775808 is not"),
        ({"indices": [7], "params": np.zeros((3, 0))}, IndexError, "= 7 is not"),
        ({"indices": [7], "params": TABLE.astype(object)}, IndexError, "= 7 is not"),
        ({"indices": [1.0]}, TypeError, "indices must be integers.*float64"),
        ({"indices": [True]}, TypeError, "indices must be integers.*bool"),
        ({"indices": [2**70]}, TypeError, "indices must be integers of at most 64 bits"),
        ({"indices": [[0], [0, 1]]}, ValueError, "indices is not a regular array"),
        ({"axis": 2}, AxisError, "axis 2 is out of bounds"),
        ({"axis": 1.0}, TypeError, "axis must be an integer, not 1.0"),
        ({"params": 5}, AxisError, "dimension 0"),
        ({"params": np.ma.array([1])}, TypeError, "params is a masked array"),
        ({"batch_dims": 2}, ValueError, r"batch_dims = 2 does not fit indices of shape \(1,\)"),
        ({"batch_dims": 1}, ValueError, r"shape \(1,\) must begin like .* \(3, 2\)"),
        ({"batch_dims": 1, "axis": 0}, ValueError, "axis = 0 is one of the batch_dims = 1"),
        ({"mode": "drop"}, ValueError, "mode = 'drop' is not one of"),
        ({"out": np.zeros((2, 2))}, ValueError, r"out has shape \(2, 2\).*\(1, 2\)"),
        ({"out": np.zeros((1, 2), "f4")}, TypeError, "out has dtype float32.*float64"),
        ({"out": [[0.0, 0.0]]}, TypeError, "out is written in place.*list"),
        ({"out": TABLE[:1]}, ValueError, "out is read-only"),
        ({"out": as_strided(np.zeros(2), (1, 2), (0, 4))}, ValueError, "out overlaps itself"),
    ],
)
def test_gather_refuses(changes, error, message):
    with pytest.raises(error, match=message) as caught:
        nk.gather(**{"params": TABLE, "indices": [0], **changes})
    if error is not AxisError:  # which is NumPy's, and cannot be pickled once tblib is imported
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"grad": np.zeros((2, 2))}, ValueError, r"grad has shape \(2, 2\).*\(1, 2\)"),
        ({"grad": [[True, False]]}, TypeError, "grad must hold.*bool"),
        ({"shape": (-3, 2)}, ValueError, r"shape = \(-3, 2\) has a negative size"),
        ({"shape": (3.0, 2)}, TypeError, "shape must be an integer, not 3.0"),
        ({"shape": (2**62, 2)}, ValueError, r"shape \(4611686018427387904, 2\).*too large"),
    ],
)
def test_gather_grad_refuses(changes, error, message):
    with pytest.raises(error, match=message):
        nk.gather_grad(**{"grad": TABLE[:1], "indices": [0], "shape": (3, 2), **changes})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"target": [1, 2]}, TypeError, "target is written in place"),
        ({"target": TABLE}, ValueError, "target is read-only"),
        ({"target": np.zeros(2, "S1")}, TypeError, "target must hold"),
        ({"updates": 0.5}, TypeError, "updates of dtype float64 cannot be cast to uint8"),
        ({"updates": 300}, ValueError, "updates = 300 does not fit uint8"),
        ({"updates": np.uint8([1, 2, 3])}, ValueError, r"\(3,\) does not broadcast to \(1, 2\)"),
    ],
)
def test_scatter_add_refuses(changes, error, message):
    with pytest.raises(error, match=message):
        nk.scatter_add(
            **{"target": np.zeros((3, 2), "u1"), "indices": [0], "updates": 1, **changes}
        )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [5, 100_000])
@pytest.mark.large
def test_the_first_bad_index_is_named_and_nothing_is_written(layout, size):
    indices = np.zeros((300, 400), np.int32)
    indices[140, 399], indices[141, 0], indices[299, 5] = size, size + 1, size + 2
    indices = laid_out(indices, layout)
    table, rows = np.ones((size, 2)), np.full((300, 400, 2), 2.0)
    for call in (
        lambda: nk.gather(table, indices),
        lambda: nk.gather(table, indices, out=rows),
        lambda: nk.gather_grad(rows, indices, table.shape),
        lambda: nk.gather_grad(rows, indices, table.shape, out=table),
        lambda: nk.scatter_add(table, indices, rows),
    ):
        with pytest.raises(IndexError, match=rf"indices\[140, 399\] = {size} "):
            call()
        assert (table == 1).all()
        assert (rows == 2).all()


@pytest.mark.host_only
def test_indices_changed_by_another_thread_stay_inside():
    table, indices, stop = Guarded(np.zeros(50_000)), np.zeros(200_000, np.int64), threading.Event()

    def scribble():
        while not stop.is_set():
            indices[-1000:] = 50_003
            indices[-1000:] = 0

    thread = threading.Thread(target=scribble)
    thread.start()
    try:
        for _ in range(100):
            with contextlib.suppress(IndexError):
                assert not nk.gather(table.array, indices).any()
            with contextlib.suppress(IndexError):
                nk.scatter_add(table.array[::-1], indices, 1e300)
            table.array[...] = 0
    finally:
        stop.set()
        thread.join()
    table.assert_intact()
