"""Each function that a step may use, against NumPy and finite differences.

A group of expressions is one layer, with an output for each.
"""

import functools
import itertools

import numpy as np
import pytest
import scipy.special

import numbakit as nk

ROWS = {"s": (), "x": (4,), "m": (3, 4), "q": (4, 4), "t": (2, 3, 1, 2, 2), "i": (), "j": (2,)}
WEIGHTS = {"c": (), "v": (4,), "W": (4, 4), "E": (5, 4), "K": (2, 3, 4)}
NAMES = {**vars(scipy.special), "np": np, "nk": nk}

GROUPS = {
    "moves": """
        m[:, ::-1, None, 1::2]
        t[..., -1, :, ::-1][:, 1, 2:0:-1]
        m.reshape(-1, 2, 6).transpose(0, 2, 1).reshape(B, -1)
        np.moveaxis(t, (1, 2), (-1, 1)).swapaxes(-1, 2).squeeze()
        np.expand_dims(s, (1, -1)) * np.squeeze(m[:, :1], -2)[..., None] + m.mT
        np.broadcast_to(x[:, None], (B, 2, 4)) + np.broadcast_to(v, (B, 1, 4))
        q + np.broadcast_to(np.eye(4), (B, 4, 4)) + np.flip(m=q, axis=1)[:, np.array(1), None]
        np.stack([s, 2 * s, np.ones(B)], -1)
        np.stack(np.unstack(m, axis=-1)[::-1], axis=1)
        np.concatenate([m[:, :0], m, np.zeros((B, 1, 4)), x[:, None]], axis=-2)
        np.hstack([x, s[:, None], x[:, 4:]])
        np.split(m, [1, -1], axis=2)[1] * np.split(m, 2, -1)[1]
        np.tile(m, (2, 2)) + np.tile(x, 2)[:, None] + np.tile(v, (6, 2))
        np.repeat(m, 2, axis=1) + np.repeat(m, [1, 0, 5], -2) + x.repeat(1, -1)[:, None]
        np.roll(m, (1, -6), (1, 2)) + np.roll(x, 4, -1)[:, None] + np.roll(K, 5)[1]
        np.flip(t, (1, -1)).reshape(-1, 24) + np.flip(K).ravel()
        np.pad(m, ((0, 0), (1, 0), (2, 1)), constant_values=((0, 0), (1, 2), (3, 4)))
        sum(np.pad(x, ((0, 0), (5, 2)), k) for k in ("edge", "wrap", "reflect", "symmetric"))
        np.diagonal(m, 1, 1, 2) + np.diagonal(q, -1, -1, -2) + np.diag(W, 1)
        q + np.diag(v) + np.diag(v[:3], -1) + np.pad(W[:2, :2], 1)
        np.tril(m) + np.triu(q, 1)[:, 1:] * np.tril(K, k=-1)[1] + np.triu(v)[:3] + np.tril(m > 0, 9)
        np.append(x[:, 1:], s[:, None], axis=1) + np.append(v[:3], c)
        np.zeros_like(m) + np.ones_like(x, bool)[:, None] + np.full_like(m, v) + np.ones_like(v)
        np.full_like(x, s[:, None]) + np.full_like(j, 2.7).sum(1, keepdims=True)
        np.lib.stride_tricks.sliding_window_view(q, (2, 3), (1, 2))
        nk.strided_slice(m, np.s_[:, ::-2, 1]) + nk.split(x, 2, axis=1)[1]
        nk.concat([nk.tile(x, (1, 2)), *nk.split(x, sizes=[1, -1], axis=-1)[::-1]], axis=1)
        x + nk.tile(v[:2], [2]) + nk.concat(nk.split(W, 2)[::-1])[0] + nk.strided_slice(E, 1)
    """,
    "pointwise": """
        abs(m) ** x[:, None] + 2**m + abs(v) ** m + abs(m) ** c
        x ** i[:, None] + x**-3 + (x * x) ** 0.25
        np.log2(abs(x)) + np.log10(abs(x) * v**2)
        np.sign(x) * np.floor(3 * x) + np.rint(5 * x) * x + np.ceil(x) + np.trunc(3 * v)
        erf(x) + log_expit(3 * x) + erf(v) * log_expit(c)
        np.tan(x / 3) + np.arcsin(np.sin(x) / 2) * np.arccos(np.cos(v * x) / 2) + np.arctan(3 * x)
        np.arctan2(m, x[:, None]) + np.hypot(m, v) * np.arctan2(v, -2) + np.hypot(3, m)
        np.sinh(x) + np.cosh(v * x) * np.arcsinh(x) + np.arccosh(2 + x * x) + np.arctanh(x / 9)
        np.exp2(x) + np.fabs(x) * np.deg2rad(x) + np.degrees(v * x) + np.radians(np.rad2deg(x))
        np.nan_to_num(np.log(x)) + np.nan_to_num(1 / np.trunc(x), posinf=3, neginf=v) + x * v
        np.isnan(np.log(x)) + 2 * np.isfinite(1 / np.floor(x)) + 4 * np.isinf(1 / np.floor(x))
        ((x > 0) & (v > 0) | ~(x < 1)) ^ (s > 0)[:, None] ^ True
        (3 * x).astype(int) * x + x.astype(bool) + (x > 0).astype(np.float32) - (x > 0).astype(int)
        (9 * x).astype(np.int32) // 2 + (9 * x).astype(int) % -4 + 7 % (j[:, :1] + 1)
        i / 2 + np.size(m, -1) * np.where(s > 0, 1, 2)
        ((99 * x).astype(int) & 6) + ((99 * x).astype(int) | -j[:, :1]) * (~i ^ 5)[:, None]
        ~i.astype(np.uint8) + (i & (s > 0))
        (-3) ** (5 * i) + (i - 1) ** (99 + i) + i**2
        np.where(m > v, t[:, 0, :, 0, :1, 0], c) + np.maximum(m, K[0]) + np.clip(m, -1, x[:, None])
        t * t[:, :1, :, :, :1] + s[:, None, None, None, None, None] * W[:2, :2]
        (x > 0) + (v > 0) + np.logical_and(x, j[:, :1]) * True
    """,
    "reductions": """
        t.sum((1, -1)) + t.mean(axis=(-1, 1)) * t.max((1, 5)) - t.min(axis=(1, 5))
        m.var(1, ddof=1, keepdims=True) + np.std(m, axis=(1, 2), keepdims=True)
        m.std(-1) + m.var(axis=2)
        (m > 1).any(1) + 2 * (m > -1).all(axis=-2) + 4 * np.any(j, -1, keepdims=True)
        np.linalg.norm(m, axis=(1, 2)) + np.linalg.norm(x, 1, -1) + np.linalg.norm(x, np.inf, 1)
        np.linalg.norm(m, 2, axis=-1, keepdims=True) * np.linalg.norm(W) + np.linalg.norm(K, axis=0)
        np.linalg.norm(x, 3, 1) + np.linalg.norm(x, -np.inf, 1) + np.linalg.norm(x, 0.7, 1)
        np.trace(q, axis1=1, axis2=2) + m.trace(1, -2, -1) * np.trace(W)
        np.logaddexp.reduce(99 * m, axis=1) + np.logaddexp.reduce(m, (1, 2), keepdims=True)[:, 0]
        np.exp(np.logaddexp.reduce(m[:, :0], axis=1)) + np.logaddexp.reduce(W)
        m.argmax(1) + 4 * np.argmin(m, axis=-2) + W.argmax() + np.argmin(W, 0)
        np.argmax(np.floor(m), -1, keepdims=True) + (m > 0).argmin(-1)[..., None]
        np.argmax(np.log(x), 1) + 4 * np.argmin(np.log(x), 1)
        m[:, :0].sum(1) + m[:, :0].all(1) + m[:, :1].max(1) + x.sum(()) + m[:, :1].var(1)
        x * K.sum() + K.max((0, 1)) * K.std(axis=(0, 1)) + W.min(0)
        (m > 0).mean(1) + (m > 0).sum(1)
        np.broadcast_to(x[:, None], (B, 3, 4)).sum(1) + np.ones_like(m).sum(1)
    """,
    "neighbours": """
        m.prod(1) + np.prod(t, (1, 2, -1))[:, 0, :1] + np.prod(W) + m[:, :0].prod(1)
        np.prod(m * (m > -1), -1, keepdims=True) + (m > -1).prod((1, 2), keepdims=True)
        m.cumsum(1) + np.cumsum(m, axis=-1) + np.cumsum(K)[5:9] + (m > 0).cumsum(2)
        np.cumsum(t.reshape(B, -1)[:, 1:], 1) * np.cumprod(t.reshape(B, -1)[:, :-1], 1)
        np.hstack([x[:, :size].cumprod(1) for x in [x] for size in range(5)])
        np.diff(m) + np.diff(m, 2, axis=1)[..., 1:] + np.diff(m > 0) + np.diff(v)
        np.diff(x, 0) + np.diff(x, 5).sum(1, keepdims=True)
    """,
    "products": """
        m @ W + m @ q + K[0] @ q + (W @ m.mT).mT
        m @ v + v @ m.mT + (m @ x[..., None])[..., 0]
        m[:, None] @ K.mT + K @ m[:, None].mT
        np.dot(m, K.mT).sum(1) + np.dot(x, K.mT) + np.dot(c, x)[:, :2, None]
        t @ t.mT + t @ W[:2, :2]
        np.einsum("bi,ij,bj->b", x, W, x) + np.einsum("bii", q) + np.einsum("b,b->b", s, s)
        np.einsum("...i,...j->...ij", x, x) + np.einsum("ij,b...j->b...i", W, q, optimize=True)
        np.einsum("hij,bhj->bhi", K, m[:, :2]) + np.einsum("bij,hij->bhi", m, K)
        np.einsum("hij,bhi->bhj", np.tile(K, (1, 4, 2)), np.tile(m[:, :2], 3))
        np.einsum("bii->bi", q) + np.einsum("bij->bj", m) + np.einsum("b,i", s, v)
        np.einsum("bij,bij->bi", m, m[:, :1]) + np.einsum("ii,bj->bj", W, x[:, 1:])
        x @ (K @ W).reshape(6, 4).T * np.einsum("hij,hij", K, K) + np.outer(v[:3], v[:2]).ravel()
        m[..., :0] @ q[:, :0] + m[..., :0] @ W[:0] + m[..., :1] @ W[:1]
        (m > 0) @ (q > 1) + 2 * (j @ np.array([3, -1]))[:, None, None]
    """,
    "lookups": """
        E[i] + E[-1 - i] + np.take(E, i, axis=0) + E[i, ::-1] + E[2 * x.argmax(1) // 3]
        E[j] + K[1, j] + K[j % 2, i[:, None]] + v[j][..., None]
        K[j % 2, :, j] + K[i % 2, ..., None, 0].mT
        m[:, [2, 0, 2]] + m[..., np.array([[3], [3], [0]])][:, 0, :] + m[:, v.argmax() % 3][:, None]
        m[:, [0, 2], [1, -1]] + x[:, [True, False, False, True]] + E[[1, 1], 2]
        np.take(K, 9 * j) + np.take(v, 9 * j - 7, mode="wrap") + v.take(9 * j - 7, mode="clip")
        np.take(m, [1, 1, -2], axis=-1) + np.take(m, 1, 2)[..., None]
        np.take_along_axis(x, j, 1) + np.take_along_axis(v[None], j - 3, -1)
        np.take_along_axis(m, j[:, :, None], axis=1) + np.take_along_axis(K[:1], j[..., None], 1)
        np.take_along_axis(m, m.argmax(-1, keepdims=True), -1)
        x + np.take_along_axis(W, W.argmax(0)[None], 0) + E[E.argmax(0)].sum(0)
        nk.gather(np.eye(3), i) + nk.gather(m, i, axis=2, batch_dims=1)
        nk.gather(m, j, batch_dims=1) + nk.gather(m, [2, 0], axis=1) + nk.gather(np.tanh(E), j)
        nk.gather(m, m.argmin(2), batch_dims=2) + nk.gather(x, 2, axis=-1)[:, None]
        nk.gather(q, j, axis=(1, 2), batch_dims=1) + nk.gather(E, j, axis=(0, 1))
        nk.gather(K, (j % 2, i[:, None]), axis=(0, 1)) + nk.gather(K, (1, j), axis=(0, 1))
        sum(nk.gather(E, 4 * j - 2, mode=mode) for mode in ("clip", "wrap", "fill"))
        nk.gather(m, 2 * j - 1, axis=2, batch_dims=1, mode="fill", fill_value=-2.5)
        nk.gather(q, 3 * j - 1, axis=(1, 2), batch_dims=1, mode="fill", fill_value=7)
        nk.gather(E, j, mode="strict") + nk.gather(E[:0], j, mode="fill", fill_value=1)
        nk.gather(x, np.ones(B, int), batch_dims=1)
        nk.gather(np.tile(v, (B, 1)), i, batch_dims=1)
        nk.gather(t, j[:, :, None] % 2, axis=4, batch_dims=2)
        np.concatenate([E[j[:, :0]], E[j]], 1) + v * nk.gather(np.arange(3), j)[..., None]
    """,
    "matrices": """
        np.linalg.solve(q, m.mT) + np.linalg.solve(W, m.mT) + np.linalg.solve(q, v)[..., None]
        np.linalg.inv(t + 3 * np.eye(2)) + np.linalg.inv(W)[:2, :2] + np.linalg.inv(t[..., :1, :1])
        np.linalg.det(q) + np.linalg.det(W) * np.linalg.det(q[:, :3, :3] * (1 - np.eye(3)))
        np.linalg.slogdet(t).sign * np.linalg.slogdet(t).logabsdet
        np.linalg.cholesky(m @ m.mT + np.eye(3)) + np.linalg.cholesky(W @ W.T, upper=True)[1:, 1:]
    """,
}
CASES = {
    name: [line.strip() for line in text.strip().splitlines()] for name, text in GROUPS.items()
}


def step(expressions, x, state, w):
    integers = {"i": x["i"].astype(int), "j": x["j"].astype(int), "B": x["s"].shape[0]}
    return {text: eval(text, NAMES | x | w | integers) for text in expressions}, ()


def results_of(group):
    rng = np.random.default_rng(0)
    x = {key: rng.standard_normal((2, 5, *shape)) for key, shape in ROWS.items()}
    x |= {key: rng.integers(3, size=x[key].shape) + 0.5 for key in "ij"}
    w = {key: rng.standard_normal(shape) for key, shape in WEIGHTS.items()}
    layer = nk.Recurrent(functools.partial(step, CASES[group]), w, ROWS, dtype="f8")
    return x, w, layer.vjp(x)


@np.errstate(all="ignore")
def in_numpy(text, arrays):
    x = {key: arrays[key].reshape(-1, *shape) for key, shape in ROWS.items()}
    y = step([text], x, (), {key: np.array(arrays[key]) for key in WEIGHTS})[0][text]
    return y.reshape(2, 5, *y.shape[1:]).astype(float)


@pytest.mark.parametrize("group", CASES)
def test_values_and_gradients(group, rng):
    x, w, ((y, _), pullback) = results_of(group)
    for text in CASES[group]:
        np.testing.assert_allclose(
            y[text], in_numpy(text, x | w), 1e-11, 1e-12, err_msg=text, strict=True
        )
        dx, _, dw = pullback({text: (dy := rng.standard_normal(y[text].shape))})
        for key, gradient in (dx | dw).items():
            way = 1e-6 * rng.standard_normal(gradient.shape)
            ahead, behind = (in_numpy(text, x | w | {key: (x | w)[key] + d}) for d in (way, -way))
            expected = np.vdot(ahead - behind, dy) / 2
            assert np.vdot(gradient, way) == pytest.approx(expected, 1e-5, 1e-12), (text, key)


def layer_of(function, size, weights=None, dtype="f8"):
    return nk.Recurrent(lambda x, state, w: (function(x, w), ()), weights or {}, size, dtype=dtype)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_nan_infinities_and_ties(dtype):
    names = "sum", "mean", "var", "std", "max", "min", "any", "all", "argmax", "argmin", "prod"

    def function(x, w):
        reduced = [getattr(x, name)(-1) for name in names]
        reduced += (
            np.logaddexp.reduce(x, -1),
            np.linalg.norm(x, axis=1),
            np.trace(x[:, None], 0, 1, 2),
        )
        pointwise = np.sign(x), np.isnan(x), np.isfinite(x), x.astype(bool), np.rint(x), np.ceil(x)
        pointwise += np.nan_to_num(x), x.cumsum(1), x.cumprod(1), np.diff(x)
        return np.concatenate([np.stack(reduced, 1), *pointwise, (x > 0) * -(10**9) + x], 1)

    x = np.array(list(itertools.product([0, 2.5, -1.5, np.inf, -np.inf, np.nan], repeat=3)), dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(layer_of(function, 3, dtype=dtype)(x)[0], function(x, {}), 1e-6)


def test_ties_share_a_gradient_and_stop_gradient_has_none():
    def function(x, w):
        stopped = nk.stop_gradient(x[:, 0] * w["a"]) * w["a"] + nk.stop_gradient(w["a"]) * x[:, 1]
        return {
            "max": x.max(1),
            "min": x.min(1),
            "norm": np.linalg.norm(x - 2, axis=1),
            "stopped": stopped,
        }

    x = np.array([[2.0, 2, 2], [1, 5, 5]])
    _, pullback = layer_of(function, 3, {"a": 7}).vjp(x)
    np.testing.assert_allclose(pullback({"max": [3, 1]})[0], [[1, 1, 1], [0, 0.5, 0.5]])
    np.testing.assert_allclose(pullback({"min": [3, 1]})[0], [[1, 1, 1], [1, 0, 0]])
    assert not pullback({"norm": [1, 0]})[0].any()
    dx, _, grads = pullback({"stopped": [1, 1]})
    assert (dx.tolist(), grads["a"]) == ([[0, 7, 0]] * 2, 21)
    assert nk.stop_gradient(x) is x


def test_float32_integers_are_exact_or_an_error():
    def function(x, w):
        a, b = np.unstack(x.astype(int), axis=1)
        return np.stack([a**b, a & -b, a | b, a ^ ~b, (a - 9) // (b + 1), -a % (b + 1)], 1)

    layer = layer_of(function, 2, dtype="f4")
    x = np.array([[2, 23], [-3, 15], [2**24 - 2, 1], [10 - 2**24, 0], [-1, 2**23 + 1], [0, 0]])
    np.testing.assert_array_equal(layer(x)[0], function(x, {}))
    with pytest.raises(OverflowError, match=r"computed 43046720 as an int64.*16777215"):
        layer([[3, 16]])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_singular_matrices_and_pivots(dtype, rng):
    def function(x, w):
        sign, logarithm = np.linalg.slogdet(x)
        return {"det": np.linalg.det(x), "sign": sign, "log": logarithm, "inv": np.linalg.inv(x)}

    singular = [
        [[0, 1, 2], [0, 3, 5], [0, 7, 4]],
        [[1, 2, 3], [2, 4, 1], [4, 8, 9]],
        np.zeros((3, 3)),
    ]
    swaps = [np.eye(3)[list(order)] + 1e-20 for order in itertools.permutations(range(3))]
    x = np.array([*singular, *swaps], dtype)
    (y, _), pullback = layer_of(function, (3, 3), dtype=dtype).vjp(x)
    assert (y["det"][:3].tolist(), y["sign"][:3].tolist()) == ([0] * 3, [0] * 3)
    assert (y["log"][:3] == -np.inf).all()
    assert not np.isfinite(y["inv"][:3]).all(axis=(1, 2)).any()
    for key, expected in function(x[3:], {}).items():
        np.testing.assert_allclose(y[key][3:], expected, atol=1e-6)
    cofactors = np.cross(np.roll(x, -1, axis=1), np.roll(x, -2, axis=1))
    np.testing.assert_allclose(pullback({"det": np.ones(len(x))})[0], cofactors, atol=1e-5)


def test_the_largest_matrices(rng):
    def function(x, w):
        return np.linalg.solve(x, np.linalg.cholesky(x @ x.mT)) * np.linalg.det(x)[:, None, None]

    x = rng.standard_normal((5, 8, 8))
    np.testing.assert_allclose(layer_of(function, (8, 8))(x)[0], function(x, {}), 1e-8)
    with pytest.raises(ValueError, match="from 1 to 8 rows, not 9"):
        layer_of(function, (9, 9))
