import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from asv_bench.benchmarks.cells import cells
from asv_bench.benchmarks.copies import tiles_of
from asv_bench.benchmarks.recurrences import Library, Recurrence
from asv_bench.benchmarks.workloads import Call, Points, Shape, Weights, first
from asv_bench.peers import advance, bag_numbers

VERSION = jax.__version__
LIBRARY = Library(jnp, jax.nn.sigmoid, jax.lax.stop_gradient)
_UNROLLS = 1, 4


def _jitted(function: Callable[..., Any], *arrays: Any) -> Call:
    compiled, inputs = jax.jit(function), jax.tree.map(jnp.array, arrays)
    return lambda: compiled(*inputs).block_until_ready()


def gather(table: np.ndarray, draws: list[np.ndarray], axis: int) -> Call:
    take = jax.jit(lambda table, indices: jnp.take(table, indices, axis, mode="clip"))
    array, fresh = jnp.array(table), itertools.cycle([jnp.array(draw) for draw in draws])
    return lambda: take(array, next(fresh)).block_until_ready()


def gather_grad(grad: np.ndarray, indices: np.ndarray, shape: tuple[int, int]) -> Call:
    return _jitted(lambda rows, at: jnp.zeros(shape, rows.dtype).at[at].add(rows), grad, indices)


def gather_reduce(table: Any, draws: list[Any], offsets: Any, reduce: str, weights: Any) -> Call:
    @jax.jit
    def reduced(table: Any, indices: Any, numbers: Any, sizes: Any, weights: Any) -> Any:
        rows = jnp.take(table, indices, 0, mode="clip")
        rows = rows if weights is None else rows * weights[:, None]
        fold = jax.ops.segment_max if reduce == "max" else jax.ops.segment_sum
        result = fold(rows, numbers, len(sizes), indices_are_sorted=True)
        return jnp.where(sizes > 0, result / sizes if reduce == "mean" else result, 0)

    array, fresh = jnp.array(table), itertools.cycle([jnp.array(draw) for draw in draws])
    rest = jax.tree.map(jnp.array, (bag_numbers(offsets), np.diff(offsets)[:, None], weights))
    return lambda: reduced(array, next(fresh), *rest).block_until_ready()


def _in_place(update: Callable[..., Any], target: np.ndarray, *arrays: Any) -> Call:
    compiled = jax.jit(update, donate_argnums=0)
    own, inputs = jax.tree.map(jnp.array, (target, arrays))

    def call() -> Any:
        nonlocal own
        return (own := compiled(own, *inputs).block_until_ready())

    return call


def scatter_max(target: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> Call:
    return _in_place(lambda own, at, rows: own.at[at].max(rows), target, indices, updates)


def gather_points(grid: np.ndarray, points: Points) -> Call:
    return _jitted(lambda grid, points: grid[points], grid, points)


def add_points(grid: np.ndarray, points: Points, updates: np.ndarray) -> Call:
    return _in_place(lambda own, at, values: own.at[at].add(values), grid, points, updates)


def strided_slice(x: np.ndarray, key: Any, order: Shape) -> Call:
    return _jitted(lambda x: x.transpose(order)[key], x)


def slice_grad(grad: np.ndarray, key: Any, shape: Shape) -> list[Call]:
    like = jax.ShapeDtypeStruct(shape, grad.dtype)
    return [
        _jitted(lambda grad: jnp.zeros(shape, grad.dtype).at[key].set(grad), grad),
        _jitted(lambda grad: jax.linear_transpose(lambda x: x[key], like)(grad)[0], grad),
    ]


def slice_assign(x: np.ndarray, key: Any, value: np.ndarray) -> Call:
    assign = jax.jit(lambda x, value: x.at[key].set(value), donate_argnums=0)  # in place
    target, values = jnp.array(x), jnp.array(value)

    def call() -> jax.Array:
        nonlocal target
        target = assign(target, values).block_until_ready()
        return target

    return call


def tile(x: np.ndarray, multiples: Shape) -> Call:
    return _jitted(lambda x: jnp.tile(x, multiples), x)


def tile_grad(grad: np.ndarray, multiples: Shape, shape: Shape) -> Call:
    view, axes = tiles_of(grad, multiples, shape)
    return _jitted(lambda view: view.sum(axes), view)


def split(x: np.ndarray, num: int, axis: int) -> Call:
    cut, whole = jax.jit(lambda x: jnp.split(x, num, axis)), jnp.array(x)
    return lambda: jax.block_until_ready(cut(whole))


def concat(parts: list[np.ndarray], axis: int) -> Call:
    return _jitted(lambda *parts: jnp.concatenate(parts, axis), *parts)


def _scan(cell: str, weights: list[jax.Array], x: jax.Array) -> jax.Array:
    w_ih, w_hh, b_ih, b_hh = weights

    def step(state: Any, from_x: jax.Array) -> Any:
        from_h = state[0] @ w_hh if cell == "LSTM" else state[0] @ w_hh + b_hh
        state = advance(cell, jnp, jax.nn.sigmoid, from_x, from_h, *state)
        return state, state[0]

    zeros = jnp.zeros((x.shape[1], len(w_hh)), x.dtype)
    bias = b_ih + b_hh if cell == "LSTM" else b_ih
    return jax.lax.scan(step, (zeros, zeros), x @ w_ih + bias)[1]


def layer(cell: str, weights: Weights, x: np.ndarray) -> Call:
    return _jitted(functools.partial(_scan, cell), [w.T for w in weights.values()], x)


def training(cell: str, weights: Weights, x: np.ndarray, dy: np.ndarray) -> Call:
    gradients = jax.jit(lambda w, x, dy: jax.vjp(functools.partial(_scan, cell), w, x)[1](dy))
    inputs = jax.tree.map(jnp.array, ([w.T for w in weights.values()], x, dy))
    return lambda: jax.block_until_ready(gradients(*inputs))[1]


def _hoisted_scan(name: str, sizes: Shape, weights: Any, x: jax.Array) -> jax.Array:
    own = cells(*sizes[2:], jnp, jax.nn.sigmoid)[name]

    def step(state: Any, from_x: Any) -> Any:
        state = own.within(from_x, state, weights)
        return state, state[0]

    zeros = (jnp.zeros((sizes[1], sizes[3]), x.dtype),) * own.states
    return own.after(jax.lax.scan(step, zeros, own.before(x, weights))[1], x, weights)


def cell(_: Any, name: str, sizes: Shape, weights: Weights, x: np.ndarray) -> Call:
    return _jitted(functools.partial(_hoisted_scan, name, sizes), weights, x)


def cell_training(_: Any, name: str, sizes: Shape, *arrays: Any) -> Call:
    scan = functools.partial(_hoisted_scan, name, sizes)
    gradients = jax.jit(lambda w, x, dy: jax.vjp(scan, w, x)[1](dy))
    inputs = jax.tree.map(jnp.array, arrays)
    return lambda: jax.block_until_ready(gradients(*inputs))[1]


def scanned(own: Recurrence, unroll: int = 1, checkpoint: bool = False) -> Callable[..., Any]:
    """From x, the first state and the weights to the outputs and the last state."""

    def run(x: Any, state: Any, weights: Any) -> Any:
        def step(state: Any, x: Any) -> Any:
            return own.step(x, state, weights, LIBRARY)[::-1]

        body = jax.checkpoint(step) if checkpoint else step
        return jax.lax.scan(body, state, x, unroll=unroll)[::-1]

    return run


def _in_dtype(dtype: str, function: Callable[..., Any], *arrays: Any) -> Call:
    precision = functools.partial(jax.enable_x64, dtype == "float64")
    with precision():
        compiled, inputs = jax.jit(function), jax.tree.map(jnp.array, arrays)

    def call() -> Any:
        with precision():
            return first(jax.block_until_ready(compiled(*inputs))[0])

    return call


def recurrence(own: Recurrence, *arrays: Any) -> list[Call]:
    return [_in_dtype(own.dtype, scanned(own, unroll), *arrays) for unroll in _UNROLLS]


def recurrence_training(own: Recurrence, *arrays: Any) -> list[Call]:
    def gradients(run: Any, x: Any, state: Any, weights: Any, dy: Any) -> Any:
        return jax.vjp(lambda *given: run(*given)[0], x, state, weights)[1](dy)

    return [
        _in_dtype(own.dtype, functools.partial(gradients, scanned(own, *way)), *arrays)
        for way in itertools.product(_UNROLLS, (False, True))
    ]
