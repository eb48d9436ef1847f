"""A job large enough for every parallel kernel, for tests that start other processes."""

import hashlib
from unittest import mock

import numpy as np

import numbakit as nk
from numbakit.backends.cpu import cores, threads


def digest():
    threads.ledger.rest = 0.0  # or a busy machine would compare one thread with itself
    with mock.patch.object(cores, "_LONGEST_REST", 0.0):
        return _digest()


def _digest():
    rng = np.random.default_rng(0)
    table, indices = rng.random((5000, 40), np.float32), rng.integers(5000, size=(30, 400))
    rows = nk.gather(table, indices)
    results = [rows, *(nk.gather_grad(rows, indices % n, (n, 40)) for n in (7, 5000))]
    results += [nk.strided_slice(rows, np.s_[..., ::-2]), nk.concat(nk.split(rows, 8, 2), 1)]
    results += [nk.tile(table, (2, 3)), nk.tile_grad(rows, (30, 100, 1), (1, 4, 40))]
    for batch, hidden in ((1, 300), (50, 40), (9, 200)):
        (y, _), pullback = nk.LSTM(40, hidden, rng=0).vjp(rows[:, :batch])
        dx, _, grads = pullback(y)
        results += [y, dx, *grads.values()]
    gru, lengths = nk.GRU(40, 100, reset_after=False, rng=0), np.arange(31)
    (y, _), pullback = gru.vjp(rows[:, :31], lengths=lengths)
    stream = nk.GRU(40, 500, rng=0).stream()
    results += [y, *pullback(y)[2].values(), *map(stream.step, rows[:, 0])]
    return hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()
