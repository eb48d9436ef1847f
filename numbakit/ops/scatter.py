"""Writing and reducing into the slices that indices name."""

from typing import Any

import numpy as np

from numbakit.backends.choice import backend_of
from numbakit.backends.copying import apart_from, as_broadcast
from numbakit.compiler.overloads import overloaded_in
from numbakit.core.dtypes import check_foldable
from numbakit.core.host import Array, mark_written
from numbakit.core.marks import python_only
from numbakit.indexmath import MIN, SET
from numbakit.ops.arguments import as_cast
from numbakit.ops.indices import arrays_among, as_fold, as_indexing, as_indices, paired
from numbakit.plans.lookups import Pairing, copies_for


@overloaded_in("lookups")
def scatter(
    target: Any,
    indices: Any,
    updates: Any,
    axis: int | tuple[int, ...] | None = None,
    *,
    reduce: str = "set",
    batch_dims: int = 0,
    mode: str = "raise",
) -> Array:
    """Write or reduce `updates`, in place, into the slices of `target` that `indices` name.

    >>> import numbakit as nk, numpy as np
    >>> nk.scatter(np.zeros(4, int), [3, 0, 3], [7, 8, 5])
    array([8, 0, 0, 5])
    >>> nk.scatter(np.ones((2, 2), int), ([0, 0, 1], 1), [7, 5, -2], axis=(0, 1), reduce="max")
    array([[1, 7],
           [1, 1]])

    Parameters
    ----------
    target : array
        An error leaves it untouched.
    indices, axis, batch_dims, mode
        As for `gather`. Under "fill", the updates of indices outside [0, n) are dropped.
    updates : array_like
        Broadcasts to the shape that `gather` would return, and is cast by NumPy's "same_kind" rule.
    reduce : {"set", "sum", "max", "min"}
        Under "set", which takes any dtype, the last update wins. Under the others the old value
        takes part, as in `numpy.ufunc.at`. "max" and "min" take real numbers, and spread NaN.

    Returns
    -------
    array
        `target`, with the same bits for any number of threads.
    """
    backend = backend_of(target, updates, arrays_among(indices))
    table, given = backend.as_writable(target, "target"), as_indices(backend, indices, axis)
    pairs, chosen = paired(table.shape, given, as_indexing(axis, indices, given), batch_dims, mode)
    fold = as_fold(reduce, SET, MIN)
    check_foldable(table.dtype, "target", fold)
    rows = as_broadcast(as_cast(backend, updates, "updates", table), "updates", pairs.rows_shape)
    chosen = [apart_from(backend, table, each) for each in chosen]
    if not _is_folded_apart(pairs, target, fold):
        backend.check_indices(pairs, chosen)
    mark_written(target)
    backend.fold_rows(pairs, table, chosen, rows, fold, False)
    return target


@overloaded_in("lookups")
def scatter_add(
    target: Any,
    indices: Any,
    updates: Any,
    axis: int | tuple[int, ...] | None = None,
    *,
    batch_dims: int = 0,
    mode: str = "raise",
) -> Array:
    """Add `updates`, in place, to the slices of `target` that `indices` name. Repeats accumulate.

    >>> import numbakit as nk, numpy as np
    >>> nk.scatter_add(np.zeros(4, int), [3, 0, 3], 1)
    array([1, 0, 0, 2])

    Parameters
    ----------
    target : array
        Integer, floating or complex. float16 and bfloat16 are summed in float32. An error leaves
        it untouched.
    indices, axis, batch_dims, mode
        As for `gather`. Under "fill", the updates of indices outside [0, n) are dropped.
    updates : array_like
        Broadcasts to the shape that `gather` would return, and is cast by NumPy's "same_kind" rule.

    Returns
    -------
    array
        `target`, with the same bits for any number of threads.
    """
    return scatter(target, indices, updates, axis, reduce="sum", batch_dims=batch_dims, mode=mode)


@python_only
def _is_folded_apart(pairs: Pairing, target: Any, fold: int) -> bool:
    """Whether copies take the updates first, so that a bad index is met before `target` changes."""
    return type(target) is np.ndarray and fold != SET and copies_for(pairs, target.itemsize) > 1
