"""Numba's, CuPy's and PyTorch's arrays and streams. These need a real GPU."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_near, assert_same
from tests.devices import IS_SIMULATED, available

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(IS_SIMULATED, reason="needs a real GPU")]


class Library(NamedTuple):
    """`upload` and `download` are ordered on the library's own stream, and on no other."""

    upload: Any
    download: Any
    on_its_stream: Any


def _library(name, gpu):
    if name != "numba" and available()["cuda"].is_hosted:
        pytest.skip("its kernels are compiled for Numba's arrays")
    if name == "numba":
        stream = gpu.stream()

        def download(array):
            host = array.copy_to_host(stream=stream)
            stream.synchronize()
            return host

        return Library(lambda a: gpu.to_device(a, stream), download, contextlib.nullcontext)
    module = pytest.importorskip(name)
    if name == "cupy":
        stream = module.cuda.Stream(non_blocking=True)
        return Library(module.asarray, module.asnumpy, lambda: stream)
    if not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    stream = module.cuda.Stream()
    return Library(
        lambda a: module.from_numpy(a).cuda(),
        lambda tensor: tensor.cpu().numpy(),
        lambda: module.cuda.stream(stream),
    )


@pytest.fixture(params=["numba", "cupy", "torch"])
def library(request, gpu):
    library = _library(request.param, gpu)
    with library.on_its_stream():
        yield library


def late(library, array):
    """`array`, written only after the library's stream has been busy for a while."""
    busy = library.upload(np.ones((1024, 1024)))
    for _ in range(8):
        nk.gemm(busy, busy)
    return nk.strided_slice(library.upload(array), ...)


def test_results_are_the_librarys_own_and_ready_on_its_stream(library, rng):
    host = rng.random((50, 8), np.float32)
    x = late(library, host)
    for result, expected in (
        (nk.gather(x, library.upload(np.array([3, -1]))), host[[3, -1]]),
        (nk.strided_slice(x, (4, 2)), host[4, 2, ...]),
        (nk.strided_slice(x, np.s_[:0]), host[:0]),
        (nk.concat(nk.split(x[10:], 2, 1, copy=False)[::-1], 1), np.roll(host[10:], 4, 1)),
        (nk.tile_grad(x, (1, 2), (50, 4)), host[:, :4] + host[:, 4:]),
    ):
        assert type(result) is type(x)
        assert_same(library.download(result), expected)


@pytest.mark.parametrize("other", ["numba", "cupy", "torch"])
def test_arrays_of_two_streams(library, gpu, other, rng):
    host, second = rng.random((50, 8)), _library(other, gpu)
    with second.on_its_stream():
        out = second.upload(np.zeros((50, 16)))
        nk.concat([late(library, host), late(second, -host)], 1, out=out)
        assert_same(second.download(out), np.hstack([host, -host]))


def test_a_layer_follows_its_input(library, rng):
    host = nk.LSTM(8, 16, dtype="f8")
    layer = nk.LSTM.from_state_dict({k: late(library, w) for k, w in host.state_dict().items()})
    for _ in range(2):
        x = rng.random((5, 3, 8))
        (y, _), pullback = layer.vjp(late(library, x))
        grad = pullback(y)[2]["weight_hh_l0"]
        (expected, _), pullback = host.vjp(x)
        assert type(y) is type(grad) is type(layer.state_dict()["bias_ih_l0"])
        assert_near(library.download(grad), pullback(expected)[2]["weight_hh_l0"], 1e-12)
        assert_near(library.download(layer.stream(3).step(late(library, x[0]))), expected[0], 1e-12)


def test_every_gradient_is_in_the_library_of_the_input(library, rng):
    (y, _), pullback = nk.LSTM(8, 16).to("cuda").vjp(late(library, rng.random((5, 3, 8))))
    assert {type(grad) for grad in pullback(y)[2].values()} == {type(y)}


def test_tensors_that_numpy_has_no_word_for(gpu):
    _library("torch", gpu)
    import torch

    x = torch.arange(6, dtype=torch.bfloat16, device="cuda")
    assert torch.equal(nk.tile_grad(x, 2, 3), x[:3] + x[3:])
    with pytest.raises(TypeError, match=r"x\.detach\(\)"):
        nk.tile(x.requires_grad_(), 2)
    with pytest.raises(TypeError, match="resolve_conj"):
        nk.tile(torch.tensor([1j], device="cuda").conj(), 2)
