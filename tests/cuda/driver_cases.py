"""What the backend asks of the driver. `test_driver` runs these, in a process of their own."""

import gc
import re

import numpy as np
import pytest

import numbakit as nk
from numbakit.cli import main
from tests.cuda.driver_double import CONTEXT, MEMORY, Driver


@pytest.fixture(scope="module")
def installed():
    driver = Driver()
    driver.install()
    return driver


@pytest.fixture
def driver(installed):
    installed.log.clear()
    return installed


class Foreign:
    """An array of a library that numbakit does not know."""

    def __init__(self, driver, shape, stream):
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": "<f4",
            "data": (driver.cuMemAlloc(4 * int(np.prod(shape))), False),
            "stream": stream,
        }


def stream_of(array):
    return array.__cuda_array_interface__["stream"]


def test_a_captured_call_leaves_nothing_for_a_replay_to_upload(driver):
    x = driver.array((4, 6), stream=(stream := driver.new_stream()))
    driver.begin_capture(stream)
    nk.gather(nk.concat(nk.split(x, 2, 1)), [1, 2], mode="clip")
    kinds = {entry[0] for entry in driver.log if entry[1] == int(stream)}
    assert kinds == {"array", "launch"}


def test_a_graph_keeps_its_memory_until_it_is_destroyed(driver):
    x = driver.array((4, 6), stream=(stream := driver.new_stream()))
    graph = driver.begin_capture(stream)
    nk.concat([x, x])
    tables = {entry[2] for entry in driver.log if entry[0] == "upload"}
    del driver.captures[int(stream)]
    driver.log.clear()
    nk.concat([x, x])
    later = {entry[2] for entry in driver.log if entry[0] == "upload"}
    assert later
    assert tables.isdisjoint(later)
    assert tables <= driver.live.keys()
    driver.endings[graph]()
    nk.concat([x, x])
    assert tables.isdisjoint(driver.live)


def test_nothing_waits_for_the_device_during_a_capture(driver):
    x = driver.array((4, 4), stream=(stream := driver.new_stream()))
    first = driver.begin_capture(stream)
    nk.gemm(x, x)
    driver.endings[first]()
    driver.begin_capture(stream)
    held = set(driver.live)
    nk.gemm(x, x)
    assert held <= driver.live.keys()
    nk.tile(driver.array(3), 2)
    assert not held <= driver.live.keys()
    assert ("cublasDestroy_v2", None) not in driver.log


def test_what_cannot_be_captured_is_refused_before_it_spoils_the_graph(driver):
    layer = nk.GRU(6, 2).to("cuda")
    x = driver.array((4, 6), stream=(stream := driver.new_stream()))
    driver.begin_capture(stream)
    with pytest.raises(RuntimeError, match="mode='clip'"):
        nk.gather(x, [1])
    with pytest.raises(RuntimeError, match="layers cannot be captured"):
        layer(x)
    assert "wait" not in {entry[0] for entry in driver.log}


def test_a_foreign_stream_is_not_used_after_its_call(driver):
    handle, host = int(driver.new_stream()), nk.GRU(3, 2).state_dict()
    layer = nk.GRU.from_state_dict({k: Foreign(driver, w.shape, handle) for k, w in host.items()})
    stream = layer.stream()
    y = stream.step(Foreign(driver, (3,), handle))
    tiled = nk.tile(Foreign(driver, (3,), handle), 2)
    assert ("wait", 0, handle) in driver.log
    assert driver.log[-1] == ("wait", handle, 0)
    driver.destroyed.add(handle)
    later = [y, tiled, stream.state, *layer.state_dict().values(), nk.tile(tiled, 2)]
    assert {stream_of(array) for array in later} == {1}


@pytest.mark.parametrize("handle", [1, 2])
def test_a_result_on_a_default_stream_does_not_claim_to_be_ready(driver, handle):
    own = driver.new_stream(handle)
    nk.tile(driver.array(3), 2)  # whose result has no stream, as Numba's own have none
    assert stream_of(nk.tile(driver.array(3, stream=own), 2)) == handle
    assert stream_of(nk.tile(Foreign(driver, (3,), handle), 2)) == 1


def launches_of(driver, call):
    driver.log.clear()
    call()
    return sum(entry[0] == "launch" or "gemm" in entry[0] for entry in driver.log)


def test_launches_grow_neither_with_the_steps_nor_in_a_first_call(driver):
    deep, plain = nk.LSTM(32, 128, 3, bidirectional=True).to("cuda"), nk.GRU(8, 64).to("cuda")

    def train(steps):
        (y, _), pullback = deep.vjp(driver.array((steps, 16, 32)))
        pullback(y)

    short = launches_of(driver, lambda: train(100))
    assert (
        launches_of(driver, lambda: train(800)) <= short + 6 < 200
    )  # a longer sum has a round more
    short = launches_of(driver, lambda: plain(driver.array((20, 1, 8))))
    assert launches_of(driver, lambda: plain(driver.array((10_000, 1, 8)))) <= short


def test_no_launch_is_long_enough_for_a_displays_watchdog(driver):
    """No step takes under 50 ns, so each of these would last for over 2 s in one launch."""
    steps = 50_000_000
    narrow = nk.Recurrent(lambda x, s, w: (s[0], (np.tanh(s[0] + x),)), {}, 1, (1,)).to("cuda")
    assert launches_of(driver, lambda: narrow(driver.array((steps, 1, 1)))) > 50
    wide = nk.Recurrent(lambda x, s, w: (x, (s[0] @ w["w"],)), {"w": np.eye(64)}, 1, (64,))
    assert launches_of(driver, lambda: wide.to("cuda")(driver.array((steps, 1, 1)))) > 50


def test_a_warm_call_asks_the_driver_for_little_but_its_launch(driver, monkeypatch):
    x, at, out = driver.array((4, 6)), driver.array(2, "i8"), driver.array((8, 6))
    rows = driver.array((2, 6))
    monkeypatch.setattr(driver, "contexts", [CONTEXT])  # as CuPy and PyTorch leave it
    for call, more in (
        (lambda: nk.concat([x, x], out=out), []),
        (lambda: nk.gather(x, at), ["cuMemcpyDtoHAsync", "cuStreamSynchronize"]),
        (lambda: nk.gather(x, at, mode="clip", out=rows), []),
    ):
        call()
        driver.calls.clear()
        call()
        asked = [name for name in driver.calls if not re.search("Get|PushCurrent|PopCurrent", name)]
        assert asked == ["cuLaunchKernel", *more]
    assert "cuCtxPushCurrent" not in driver.calls


def test_a_launch_gets_its_words_and_leaves_the_callers_context(driver, monkeypatch):
    monkeypatch.setattr(driver, "contexts", [CONTEXT + 1])
    x, out = driver.array(12), driver.array(12)
    nk.strided_slice(x, ..., out=out)
    addresses = [array.__cuda_array_interface__["data"][0] for array in (out, x)]
    assert [driver.parameters[n][0] for n in range(1, 5)] == [1, 3, *addresses]
    assert driver.contexts == [CONTEXT + 1]


@pytest.fixture
def first_use(driver, monkeypatch):
    """The driver and the card are examined anew at each call."""
    from numbakit.backends.cuda import backend
    from numbakit.backends.cuda import driver as ours

    monkeypatch.setattr(ours, "gpu_count", ours.gpu_count.__wrapped__)
    monkeypatch.setattr(ours, "_gpu", ours._Gpu)
    monkeypatch.setattr(backend, "_default_queue", backend._default_queue.__wrapped__)
    monkeypatch.setattr(backend, "_uncaptured", backend._uncaptured.__wrapped__)


def cuda_line(capsys):
    main(["info"])
    return re.search("CUDA +(.*)", capsys.readouterr().out)[1]


def test_info_names_the_card_as_warmup_takes_it(first_use, capsys):
    assert cuda_line(capsys).startswith("cuda:0 (Double, sm_90:132, CUDA 1")


@pytest.mark.parametrize(
    ("release", "capability", "with_13", "with_12"),
    [
        (12040, (9, 0), "for CUDA 12.4.* 580 on, or .* 'cuda12' extra in a new", None),
        (11080, (8, 0), "for CUDA 11.8.* driver from version 580 on$", "version 525 on$"),
        (13000, (7, 0), r"\(Double\) .* 7.0, which CUDA 13 has dropped.*'cuda12'", None),
        (13000, (6, 1), "6.1, but numbakit needs 7.0", "6.1, but numbakit needs 7.0"),
        (13000, (19, 0), "19.0, which CUDA 13.* does not know", "'cuda' extra in a new"),
        (13000, (9, 9), None, None),  # it runs the code of sm_90
    ],
)
def test_the_first_use_says_what_to_install(
    driver, first_use, monkeypatch, capsys, release, capability, with_13, with_12
):
    from numbakit.backends.cuda.toolkit import MAJOR

    monkeypatch.setattr(driver, "release", release)
    monkeypatch.setitem(driver.card, "MAJOR", capability[0])
    monkeypatch.setitem(driver.card, "MINOR", capability[1])
    if advice := with_13 if MAJOR == 13 else with_12:
        with pytest.raises(RuntimeError, match=advice):
            nk.GRU(1, 1).to("cuda")
    assert re.search(advice or "^cuda:0", cuda_line(capsys))


def test_working_memory_beyond_a_sixteenth_is_freed_at_once(driver):
    from numbakit.backends.choice import backend_named

    before = sum(driver.live.values())
    arrays = [backend_named("cuda").aligned_empty((n << 30,), np.dtype("u1")) for n in (6, 4, 4, 4)]
    assert sum(driver.live.values()) - before == 18 << 30
    del arrays
    gc.collect()
    assert sum(driver.live.values()) - before <= MEMORY // 16


def test_a_layer_waits_for_each_result_to_be_allocated(driver):
    layer, stream = nk.LSTM(3, 2).to("cuda"), driver.new_stream()
    (y, _), pullback = layer.vjp(driver.array((5, 1, 3), stream=stream))
    pullback(y)
    is_pending, results = False, 0
    for entry in driver.log:
        if entry == ("array", int(stream)):
            is_pending, results = True, results + 1
        is_pending &= entry != ("wait", 0, int(stream))
        assert not (is_pending and entry == ("launch", 0))
    assert results == 1 + 3 + 3 + 4


def test_is_cuda_does_not_make_a_tensor(driver):
    class Flagged(Foreign):
        is_cuda = True

    assert nk.tile(Flagged(driver, (3,), None), 2).shape == (6,)
