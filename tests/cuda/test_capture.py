"""Operations in a user's CUDA graph. These need a real GPU."""

import gc
import time

import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_same
from tests.devices import IS_SIMULATED, available

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(IS_SIMULATED, reason="needs a real GPU")]


@pytest.fixture
def torch(gpu):
    if available()["cuda"].is_hosted:
        pytest.skip("the tests without a graph compile the same kernels")
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


def operations(x, w):
    """They upload tables and indices, take working memory, and call cuBLAS."""
    joined = nk.concat(nk.split(x, sizes=[3, 20, 14], axis=1)[::-1], 1)
    rows = nk.gather(joined, [5, 1, 5, 90], mode="clip")
    sums = nk.gather_grad(rows, [2, 0, 2, 1], (3, 37), mode="clip")
    return nk.gemm(nk.tile_grad(sums, (3, 1), (1, 37)), w)


def block_lstm_arguments(rng):
    shapes = (20, 3, 8), (3, 256), (3, 256), (264, 1024), (256,), (256,), (256,), (1024,)
    return [rng.standard_normal(shape) / 16 for shape in shapes]


def test_the_same_calls_without_a_graph(gpu, rng):
    """So that a failure of the others is the capture's."""
    hosts = rng.integers(100, size=(11, 37)).astype("f4"), np.eye(37, dtype="f4")
    assert_same(operations(*map(gpu.to_device, hosts)).copy_to_host(), operations(*hosts))
    for shape, multiples in [((4, 3), (1, 2)), *(((width,), 2) for width in range(1, 9))]:
        assert nk.tile(gpu.to_device(np.ones(shape, "f4")), multiples).copy_to_host().all()
    assert nk.gather(gpu.to_device(np.ones((4, 3), "f4")), [1]).copy_to_host().all()
    assert nk.concat([gpu.to_device(hosts[0])] * 2).shape == (22, 37)
    hosts = block_lstm_arguments(rng)
    h = nk.rnn.block_lstm(20, *map(gpu.to_device, hosts)).h
    np.testing.assert_allclose(h.copy_to_host(), nk.rnn.block_lstm(20, *hosts).h, atol=1e-12)


def test_a_replay_sees_new_data_whatever_has_run_since(torch, rng):
    x, w = torch.zeros((11, 37), device="cuda"), torch.eye(37, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # with no call before, so that all is planned and loaded here
        result = operations(x, w)
    for _ in range(3):
        for width in range(1, 1200):  # until every plan has been forgotten
            nk.tile(torch.ones(width, device="cuda"), 2)
        gc.collect()
        host = rng.integers(100, size=(11, 37)).astype("f4")
        x.copy_(torch.from_numpy(host))
        graph.replay()
        expected = operations(host, np.eye(37, dtype="f4"))
        np.testing.assert_equal(result.cpu().numpy(), expected)
        np.testing.assert_equal(operations(x, w).cpu().numpy(), expected)


def test_a_block_lstm_is_captured(torch, rng):
    hosts = block_lstm_arguments(rng)
    given, graph = [torch.from_numpy(host).cuda() for host in hosts], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        h = nk.rnn.block_lstm(20, *given).h
    graph.replay()
    graph.replay()
    np.testing.assert_allclose(h.cpu().numpy(), nk.rnn.block_lstm(20, *hosts).h, atol=1e-12)


def test_memory_goes_with_the_graph(torch):
    from numbakit.backends.cuda import capture

    x, graph = torch.ones((11, 37), device="cuda"), torch.cuda.CUDAGraph()
    before = set(capture.queues)
    with torch.cuda.graph(graph):
        nk.concat([x, x])
    (key,) = set(capture.queues) - before
    capture.free_ended()
    assert key in capture.queues
    del graph
    for _ in range(1000):  # the driver reports it from a thread of its own
        capture.free_ended()
        time.sleep(0.01 * (key in capture.queues))
    assert key not in capture.queues


def test_what_cannot_be_captured_says_so_and_spoils_nothing(torch):
    x, layer = torch.ones((4, 3), device="cuda"), nk.GRU(3, 2).to("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="mode='clip'"):
            nk.gather(x, [1])
        with pytest.raises(RuntimeError, match="layers cannot be captured"):
            layer(x)
        tiled = nk.tile(x, (1, 2))
    graph.replay()
    assert tiled.sum() == 24
