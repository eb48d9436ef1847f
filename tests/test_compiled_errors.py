"""Bad values inside `@njit` raise what they raise in Python, and change nothing."""

import numpy as np
import pytest
from numpy.exceptions import AxisError
from numpy.lib.stride_tricks import as_strided

import numbakit as nk
from tests.compiled import assert_refused

pytestmark = pytest.mark.slow
S = np.s_


HUGE = 2**40


@pytest.mark.parametrize(
    ("kind", "message", "function"),
    [
        (IndexError, r"^indices\[0, 1\] = 4 is not in \[-4, 4\)$", lambda x, i: nk.gather(x, i)),
        (IndexError, r"\[0, 1\] = 4 is not in", lambda x, i: nk.gather(x[0], i, out=x[1:, :3])),
        (IndexError, r"= -1 is not in \[0, 4\)", lambda x, i: nk.gather(x, -1, mode="strict")),
        (IndexError, "= 18446744073709551615 ", lambda x, i: nk.gather(x, ~np.uint64(i[0, 0]))),
        (IndexError, r"not in \[0, 0\)", lambda x, i: nk.gather(x[:0], i, mode="wrap")),
        (IndexError, "= 4 is not in", lambda x, i: nk.gather(x[:, :0], i)),
        (IndexError, "= 4 is not in", lambda x, i: nk.scatter_add(x, i, 1)),
        (IndexError, "= 4 is", lambda x, i: nk.gather_grad(x[1:, 1:], i, 4, out=x[0])),
        (AxisError, "axis 2 is out of bounds", lambda x, i: nk.gather(x, i, 2)),
        (AxisError, "axis 0 is out of bounds", lambda x, i: nk.gather(1.0, 0)),
        (ValueError, "batch_dims = 3 does not fit", lambda x, i: nk.gather(x, i, batch_dims=3)),
        (
            ValueError,
            r"like the indexed shape \(4, 4\)",
            lambda x, i: nk.gather(x, i, batch_dims=1),
        ),
        (
            ValueError,
            r"^out has shape \(4, 4\), but .* \(4,\)$",
            lambda x, i: nk.gather(x, 0, out=x),
        ),
        (ValueError, r"gather \(3, 3\) from shape \(9,\)", lambda x, i: nk.gather_grad(x, i, 9)),
        (ValueError, r"= \(-1,\) has a negative size", lambda x, i: nk.gather_grad(x, i, -1)),
        (ValueError, r"^updates of shape \(4, 4\) does not", lambda x, i: nk.scatter_add(x, i, x)),
        (
            IndexError,
            "index 4 is out of bounds for axis 1",
            lambda x, i: nk.strided_slice(x, S[:, 4]),
        ),
        (ValueError, "step cannot be zero", lambda x, i: nk.strided_slice(x, S[:: i[0, 0]])),
        (ValueError, r"selects \(4,\)", lambda x, i: nk.strided_slice_grad(x, 0, (4, 4), out=x)),
        (ValueError, "too large to", lambda x, i: nk.strided_slice_grad(1, (0, 0), (HUGE, HUGE))),
        (ValueError, "^value of shape", lambda x, i: nk.strided_slice_assign(x, ..., x[:2])),
        (
            ValueError,
            "^x overlaps itself",
            lambda x, i: nk.strided_slice_assign(as_strided(x, (2, 2), (8, 8)), ..., 1.0),
        ),
        (ValueError, r"= \(1, -1\) has a negative", lambda x, i: nk.tile(x, (1, -1))),
        (ValueError, "too large to address", lambda x, i: nk.tile(x, 2**62)),
        (ValueError, "too large to address", lambda x, i: nk.tile(x, (HUGE, HUGE))),
        (MemoryError, "lloc", lambda x, i: nk.tile(x, 2**55)),
        (ValueError, r"tile shape \(3,\) to \(6,\)", lambda x, i: nk.tile_grad(x, 2, 3)),
        (ValueError, "num = 3 must be a positive divisor", lambda x, i: nk.split(x, 3)),
        (ValueError, "num = 0 must be a positive divisor", lambda x, i: nk.split(x, 0)),
        (AxisError, "axis -3 is out", lambda x, i: nk.split(x, 2, -3)),
        (ValueError, "may hold one -1", lambda x, i: nk.split(x, sizes=(-1, -1))),
        (
            ValueError,
            "do not add up",
            lambda x, i: nk.split(x, sizes=(2**62, 2**62, 2**62, 2**62, 4)),
        ),
        (ValueError, r"^arrays\[1\] has shape \(4, 3\)", lambda x, i: nk.concat((x, x[:, :3]))),
        (ValueError, "arrays is empty", lambda x, i: nk.concat([x for _ in range(0)])),
        (AxisError, "axis 2 is out", lambda x, i: nk.concat((x, x), 2)),
        (ValueError, r"^b must be a matrix, but has shape \(4,\)", lambda x, i: nk.gemm(x, x[0])),
        (ValueError, r"op\(b\) of shape \(3, 4\)", lambda x, i: nk.gemm(x, x[:, :3], trans_b=True)),
        (ValueError, "^beta = 2.0 scales out", lambda x, i: nk.gemm(x, x, beta=2)),
    ],
)
def test_what_values_decide_is_refused_as_in_python(kind, message, function):
    indices = np.array([[0, 4, 1], [1, 1, 1], [2, 9, 2]])
    assert_refused(kind, message, function, np.arange(16.0).reshape(4, 4), indices)
