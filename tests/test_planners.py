"""The checks and planners stay within the Python that Numba compiles."""

import numba
import numpy as np
import pytest
from numba.extending import register_jitable

from numbakit.ops import axes, lookups, strided

for module in (axes, lookups, strided):
    for function in list(vars(module).values()):
        if type(function) is type(lambda: 0) and function.__module__ == module.__name__:
            register_jitable(function)


def plan_gather(shape, strides, axis):
    axis, batch = lookups.check_axes(shape, (5,), axis, 0)
    rows = axes.c_strides(lookups.rows_shape(shape, (5,), axis, batch), 4)
    return lookups.plan_lookups(
        shape, strides, (5,), (8,), rows, 4, axis, batch, lookups.mode_number("clip")
    )


def plan_copy_and_sum(shape, strides):
    axes.check_addressable(shape, 4)
    source = axes.broadcast_strides(shape[1:], strides[1:], shape, "value")
    copy = strided.plan_copy(strided.copy_axes(shape, strides, source), 4)
    whole, rest = strided.own_axes(shape, strides), strided.own_axes(shape[1:], strides[1:])
    return copy, strided.plan_sum(shape, (True, False, False), whole, rest)


def test_a_lookup_plan():
    compiled, layout = numba.njit(plan_gather), ((2, 3, 4), (48, -16, 4))
    np.testing.assert_equal(tuple(compiled(*layout, -2)), tuple(plan_gather(*layout, -2)))
    with pytest.raises(np.exceptions.AxisError, match="axis 3 is out of bounds"):
        compiled(*layout, 3)


def test_copy_and_sum_plans():
    compiled, strides = numba.njit(plan_copy_and_sum), (48, -16, 4)
    assert compiled((2, 3, 4), strides) == plan_copy_and_sum((2, 3, 4), strides)
    with pytest.raises(ValueError, match=r"shape \(2, 1099511627776, 1099511627776\) is too large"):
        compiled((2, 2**40, 2**40), strides)
