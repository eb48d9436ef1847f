"""What is particular to dpnp's arrays. The tests of each operation run on them as well."""

import numpy as np
import pytest

import numbakit as nk
from numbakit import rnn
from tests import devices

pytestmark = pytest.mark.sycl


@pytest.fixture
def dpnp():
    if "sycl" not in devices.available():
        pytest.skip("needs dpnp")
    return devices.available()["sycl"].dpnp


@pytest.fixture
def queue(dpnp):
    import dpctl

    return dpctl.SyclQueue(property="in_order")


def test_results_are_on_the_same_queue_and_never_visit_the_host(dpnp, queue, monkeypatch):
    x = dpnp.arange(12, dtype="f4", sycl_queue=queue, usm_type="shared").reshape(3, 4)
    monkeypatch.setattr(dpnp, "asnumpy", None)
    for result in (
        *nk.split(x, 2, 1),
        *nk.split(x, 2, 1, copy=False),
        nk.concat([x, x.astype("i2")]),
        nk.tile_grad(nk.tile(x, 2), 2, x.shape),
        nk.strided_slice_grad(nk.strided_slice(x, 1), 1, x.shape),
        nk.gather(x, [2, 0, 1], batch_dims=1),
        nk.gemm(x, x, trans_a=True),
    ):
        assert (type(result), result.sycl_queue, result.usm_type) == (type(x), queue, "shared")


def test_views_of_a_split(dpnp):
    x = dpnp.zeros((2, 4), dtype=int)[:, ::-1]
    nk.strided_slice_assign(nk.split(x, 2, 1, copy=False)[1], 0, 7)
    assert x.asnumpy().tolist() == [[0, 0, 7, 7], [0, 0, 0, 0]]


def test_the_first_bad_index_is_named(dpnp):
    indices, out = dpnp.asarray([[0, 1, 9], [8, 0, 0]], order="F"), dpnp.ones((2, 3))
    with pytest.raises(IndexError, match=r"indices\[0, 2\] = 9 is not in \[-3, 3\)"):
        nk.gather(dpnp.zeros(3), indices, out=out)
    assert out.all()


def test_data_in_two_places(dpnp, queue):
    x = dpnp.ones(3)
    with pytest.raises(TypeError, match=r"arrays\[1\] is on another queue"):
        nk.concat([x, dpnp.ones(3, sycl_queue=queue)])
    with pytest.raises(TypeError, match="out is on the CPU, but this call runs on SYCL device"):
        nk.tile(x, 1, out=np.ones(3))
    x.flags.writable = False
    with pytest.raises(ValueError, match="x is read-only"):
        nk.strided_slice_assign(x, 0, 0)


def test_what_does_not_run_is_named_and_writes_nothing(dpnp):
    x, device = dpnp.ones((2, 2)), dpnp.ones(1).sycl_device.filter_string
    weights = {key: dpnp.asarray(w) for key, w in nk.GRU(2, 2).state_dict().items()}
    for name, call in (
        ("scatter_add", lambda: nk.scatter_add(x, [0], 1)),
        ("gather_grad", lambda: nk.gather_grad(2 * x, [0, 1], (2, 2), out=x)),
        ("scatter", lambda: nk.scatter(x, [0], 0)),
        ("several axes", lambda: nk.gather(x, ([0], [1]), (0, 1))),
        ("gather_reduce", lambda: nk.gather_reduce(x, [[0], [1]], out=x)),
        ("gather_reduce_grad", lambda: nk.gather_reduce_grad(x, x, [[0], [1]], out=x)),
        ("LSTM", lambda: nk.LSTM(2, 2)(x)),
        ("LSTM", lambda: nk.LSTM(2, 2).to("sycl")),
        ("GRU", lambda: nk.GRU.from_state_dict(weights)),
        ("block ops", lambda: rnn.gru_block_cell(x, x, x, x, x, x)),
    ):
        with pytest.raises(NotImplementedError, match=f"{name}.*SYCL device {device}"):
            call()
        assert x.all()
