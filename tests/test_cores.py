"""Fewer cores than threads: quotas, and resting the threads. How fast that is, is a benchmark."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import numbakit as nk
from numbakit.backends.cpu import cores, threads
from tests.processes import run_python

V1 = "4:memory:/jobs/a\n3:cpu,cpuacct:/jobs/a\n0::/\n"


@pytest.fixture
def threads_never_rest():
    """Here they do."""


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/\n", {"cpu.max": "max 100000"}, math.inf),
        ("0::/a/b\n", {"a/cpu.max": "20000 10000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/a/b\n", {"a/cpu.max": "8 1", "a/b/cpu.max": "50000 100000", "c/cpu.max": "1 9"}, 0.5),
        (V1, version_1("cpu,cpuacct/jobs/a", "300000") | version_1("cpu,cpuacct", "-1"), 3),
        (V1, version_1("cpu,cpuacct", "200000"), 2),  # a container, whose own group is the top
        ("3:cpuacct,cpu:/a\n", version_1("cpu,cpuacct/a", "300000"), 3),
        ("3:cpu,cpuacct:/a\n", version_1("cpuacct,cpu/a", "300000"), 3),
        ("3:cpuacct,cpu:/docker/a\n", version_1("cpu", "50000"), 0.5),
        ("3:cpu:/a\n2:cpuset:/b\n", version_1("cpu/b", "1") | version_1("cpuset/a", "1"), math.inf),
        (V1, {}, math.inf),
        (None, {}, math.inf),
    ],
)
def test_the_quota_is_the_least_of_all_groups_above(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.quota(tmp_path) == expected


@pytest.fixture
def simulate(monkeypatch):
    """Gives the time that a runner's calls take on a made-up clock, over their serial time."""
    clock = SimpleNamespace(now=0.0)

    def alone(*arguments):
        clock.now += clock.serial

    def together(*arguments):
        clock.now += clock.parallel
        threads._report[0] = round((clock.serial - clock.parallel) * 1e9)
        threads._report[1] = round(clock.parallel * 1e9)

    monkeypatch.setattr(threads, "ledger", cores.Ledger())
    monkeypatch.setattr(threads, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(threads, "serial_form", lambda: alone)
    monkeypatch.setattr(threads, "parallel_form", lambda: together)
    run = threads.runner(None, workers=2)

    def ratio(calls, serial, parallel):
        clock.now, clock.serial, clock.parallel = 0.0, serial, parallel
        for _ in range(calls):
            run(None)
        return clock.now / (calls * serial)

    return ratio


@pytest.mark.parametrize("serial", [2e-5, 1e-4, 3e-3])
@pytest.mark.parametrize("stall", [3e-5, 4e-3, 5e-2])
def test_the_ledger_bounds_the_loss_and_tries_again(simulate, serial, stall):
    calls = int(4 / serial)
    assert simulate(calls, serial, serial / 2) == pytest.approx(0.5)
    assert simulate(calls, serial, serial + stall) < 1.1
    assert simulate(calls, serial, serial / 2) < 0.7


def test_the_ledger_forgives_a_hiccup(simulate):
    simulate(1000, 1e-4, 5e-5)
    simulate(1, 1e-4, 3e-3)
    assert simulate(10, 1e-4, 5e-5) == pytest.approx(0.5)


@pytest.mark.skipif(threads.MOST < 2, reason="needs two threads")
def test_each_worker_reports_the_time_of_its_own_work():
    """A tick is at most 50 ns, and no core moves these 25 MB in 50 us."""
    table, indices = np.ones((1000, 128), np.float32), np.arange(50_000 * threads.MOST) % 1000
    threads.ledger.rest = 0.0
    nk.gather(table, indices)
    assert min(threads._report[2:]) > 1000


@pytest.mark.slow
@pytest.mark.linux
def test_threads_on_one_core_are_rested_and_tried_again():
    code = """
        import contextlib, os, numpy as np, numbakit as nk
        from numbakit.backends.cpu import threads
        from numbakit.backends import shortcuts
        shortcuts.forced = False
        stream, x = nk.LSTM(256, 512, rng=0).stream(), np.ones(256, "f4")
        layer, table, at = nk.GRU(256, 256, rng=0), np.ones((999, 128), "f4"), np.arange(999)
        steps = np.ones((10, 256), "f4")
        calls = lambda: stream.step(x), lambda: nk.gather(table, at), lambda: layer(steps)
        for call in calls:
            call()
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):  # a compiler's thread may be ending
                os.sched_setaffinity(int(thread), {min(os.sched_getaffinity(0))})
        for call in calls:
            for is_resting in (False, True, False):
                while (threads.ledger.rest > 0) != is_resting:
                    call()
        print("done")
    """
    assert run_python(code, NUMBA_NUM_THREADS=2, NUMBA_THREADING_LAYER="omp") == "done"


@pytest.mark.slow
@pytest.mark.linux
def test_a_quota_leaves_the_other_threads_asleep():
    code = """
        import os, pathlib, time, numba
        read = pathlib.Path.read_text
        files = {"/proc/self/cgroup": "0::/", "/sys/fs/cgroup/cpu.max": "250000 100000"}
        pathlib.Path.read_text = lambda path, *a, **k: files.get(str(path)) or read(path, *a, **k)
        from tests.workload import digest
        import scipy.linalg
        count = lambda: len(os.listdir("/proc/self/task"))
        before = count()
        digest()
        deadline = time.monotonic() + 10
        while count() - before > 1 and time.monotonic() < deadline:
            time.sleep(0.01)  # a compiler's thread may be ending
        print(count() - before, numba.get_num_threads())
    """
    assert run_python(code, NUMBA_NUM_THREADS=8, NUMBA_THREADING_LAYER="omp") == "1 8"
