"""The array operations inside a step function, where they take the stand-ins for its arrays."""

import itertools
from typing import Any

import numpy as np

from numbakit.cells.spellings.indexing import looked_up
from numbakit.cells.standins import Trace, Value, as_rows, refuse, refuse_across_rows
from numbakit.core.marks import python_only
from numbakit.core.scalars import Shape, as_int, as_ints
from numbakit.indexmath import MODES
from numbakit.ops.indices import ambiguous_tuple, as_indexing, as_mode
from numbakit.ops.keys import as_key
from numbakit.plans.lookups import STACKED, TUPLE, plan_pairing
from numbakit.plans.parts import plan_cuts, plan_equal_cuts


@python_only
def is_tracing(backend: Any) -> bool:
    return type(backend) is Trace


def _check_no_out(name: str, out: Any) -> None:
    if out is not None:
        refuse(f"nk.{name} with out=")


def _sizes(value: Value) -> Shape:
    """For the planners' checks. No other axis is as long as B."""
    return (2**31 - 1,) * value.has_rows + value.row_shape


def _with_rows(value: Value) -> Value:
    return value.like(as_rows(value) or value.node)


def gather(
    trace: Any,
    params: Any,
    indices: Any,
    axis: Any,
    batch_dims: Any,
    mode: Any,
    fill: Any,
    out: Any,
) -> Any:
    _check_no_out("gather", out)
    table, is_tuple = trace.value_of(params), isinstance(indices, tuple)
    if is_tuple and not isinstance(axis, tuple | list) and any(map(np.ndim, indices)):
        raise ambiguous_tuple(len(indices), False)
    given = list(indices) if is_tuple and isinstance(axis, tuple | list) else [indices]
    given = [each if isinstance(each, Value) else np.asarray(each) for each in given]
    indexing = as_indexing(axis, indices, given)
    if indexing.form == STACKED:
        given = list(np.unstack(given[0], axis=-1))
    if indexing.form in (STACKED, TUPLE) and len(given) != len(indexing.axes):
        raise ValueError(
            f"for axis = {axis}, indices must have as many coordinates, not {len(given)}"
        )
    batch = as_int(batch_dims, "batch_dims")
    if batch and any(getattr(each, "has_rows", False) for each in (table, *given)):
        table, *given = (_with_rows(trace.value_of(each)) for each in (table, *given))
    index_shape = np.broadcast_shapes(*(_sizes(trace.value_of(each)) for each in given))
    pairs = plan_pairing(_sizes(table), index_shape, indexing, batch, as_mode(mode))
    return looked_up(table, given, pairs.axis, pairs.batch, MODES[pairs.mode], fill)


def strided_slice(x: Any, key: Any, out: Any) -> Any:
    _check_no_out("strided_slice", out)
    return x[as_key(key)].copy()


def tile(x: Any, multiples: Any, out: Any) -> Any:
    _check_no_out("tile", out)
    return np.tile(x, as_ints(multiples, "multiples"))


def split(x: Any, num: Any, axis: int, sizes: Any, copy: Any) -> Any:
    if x.has_rows and axis in (0, -x.ndim):
        refuse_across_rows(f"nk.split over axis={axis}")
    if sizes is None:
        x.owner.check_room(as_int(num, "num"))
        cuts = plan_equal_cuts(_sizes(x), axis, as_int(num, "num"))
    else:
        cuts = plan_cuts(_sizes(x), axis, as_ints(sizes, "sizes"))
    ends = list(itertools.accumulate(shape[cuts.axis] for shape in cuts.shapes))
    return tuple(part.copy() if copy else part for part in np.split(x, ends[:-1], axis))


def concat(arrays: Any, axis: Any, out: Any) -> Any:
    _check_no_out("concat", out)
    return np.concatenate(arrays, as_int(axis, "axis"))
