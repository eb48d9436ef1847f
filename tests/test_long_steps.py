"""Steps of many operations, and processes that make many layers."""

import signal

import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_near
from tests.conftest import slow
from tests.processes import run_python, start
from tests.reference_rnn import slope
from tests.structured import looped, noise_like, pairs, trained


def check(step, weights, size, rng):
    x, state = rng.uniform(-1, 1, (2, 3, size)), (rng.uniform(-1, 1, (3, size)),)

    def objective():
        return sum(np.vdot(*pair) for pair in pairs(looped(step, weights, x, state), seeds))

    seeds = noise_like(expected := looped(step, weights, x, state), rng)
    layer = nk.Recurrent(step, weights, size, (size,), dtype="f8")
    results, gradients = trained(layer, x, state, seeds)
    for ours, theirs in pairs(results, expected):
        assert_near(ours, theirs, 1e-11)
    for ours, array in pairs(gradients, (x, state, weights)):
        direction = rng.standard_normal(array.shape)
        measured = slope(objective, array, direction, 1e-6)
        assert np.vdot(ours, direction) == pytest.approx(measured, rel=1e-6)


NEIGHBOURS = {
    "joined": lambda h, n: np.concatenate([h[:, n:], h[:, :n]], axis=1),
    "padded": lambda h, n: np.pad(h, [(0, 0), (1, 1)])[:, 1 + n :][:, :30],
    "on a grid": lambda h, n: np.roll(h.reshape(-1, 5, 6), (n, n), (1, 2)).reshape(-1, 30),
}


@pytest.mark.parametrize("kind", ["joined", *slow(["padded", "on a grid"])])
def test_a_stencil_of_many_substeps_has_a_gradient(kind, rng):
    """Each item is read by three others, so inlining all would give 3**12 copies of the first."""

    def step(x, state, w):
        h, beside = x + state[0], NEIGHBOURS[kind]
        for _ in range(12):
            h = h + w["rate"] * (beside(h, 1) + beside(h, -1) - 2 * h) ** 3
        return h, (h,)

    check(step, {"rate": np.array(0.002)}, 30, rng)


@pytest.mark.slow
def test_five_thousand_operations_and_their_gradient(rng):
    def step(x, state, w):
        h = state[0]
        for n in range(1000):
            h = h + (1 + n % 7) / 4000 * np.sin(h * w["rate"] + x)
        return h, (h,)

    check(step, {"rate": rng.uniform(0.5, 1, 5)}, 5, rng)


@pytest.mark.slow
@pytest.mark.linux
def test_dropped_layers_leave_neither_maps_nor_memory():
    code = """
        import gc, pathlib, resource, numpy as np, numbakit as nk
        from numbakit.compiler import cache

        def use_and_drop(scale):
            def step(x, state, w):
                for n in range(6):
                    x = (x @ w["matrix"]) * (scale + n)
                return x, ()
            layer = nk.Recurrent(step, {"matrix": np.eye(96)}, 96)
            layer.vjp(np.ones((2, 96)))[1](np.ones((2, 96)))

        def usage():
            gc.collect()
            maps, pages = (pathlib.Path("/proc/self", n).read_text() for n in ("maps", "statm"))
            return np.array([maps.count("\\n"), int(pages.split()[1]) * resource.getpagesize()])

        use_and_drop(0)
        cache.read_entry, cache.write_entry = lambda name: None, lambda name, data: None
        for n in range(1, 50):
            use_and_drop(n / 64)
            if n == 9:
                before = usage()
        print(*usage() - before)
    """
    maps, size = map(int, run_python(code).split())
    assert maps < 20  # the forty layers have eighty programs
    assert size < 8 << 20


@pytest.mark.slow
@pytest.mark.linux
def test_ctrl_c_ends_a_process_that_is_compiling_a_long_step():
    code = """if True:
        import atexit, signal, threading, numpy as np, numbakit as nk
        from numbakit.compiler.emitting import Function

        def step(x, state, w):
            for _ in range(count):
                x = np.sin(x)
            return x, ()

        def finish(function, original=Function.finish):
            if not finished:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                is_answered.wait()
            finished.append(original(function))

        signal.signal(signal.SIGINT, signal.default_int_handler)
        count, finished, is_answered = 1, [], threading.Event()
        nk.Recurrent(step, {}, 100)(np.ones((2, 100)))
        count = 10_000
        layer, Function.finish = nk.Recurrent(step, {}, 100), finish
        atexit.register(lambda: print("functions:", len(finished)))
        try:
            layer(np.ones((2, 100)))
        finally:
            is_answered.set()
    """
    with start("-c", code) as process:
        try:
            output = process.communicate(timeout=240)[0]
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT, output
    assert int(output.split()[-1]) <= 3  # of dozens
