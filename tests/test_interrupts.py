"""Ctrl-C and other errors: answered soon, with nothing left half done."""

import functools
import itertools
import sys

import numpy as np
import pytest

import numbakit as nk
from numbakit.backends import pieces
from numbakit.backends.cpu import threads
from numbakit.backends.cpu.rnn import linear_grad, packed
from tests.arrays import assert_near, assert_same
from tests.processes import run_python
from tests.test_narrow_steps import echo, ring_layer


def flat_results(value):
    if isinstance(value, np.ndarray):
        return [value]
    members = value.values() if isinstance(value, dict) else value
    return [array for member in members for array in flat_results(member)]


def interrupted_everywhere(call):
    """Run `call` again and again, interrupted at each place where Python looks for a signal."""

    def interrupt(frame, event, arg):
        if event in ("call", "c_return") and next(places_left) == 0:
            raise KeyboardInterrupt

    for place in itertools.count():
        places_left = itertools.count(place, -1)
        sys.setprofile(interrupt)
        try:
            call()
        except KeyboardInterrupt:
            pass
        else:
            break
        finally:
            sys.setprofile(None)
        yield
    assert place > 2


@pytest.mark.parametrize("engine", ["auto", "blas"])
@pytest.mark.parametrize(
    "advance",
    [
        lambda stream, x: stream.step(x[0]),
        lambda stream, x: stream(x),
        lambda stream, x: stream(x, lengths=[1, 2]),
    ],
    ids=["step", "chunk", "lengths"],
)
def test_an_interrupted_stream_keeps_its_state(advance, engine, rng):
    layer, x = nk.LSTM(3, 4, 3, engine=engine, rng=0), rng.random((2, 2, 3))
    stream, undisturbed = layer.stream(2), layer.stream(2)
    advance(stream, x), advance(undisturbed, x)
    before = np.stack(stream.state)
    for _ in interrupted_everywhere(lambda: advance(stream, x)):
        assert_same(np.stack(stream.state), before)
    advance(undisturbed, x)
    assert_same(np.stack(stream.state), np.stack(undisturbed.state))


def test_an_interrupted_stream_keeps_its_delay_line(rng):
    layer, state = ring_layer(echo, [300], rng), (rng.random((19, 300), "f4"),)
    stream, x = layer.stream(19, state), rng.random((5, 400, 19), "f4")
    stream(x[0]), stream(x[1])  # which binds such chunks
    for chunk in x[2:]:
        for _ in interrupted_everywhere(functools.partial(stream, chunk)):
            pass
    assert_same(stream.state[0], layer(x.reshape(-1, 19), state)[1][0])


@pytest.mark.parametrize("batch", [2, 3])
def test_an_interrupted_assignment_gives_a_stream_one_state_or_the_other(batch):
    layer, new = nk.LSTM(3, 4, 2, rng=0), np.ones((2, 2, batch, 4), np.float32)
    streams = [layer.stream(2), layer.stream(batch)]
    for _ in interrupted_everywhere(lambda: setattr(streams[0], "state", tuple(new))):
        state, x = streams[0].state, np.ones((streams[0].batch_size, 3))
        assert np.array_equal(state, new) or not np.any(state)
        assert_same(streams[0].step(x), layer(x[None], state)[0][0])
        streams[0] = layer.stream(2)


ROWS, AT = np.arange(12.0).reshape(4, 3), np.array([3, 0, 3, 1])
TILED = np.tile(ROWS, 2)
WRITES = {
    "gather": ("f8", lambda out: nk.gather(ROWS, AT, out=out)),
    "gather objects": ("O", lambda out: nk.gather(ROWS.astype("O"), AT + 1, mode="fill", out=out)),
    "gather_grad": ("f8", lambda out: nk.gather_grad(ROWS, AT, (4, 3), out=out)),
    "float16": ("f2", lambda out: nk.gather_grad(ROWS.astype("f2"), AT, (4, 3), out=out)),
    "longdouble": ("g", lambda out: nk.gather_grad(ROWS.astype("g"), AT, (4, 3), out=out)),
    "copies": ("f8", lambda out: nk.gather_grad(*MANY, (4, 3), out=out)),
    "scatter_add": ("f8", lambda out: nk.scatter_add(out, AT, ROWS)),
    "slice_grad": ("f8", lambda out: nk.strided_slice_grad(ROWS[:2], np.s_[::2], (4, 3), out=out)),
    "tile_grad": ("f8", lambda out: nk.tile_grad(TILED, 2, (4, 3), out=out)),
    "concat": ("f8", lambda out: nk.concat([ROWS[:1], ROWS[1:].astype("f4")], out=out)),
    "gemm": ("f8", lambda out: nk.gemm(ROWS, ROWS[:3], beta=2, out=out)),
}
MANY = np.ones((50_000, 3)), np.arange(50_000) % 4


@pytest.mark.parametrize(("dtype", "write"), WRITES.values(), ids=WRITES)
def test_an_interrupted_write_is_whole_or_absent(dtype, write):
    out, whole = np.full((4, 3), 7, dtype), write(np.full((4, 3), 7, dtype))
    for _ in interrupted_everywhere(lambda: write(out)):
        assert (out == 7).all() or (out == whole).all()
        out[...] = 7


def test_an_interrupted_concat_of_many_parts_is_whole_or_absent(monkeypatch):
    monkeypatch.setattr(threads, "MAX_WORDS", 2)
    parts, out = [np.ones((1, 13), "i2")] * 5, np.zeros((5, 13), "i2")
    nk.concat(parts, out=out.copy())
    for _ in interrupted_everywhere(lambda: nk.concat(parts, out=out)):
        assert len(np.unique(out)) == 1
        out[...] = 0


def test_an_interrupt_leaves_the_pool_free():
    table, indices = np.ones((1000, 64), np.float32), np.arange(9000) % 1000
    nk.gather(table, indices)
    for _ in interrupted_everywhere(lambda: nk.gather(table, indices)):
        assert threads.allowed() == threads.MOST


@pytest.fixture
def cut_finely(monkeypatch):
    def cut(rows):
        plan = packed.Bound.plan
        monkeypatch.setattr(packed.Bound, "plan", lambda *a: plan(*a)._replace(piece_rows=rows))
        monkeypatch.setattr(linear_grad, "PIECE_NS", 1)
        monkeypatch.setattr(pieces, "_PIECE_PRODUCTS", 5000)

    return cut


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("lengths", [None, [60, 3, 0, 59, 17, 60, 1, 44, 30, 30, 58] * 2])
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nk.LSTM(5, 9, 2, bidirectional=True, proj_size=4, peepholes=True, rng=0),
        lambda: nk.GRU(5, 9, reset_after=False, batch_first=True, rng=0),
    ],
    ids=["LSTM", "GRU"],
)
def test_pieces_change_no_bit(layer, lengths, rows, cut_finely, rng):
    layer = layer()
    x = rng.standard_normal((22, 60, 5) if layer.batch_first else (60, 22, 5), np.float32)

    def results():
        (y, state), pullback = layer.vjp(x, lengths=lengths)
        found = [layer(x, lengths=lengths), y, state, pullback(y, state)]
        return flat_results(
            found if layer.bidirectional else [found, layer.stream(22).step(x[:, 0])]
        )

    whole = results()
    cut_finely(rows)
    for actual, expected in zip(results(), whole, strict=True):
        assert_same(actual, expected)


def test_pieces_of_blas_products_add_up(cut_finely, rng):
    layer, x = nk.GRU(5, 9, engine="blas", dtype="f8", rng=0), rng.standard_normal((60, 7, 5))
    dy = rng.standard_normal((60, 7, 9))
    whole = flat_results(layer.vjp(x)[1](dy))
    cut_finely(2)
    for actual, expected in zip(flat_results(layer.vjp(x)[1](dy)), whole, strict=True):
        assert_near(actual, expected, 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(30, 64), (1, 2000)], ids=["many steps", "many rows"])
def test_no_kernel_of_a_long_call_gets_all_its_work(shape, monkeypatch):
    """Python answers a signal between two kernels."""
    run, kernels = threads.run, []
    monkeypatch.setattr(threads, "allowed", lambda: 1)
    monkeypatch.setattr(threads, "run", lambda *a: kernels.append(a[0].symbol) or run(*a))
    (y, _), pullback = nk.LSTM(1024, 1024, rng=0).vjp(np.ones((*shape, 1024), np.float32))
    assert kernels.count("numbakit.run_kernel_float32") > 1
    kernels.clear()
    pullback(y)
    for name in ("run", "weight_gradient"):
        assert kernels.count(f"numbakit.{name}_kernel_float32") > 1


# A shell starts its background jobs with Ctrl-C ignored.
HEED_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
FIRST_CALL = (
    HEED_CTRL_C
    + """
import sys, threading, numba, numpy as np, numbakit as nk
where, nth = {where!r}, {nth}
def hook(frame, event, arg):
    global nth
    if event == "call" and frame.f_code.co_name == where and not (nth := nth - 1):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
def job(): return {job}
{prepare}
threading.setprofile(hook), sys.setprofile(hook)
try:
    job()
except KeyboardInterrupt:
    print("interrupted")
threading.setprofile(None), sys.setprofile(None)
print(job())
"""
)
TRAINING = "nk.LSTM(32, 64, rng=0).vjp(np.ones((20, 16, 32)))[1](np.ones((20, 16, 64)))[0].sum()"


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.parametrize(
    ("where", "nth"),
    [
        ("_raw_object_cache_getbuffer", 2),
        ("_raw_object_cache_getbuffer", 7),
        ("sublist_iterator", 50),
        ("_load_threading_functions", 1),
    ],
)
def test_a_first_call_survives_an_interrupt(where, nth, tmp_path):
    code = FIRST_CALL.format(where=where, nth=nth, job=TRAINING, prepare="")
    fills_registries = where == "sublist_iterator"  # as only compiling does
    cache = {"NUMBA_CACHE_DIR": tmp_path} if fills_registries else {}
    assert run_python(code, **cache).split() == ["interrupted", str(eval(TRAINING))]


@pytest.mark.slow
@pytest.mark.linux
def test_a_first_call_inside_njit_survives_an_interrupt():
    prepare = "tile = numba.njit(lambda x: nk.tile(x, 3).sum()); numba.njit(lambda: 0)()"
    options = {"where": "_raw_object_cache_getbuffer", "nth": 2}  # for loaded code, and for new
    code = FIRST_CALL.format(job="tile(np.arange(4))", prepare=prepare, **options)
    assert run_python(code).split() == ["interrupted", "18"]


@pytest.mark.slow
@pytest.mark.linux
def test_an_interrupt_does_not_wait_for_the_compiler():
    code = f"""
        {HEED_CTRL_C}
        import threading
        from numbakit.compiler.building import compiled_once
        answered, built = threading.Event(), []
        inner = compiled_once(lambda: built.append("inner"))
        @compiled_once
        def outer():
            if not answered.is_set():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                answered.wait()
            inner()
            built.append("outer")
        try:
            outer()
        except KeyboardInterrupt:
            answered.set()
        for thread in set(threading.enumerate()) - {{threading.main_thread()}}:
            thread.join()
        print(built)
        outer()
        print(built)
    """
    assert run_python(code).splitlines() == ["[]", "['inner', 'outer']"]


@pytest.mark.slow
@pytest.mark.linux
def test_running_out_of_memory_changes_nothing():
    code = """
        import pathlib, resource, numpy as np, numbakit as nk
        stream, x = nk.GRU(4, 256, 2, rng=0).stream(64), np.ones((1600, 64, 4), "f4")
        grad, at = np.ones((200_000, 256), "f2"), np.arange(200_000) % 999
        out = np.empty((999, 256), "f2")
        calls = [
            lambda n: stream(x[:n]),
            lambda n: nk.gather_grad(grad[:n], at[:n], out.shape, out=out),
        ]
        for call in calls:
            call(1000)
        stream.reset(), out.fill(7)
        pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (160 << 20), -1))
        for call in calls:
            try:
                call(None)
            except MemoryError:
                print(stream.state.any(), np.unique(out))
    """
    assert run_python(code).splitlines() == ["False [7.]"] * 2
