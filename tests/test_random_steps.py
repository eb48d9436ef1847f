"""Seeded random step functions, against themselves on real arrays and finite differences."""

import numpy as np
import pytest
from scipy.special import expit

import numbakit as nk
from tests.arrays import assert_fresh, assert_near, assert_same
from tests.cells import looped, trained
from tests.conftest import slow
from tests.reference_rnn import slope

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.not_on_sycl]

LAST = {"axis": -1, "keepdims": True}
UNARY = [
    *(np.tanh, expit, np.sin, np.cos, np.negative, np.abs),
    lambda v: np.exp(np.tanh(v)),
    lambda v: np.expm1(-np.square(v)),
    lambda v: np.log(1.5 + np.sin(v)),
    lambda v: np.log1p(v * v),
    lambda v: np.sqrt(v**2 + 1),
    lambda v: (2 + np.cos(v)) ** -1.5,
    lambda v: np.tanh(v) ** 3,
    lambda v: np.clip(v, -0.4321, 0.5678),
    lambda v: v - v.mean(**LAST),
    lambda v: v / np.sqrt(np.var(v, **LAST) + 1),
    lambda v: np.tanh(v.sum(**LAST)),
    lambda v: np.max(v, **LAST),
]
BINARY = [
    *(np.add, np.subtract, np.maximum, np.minimum, np.logaddexp),
    lambda a, b: a * np.tanh(b),
    lambda a, b: a / (1 + b * b),
    lambda a, b: np.where(a > 0.1234, b, 0.5 * a),
    lambda a, b: (a <= 0.2345) * b,
]


class RandomStep:
    """It makes the same choices at every call, and draws each weight when it first needs it."""

    def __init__(self, seed, widths, state_sizes):
        self.seed, self.widths, self.state_sizes, self.weights = seed, widths, state_sizes, {}

    def __call__(self, x, state, w):
        rng, values, used = np.random.default_rng(self.seed), [x, *state], []

        def pick(choices):
            return choices[rng.integers(len(choices))]

        def recent():
            return pick(values[-3:] if rng.random() < 0.6 else values)

        def weight(*shape):
            alike = [key for key in used if self.weights[key].shape == shape]
            key = pick(alike) if alike and rng.random() < 0.3 else f"w{len(used)}"
            if key not in self.weights:
                draw = np.random.default_rng([self.seed, len(used)]).standard_normal
                self.weights[key] = np.asarray(draw(shape) / np.sqrt(max(shape, default=1)))
            used.append(key)
            return w[key]

        def matrix(depth, width):
            forms = [
                lambda: weight(depth, width),
                lambda: weight(width, depth).T,
                lambda: weight(depth + 1, width + 2)[1:, :width],
                lambda: np.tanh(weight(depth, width)) * weight(width),
                lambda: weight(depth, 2) @ weight(2, width),
            ]
            return pick(forms)()

        def fitted(v, width):
            spare = v.shape[1] - width
            if spare >= 0 and rng.random() < 0.7:
                start = rng.integers(spare + 1)
                return v[:, start : start + width]
            if spare < 0 and rng.random() < 0.3:
                return np.concatenate([fitted(recent(), -spare), v], axis=1)
            return v @ matrix(v.shape[1], width)

        def operand(width):
            forms = [lambda: fitted(recent(), width)] * 3
            forms += [lambda: fitted(recent(), 1), lambda: weight(width), weight, lambda: 0.3]
            return pick([*forms, lambda: np.linspace(-1, 1, width)])()

        for _ in range(rng.integers(2, 14)):
            v, kind = recent(), rng.integers(6)
            if kind == 0:
                values.append(pick(UNARY)(v))
            elif kind == 1:
                gates, units = rng.integers(1, 4), pick(self.widths)
                values += np.split(v @ matrix(v.shape[1], gates * units), gates, axis=-1)
            elif kind == 2:
                values.append(np.concatenate([v, recent()], axis=-1))
            else:
                values.append(pick(BINARY)(*[v, operand(v.shape[1])][:: pick([1, -1])]))
        after = [
            pick([np.tanh, np.tanh, lambda v: v])(fitted(recent(), n)) for n in self.state_sizes
        ]
        return np.concatenate([values[-1], recent()], axis=-1), tuple(after)


def check(seed, widths, steps, batch):
    rng = np.random.default_rng(seed)
    inputs, *sizes = rng.choice(widths, rng.integers(1, 5)).tolist()
    step, x = RandomStep(seed, widths, sizes), rng.standard_normal((steps, batch, inputs))
    state, d_state = (tuple(rng.standard_normal((batch, n)) for n in sizes) for _ in range(2))
    lengths = rng.integers(steps + 1, size=batch) if rng.random() < 0.4 else None
    reverse, weights = bool(rng.random() < 0.3), step.weights

    def reference():
        return looped(step, weights, x, state, lengths, reverse)

    expected = reference()
    dy = rng.standard_normal(expected[0].shape)
    layers = [
        nk.Recurrent(step, weights, inputs, sizes, reverse=reverse, dtype="f8", engine=engine)
        for engine in ("auto", "blas")
    ]
    results, by_blas = (trained(layer, x, state, dy, d_state, lengths) for layer in layers)
    y, last = layers[0](x, state, lengths=lengths)
    for ours, recorded, theirs in zip((y, *last), results, expected, strict=False):
        assert_near(ours, theirs, 1e-11)
        assert_near(recorded, theirs, 1e-11)
    for n, (ours, theirs) in enumerate(zip(results, by_blas, strict=True)):
        assert_near(ours, theirs, 1e-11)
        assert_fresh(ours, x, dy, *state, *results[:n])
    for ours, array in zip(results[len(expected) :], [x, *state, *weights.values()], strict=True):
        direction = rng.standard_normal(array.shape) / np.sqrt(array.size)
        measured = slope(
            lambda: sum(map(np.vdot, reference(), (dy, *d_state))), array, direction, 1e-7
        )
        assert np.vdot(ours, direction) == pytest.approx(measured, rel=1e-5, abs=1e-5)
    return layers[0], x, state, dy, d_state, lengths


@pytest.mark.parametrize("seed", [*range(6), *slow(range(6, 30))])
def test_small_steps(seed):
    check(seed, [1, 2, 5, 8], 4, 3)


@pytest.mark.host_only
@pytest.mark.parametrize("seed", [*range(100, 105), *slow(range(105, 170))])
def test_large_steps_on_any_threads(seed, on_each_thread_count):
    layer, *arguments = check(seed, [1, 17, 70, 200], 9, batch := [1, 3, 12][seed % 3])
    rows = batch if (lengths := arguments[-1]) is None else np.count_nonzero(lengths)
    results = on_each_thread_count(lambda: trained(layer, *arguments), may_be_shared=rows > 1)
    for one, many in zip(*results, strict=True):
        assert_same(one, many)
