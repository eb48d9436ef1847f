"""The same bits from many threads, after a fork, on every threading layer and with few cores."""

import os
import sys
import threading
from importlib import metadata
from pathlib import Path

import numba
import numpy as np
import pytest

import numbakit as nk
from numbakit.backends.cpu import blas_gate, threads
from numbakit.compiler import modes
from tests.processes import ROOT, run_python
from tests.workload import digest


@pytest.fixture(scope="module")
def expected():
    return digest()


@pytest.fixture(params=["workqueue", "omp", "tbb"])
def layer(request):
    """The environment that selects a threading layer."""
    environment = {"NUMBA_THREADING_LAYER": request.param, "NUMBA_NUM_THREADS": 4}
    if request.param == "tbb":
        if not os.environ.get("NUMBAKIT_REQUIRE_PEERS") and not any(
            metadata.distributions(name="tbb")
        ):
            pytest.skip("TBB is not installed")
        environment["LD_LIBRARY_PATH"] = Path(sys.prefix, "lib")
    elif request.param == "omp":
        pytest.importorskip("numba.np.ufunc.omppool", exc_type=ImportError)
    return environment


def test_many_python_threads(layer, expected):
    code = """
        import numba
        from concurrent.futures import ThreadPoolExecutor
        from tests.workload import digest
        with ThreadPoolExecutor(6) as pool:
            print(*set(pool.map(lambda _: digest(), range(18))), numba.threading_layer())
    """
    assert run_python(code, **layer).split() == [expected, layer["NUMBA_THREADING_LAYER"]]


@pytest.mark.linux
def test_after_fork(layer, expected):
    code = """
        import multiprocessing
        from tests.workload import digest
        first = digest()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            children = [pool.apply_async(digest).get(60) for _ in range(3)]
        print(*{first, *children, digest()})
    """
    assert run_python(code, **layer, PYTHONWARNINGS="ignore::DeprecationWarning") == expected


@pytest.mark.slow
@pytest.mark.linux
def test_imported_after_a_fork_from_a_running_pool(expected):
    code = """
        import os, numba, numpy as np
        numba.njit(parallel=True)(lambda x: x + 1)(np.ones(10_000))
        if os.fork() == 0:
            from tests.workload import digest
            print(digest(), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    assert run_python(code, PYTHONWARNINGS="ignore::DeprecationWarning") == expected


WORKER = """
import ctypes

def load_openmp():  # as PyTorch does
    return ctypes.CDLL("libgomp.so.1")

def start_openmp():
    idle = ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p)
    load_openmp().GOMP_parallel(idle, None, 2, 0)

def work():
    load_openmp()
    import numpy as np, numbakit as nk
    nk.gather_grad(np.ones((9999, 128), "f4"), np.arange(9999), (9999, 128))
    from numbakit.backends.cpu import threads
    return "threads" if threads._report[3] else "serial"
"""


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.skipif(threads.MOST < 2, reason="needs two threads")
@pytest.mark.parametrize(
    ("method", "in_parent", "outcome"),
    [
        ("forkserver", "", "threads"),
        ("forkserver", "load_openmp(); import numbakit", "threads"),
        ("forkserver", "start_openmp()", "serial"),
        ("fork", "", "threads"),
        ("fork", "start_openmp(); import numbakit", "serial"),
    ],
)
def test_a_worker_has_threads_unless_its_parent_had_a_pool(method, in_parent, outcome, tmp_path):
    pytest.importorskip("numba.np.ufunc.omppool", exc_type=ImportError)
    (tmp_path / "worker.py").write_text(WORKER + in_parent)
    code = f"""
        import multiprocessing, worker
        multiprocessing.set_forkserver_preload(["worker"])
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            print(pool.apply_async(worker.work).get(200))
            pool.close()
            pool.join()  # a worker that is killed leaves its semaphores, and Python warns of them
    """
    options = {"NUMBA_THREADING_LAYER": "omp", "PYTHONWARNINGS": "ignore::DeprecationWarning"}
    assert run_python(code, PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}", **options) == outcome


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3, 16])
def test_any_thread_count_on_one_core(count, expected):
    code = """
        import os
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from tests.workload import digest
        print(digest())
    """
    assert run_python(code, NUMBA_NUM_THREADS=count) == expected


def test_one_layer_shared_by_threads():
    code = """
        import numpy as np, numbakit as nk
        from concurrent.futures import ThreadPoolExecutor
        layer = nk.LSTM(40, 100, rng=0)
        inputs = np.random.default_rng(0).random((24, 40, 20, 40), np.float32)
        def step(x):
            (y, _), pullback = layer.vjp(x)
            return layer(x)[0].tobytes() + pullback(y)[2]["weight_hh_l0"].tobytes()
        with ThreadPoolExecutor(6) as pool:
            print(list(pool.map(step, inputs)) == list(map(step, inputs)))
    """
    assert run_python(code) == "True"


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.parametrize(
    "job",
    [
        "nk.LSTM(8, 16, rng=0).vjp(np.ones((50, 32, 8)), lengths=np.arange(32) + 1)[0]",
        "shared.vjp(np.ones((9, 64, 8)))[0]",
        "nk.GRU(128, 256, engine='blas', rng=0)(np.ones((5, 64, 128)))",
    ],
    ids=["lengths", "dropout", "blas"],
)
def test_a_child_forked_while_other_threads_run_a_layer(job):
    code = f"""
        import os, signal, threading, numpy as np, numbakit as nk
        shared = nk.GRU(8, 99, 2, dropout=0.5, rng=0)
        def job(): return {job}
        def serve():
            while True:
                job()
        job()
        for _ in range(2):
            threading.Thread(target=serve, daemon=True).start()
        for _ in range(80):
            if os.fork() == 0:
                signal.alarm(60)
                os._exit(0 if job()[0].any() else 1)
            if status := os.wait()[1]:
                break
        print(status, flush=True)
        os._exit(0)
    """
    assert run_python(code, PYTHONWARNINGS="ignore::DeprecationWarning") == "0"


def test_a_fork_waits_for_the_calls_in_blas():
    nk.gemm(np.ones((2, 2)), np.ones((2, 2)))
    fork = threading.Thread(target=blas_gate._close, daemon=True)
    blas_gate._counters[blas_gate._CALLS] += 1
    fork.start()
    fork.join(0.1)
    has_waited = fork.is_alive()
    blas_gate._counters[blas_gate._CALLS] -= 1
    fork.join()
    blas_gate._open()
    assert has_waited


@pytest.mark.slow
def test_a_thread_with_the_least_stack_that_the_docs_allow(expected):
    code = """
        import threading, numpy as np, numbakit as nk
        from tests.workload import digest
        def work():
            nk.LSTM(3, 4, dtype="f8").vjp(np.ones((2, 3)))[1](None)
            nk.tile_grad(np.ones((999, 8)).T, (1, 9), (8, 111))
            nk.tile_grad(np.ones((8, 999)).T, (1, 8), (999, 1))
            print(digest(), threading.stack_size())
        threading.stack_size(256 << 10)
        threading.Thread(target=work).start()
    """
    assert run_python(code).split() == [expected, str(256 << 10)]


def test_every_thread_takes_the_callers_treatment_of_subnormals(torch, monkeypatch):
    tiny, rows = np.full((4000, 500), 1e-40, np.float32), np.arange(4000)
    for is_flushed in (False, True, False):
        monkeypatch.setattr(threads.ledger, "rest", 0.0)
        if not torch.set_flush_denormal(is_flushed):
            pytest.skip("this processor has no such mode")
        try:
            sums = nk.gather_grad(tiny, rows, tiny.shape)
        finally:
            torch.set_flush_denormal(False)
        assert (sums == (0 if is_flushed else tiny)).all()


@pytest.mark.slow
def test_a_caller_that_flushes_subnormals_keeps_its_mode_and_lends_it_to_every_thread():
    flush = numba.njit(lambda: modes.flush_subnormals())
    restore = numba.njit("void(int32)")(lambda mode: modes.restore_mode(mode))
    tiny, rows = np.full((4000, 500), 1e-40, np.float32), np.arange(4000)
    layer, x = nk.GRU(3, 4, rng=0), np.ones((2, 3))
    layer(x)
    assert nk.gather_grad(tiny, rows, tiny.shape).all()  # the threads start without the mode
    mode = flush()
    try:
        layer(x)
        sums = nk.gather_grad(tiny, rows, tiny.shape)
    finally:
        restore(mode)
    assert not sums.any()
    assert nk.gather_grad(tiny, rows, tiny.shape).all()
