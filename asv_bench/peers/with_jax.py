import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from asv_bench.benchmarks.workloads import Call

VERSION = jax.__version__


def _jitted(function: Callable[..., Any], *arrays: Any) -> Call:
    compiled, inputs = jax.jit(function), jax.tree.map(jnp.array, arrays)
    return lambda: compiled(*inputs).block_until_ready()


def gather(table: np.ndarray, draws: list[np.ndarray], axis: int) -> Call:
    take = jax.jit(lambda table, indices: jnp.take(table, indices, axis, mode="clip"))
    array, fresh = jnp.array(table), itertools.cycle([jnp.array(draw) for draw in draws])
    return lambda: take(array, next(fresh)).block_until_ready()


def gather_grad(grad: np.ndarray, indices: np.ndarray, shape: tuple[int, int]) -> Call:
    return _jitted(lambda rows, at: jnp.zeros(shape, rows.dtype).at[at].add(rows), grad, indices)


def _lstm(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    w_ih, w_hh, b_ih, b_hh = weights

    def step(state: Any, from_input: jax.Array) -> Any:
        h, c = state
        i, f, g, o = jnp.split(from_input + h @ w_hh, 4, axis=1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((x.shape[1], len(w_hh)), x.dtype)
    return jax.lax.scan(step, (zeros, zeros), x @ w_ih + (b_ih + b_hh))[1]


def lstm(weights: dict[str, np.ndarray], x: np.ndarray) -> Call:
    return _jitted(_lstm, [w.T for w in weights.values()], x)


def lstm_training(weights: dict[str, np.ndarray], x: np.ndarray, dy: np.ndarray) -> Call:
    gradients = jax.jit(lambda weights, x, dy: jax.vjp(_lstm, weights, x)[1](dy))
    inputs = jax.tree.map(jnp.array, ([w.T for w in weights.values()], x, dy))
    return lambda: jax.block_until_ready(gradients(*inputs))[1]
