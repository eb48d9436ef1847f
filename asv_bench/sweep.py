"""Random shapes, strides and dtypes against NumPy: `python -m asv_bench.sweep`.

It lists the cases that take more than 1.5 times NumPy's time plus 5 us, and fails if there is one.
"""

import argparse
import math
import statistics
import sys
import timeit
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import numbakit as nk
from asv_bench.benchmarks.copies import spelled, tiles_of
from asv_bench.benchmarks.workloads import Call, Shape

_DTYPES = "u1", "i2", "f2", "f4", "f4", "f8", "i8", "c16"
_MOST_ITEMS = 2_000_000
_FACTOR, _SLACK = 1.5, 5e-6
_ROUNDS, _TURN_SECONDS = 7, 1e-3


class Case(NamedTuple):
    name: str
    ours: Call
    numpys: Call


class Cases:
    """Each public method draws a case of that operation."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def _pick(self, *choices: Any) -> Any:
        return choices[self._rng.integers(len(choices))]

    def _count(self, most: float) -> int:
        return round(max(most, 1) ** self._rng.random())

    def _shape(self, items: int, rank: int) -> Shape:
        return tuple(round(items**share) for share in self._rng.dirichlet([1.0] * rank))

    def _array(self, shape: Shape = (), dtype: Any = None) -> np.ndarray:
        shape = shape or self._shape(self._count(_MOST_ITEMS), self._pick(1, 2, 2, 3, 3, 4, 6))
        layout = self._pick("C", "C", "C", "Fortran", "stepped", "reversed")
        whole = (*shape[:-1], 2 * shape[-1]) if layout == "stepped" else shape
        x = self._rng.integers(2, size=whole, dtype=np.uint8).astype(dtype or self._pick(*_DTYPES))
        views = {"Fortran": np.asfortranarray(x), "stepped": x[..., ::2], "reversed": x[::-1]}
        return views.get(layout, x)

    def _key(self, shape: Shape) -> tuple[slice, ...]:
        def entry(size: int) -> slice:
            margin, step = self._pick(0, size // 4), self._pick(1, 1, 1, 2, 3, -1, -2)
            return slice(margin, size - margin, step) if step > 0 else slice(None, None, step)

        return tuple(map(entry, shape))

    def _lookups(self) -> tuple[np.ndarray, np.ndarray, int]:
        x = self._array()
        axis = int(self._rng.integers(x.ndim))
        count = self._count(_MOST_ITEMS * x.shape[axis] / x.size)
        return x, self._rng.integers(x.shape[axis], size=count, dtype=self._pick("i4", "i8")), axis

    def _tiling(self) -> tuple[np.ndarray, Shape]:
        x = self._array(self._shape(self._count(_MOST_ITEMS / 4), self._pick(1, 2, 2, 3, 4, 7)))
        return x, self._shape(self._count(_MOST_ITEMS / x.size), x.ndim)

    def gather(self) -> Case:
        x, indices, axis = self._lookups()
        name = f"{_described(x)}, {len(indices)} on axis {axis}"
        return Case(name, lambda: nk.gather(x, indices, axis), lambda: x.take(indices, axis))

    def scatter_add(self) -> Case:
        x, indices, axis = self._lookups()
        updates, other = self._array(x.take(indices, axis).shape, x.dtype), _twin(x)
        key = (slice(None),) * axis + (indices,)
        return Case(
            f"{_described(x)}, {len(indices)} on axis {axis}",
            lambda: nk.scatter_add(x, indices, updates, axis),
            lambda: np.add.at(other, key, updates) or other,
        )

    def strided_slice(self) -> Case:
        key = self._key((x := self._array()).shape)
        name = _described(x) + spelled(key)
        return Case(name, lambda: nk.strided_slice(x, key), lambda: x[key].copy())

    def strided_slice_grad(self) -> Case:
        key = self._key((x := self._array()).shape)
        grad = self._array(x[key].shape, x.dtype)

        def numpys() -> np.ndarray:
            result = np.zeros(x.shape, x.dtype)
            result[key] = grad
            return result

        name = f"{_described(grad)} to {x.shape}{spelled(key)}"
        return Case(name, lambda: nk.strided_slice_grad(grad, key, x.shape), numpys)

    def strided_slice_assign(self) -> Case:
        key = self._key((x := self._array()).shape)
        value = self._array(x[key].shape, x.dtype)
        other = _twin(x)
        return Case(
            f"{_described(x)}{spelled(key)} from strides {value.strides}",
            lambda: nk.strided_slice_assign(x, key, value),
            lambda: other.__setitem__(key, value) or other,
        )

    def tile(self) -> Case:
        x, multiples = self._tiling()
        name = f"{_described(x)} by {multiples}"
        return Case(
            name, lambda: nk.tile(x, multiples), lambda: np.ascontiguousarray(np.tile(x, multiples))
        )

    def tile_grad(self) -> Case:
        x, multiples = self._tiling()
        grad = self._array(np.tile(x, multiples).shape, x.dtype)

        def numpys() -> np.ndarray:
            view, axes = tiles_of(grad, multiples, x.shape)
            return view.sum(axes, grad.dtype)

        name = f"{_described(grad)} by {multiples}"
        return Case(name, lambda: nk.tile_grad(grad, multiples, x.shape), numpys)

    def split(self) -> Case:
        x = self._array()
        axis = int(self._rng.integers(x.ndim))
        count = self._count(min(x.shape[axis], 300))
        sizes = self._rng.multinomial(x.shape[axis], [1 / count] * count).tolist()
        cuts = np.cumsum(sizes[:-1])
        return Case(
            f"{_described(x)} in {count} on axis {axis}",
            lambda: nk.split(x, sizes=sizes, axis=axis)[-1],
            lambda: [part.copy() for part in np.split(x, cuts, axis)][-1],
        )

    def concat(self) -> Case:
        x = self._array()
        axis = int(self._rng.integers(x.ndim))
        views = np.array_split(x, self._count(min(x.shape[axis], 300)), axis)
        parts = self._pick(views, [view.copy() for view in views])
        name = f"{len(parts)} like {_described(parts[0])} on axis {axis}"
        return Case(
            name,
            lambda: nk.concat(parts, axis),
            lambda: np.ascontiguousarray(np.concatenate(parts, axis)),
        )


OPERATIONS = [name for name in vars(Cases) if not name.startswith("_")]


def _twin(x: np.ndarray) -> np.ndarray:
    """A copy with the same strides."""
    if x.base is None:
        return x.copy("K")
    return np.ndarray(
        x.shape, x.dtype, x.base.copy("K"), x.ctypes.data - x.base.ctypes.data, x.strides
    )


def _described(x: np.ndarray) -> str:
    return f"{x.dtype} {x.shape}" + ("" if x.flags.c_contiguous else f" with strides {x.strides}")


def cases(count: int, seed: int = 0) -> Iterator[Case]:
    draws = Cases(seed)
    for n in range(count):
        case = getattr(draws, operation := OPERATIONS[n % len(OPERATIONS)])()
        yield case._replace(name=f"{operation} {case.name}")


def check(case: Case) -> None:
    """NumPy's own float16 sums stall, so they are no oracle."""
    ours, numpys = case.ours().copy(), case.numpys()
    if not (ours.dtype == np.float16 and case.name.startswith(("scatter_add", "tile_grad"))):
        np.testing.assert_array_equal(ours, numpys, case.name)


def seconds(case: Case) -> tuple[float, float]:
    """Ours and NumPy's: the least of some turns each."""
    number = math.ceil(_TURN_SECONDS / timeit.timeit(case.numpys, number=1))
    turns = [[timeit.timeit(call, number=number) for call in case[1:]] for _ in range(_ROUNDS)]
    ours, numpys = np.min(turns, axis=0) / number
    return ours, numpys


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=450)
    parser.add_argument("--seed", type=int, default=0)
    args, ratios, slow = parser.parse_args(), [], 0
    for case in cases(args.cases, args.seed):
        check(case)
        ours, numpys = seconds(case)
        ratios.append(numpys / ours)
        if ours > _FACTOR * numpys + _SLACK:
            slow += 1
            print(f"{ours * 1e6:9,.1f} us against {numpys * 1e6:9,.1f}: {case.name}", flush=True)
    mean = statistics.geometric_mean(ratios)
    print(f"{slow} of {len(ratios)} cases are over the bound; the geometric mean is {mean:.2f}x")
    sys.exit(slow > 0)


if __name__ == "__main__":
    main()
