"""What is particular to the GPU: its routes, its memory and its errors."""

import ctypes
import functools
import gc
import pickle

import numpy as np
import pytest

import numbakit as nk
from tests import devices
from tests.arrays import assert_near, assert_same, laid_out, random_array, random_bits
from tests.test_gather import check_gather, check_sums, random_case
from tests.test_options import forms
from tests.test_slicing import check_all_three
from tests.test_split import check_both
from tests.test_tile import check_gradient

pytestmark = pytest.mark.cuda


@pytest.fixture
def mirrored(gpu, monkeypatch):
    device = devices.available()["cuda"]
    monkeypatch.setattr(device, "most_elements", 10**6)
    devices.mirror(device, monkeypatch)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
@pytest.mark.parametrize("key", [np.s_[...], np.s_[::-1, :, 1:]], ids=["whole", "reversed"])
def test_a_transposition_goes_by_tiles(mirrored, launches, dtype, key):
    x = random_bits(np.random.default_rng(0), (35, 2, 41), dtype).T
    assert nk.strided_slice(x, key).tobytes() == x[key].tobytes()
    assert [name.partition("_")[0] for name in launches] == ["transpose"]


def test_a_split_or_a_concat_is_one_launch(mirrored, launches):
    check_both((5,), [4, 0, 300, 8] * 3, (), "f4", "c", "c")
    assert [name[:9] for name in launches] == ["copy_many"] * 3


@pytest.mark.parametrize(("start", "unit"), [(0, 16), (2, 8), (1, 4)])
def test_moves_are_as_wide_as_the_addresses_allow(mirrored, launches, start, unit):
    room = np.arange(200, dtype="f4")
    x = room[-room.ctypes.data % 16 // 4 + start :][:96].reshape(12, 8)
    assert_same(nk.gather(x, [5, 1], mode="clip"), x[[5, 1]])
    assert_same(nk.tile(x, (2, 1)), np.tile(x, (2, 1)))
    assert all(f"by{unit}" in name for name in launches)
    assert len(launches) == 2


def test_the_64_bit_kernels(mirrored, launches, monkeypatch, rng):
    monkeypatch.setattr("numbakit.backends.cuda.walks._NARROW_LIMIT", 0)
    case = random_case(rng, (2, 13, 3), (2, 19), 1, 1)  # shapes that no other test has planned
    check_gather(case, random_array(rng, case.shape, "f4"), "fortran")
    check_sums(rng, case, "f4", "c", "reversed")
    check_all_three((37, 19), np.s_[::-1], "f4", "fortran", "c")
    check_both((11,), [13, 2], (), "i2", "c", "c")
    check_gradient((11, 1), (2, 37), "f4", "stepped", "c")
    walked = {name.partition("_64bit")[0] for name in launches if "64bit" in name}
    assert walked >= {"copy", "copy_many", "transpose", "copy_rows", "read_rows"}


def test_a_walk_is_narrow_only_if_every_offset_fits(gpu):
    from numbakit.backends.cuda.walks import Walk

    assert Walk.over([[(2**31 - 1, 1, -1, 0)]]).is_narrow
    assert Walk.over([[(2**30, 16, 16, 0)]], 16).is_narrow
    for axes in ([(2**31, 0, 0, 0)], [(2, 1, -(2**31), 0)], [(2, 0, 0, 2**30)] * 2):
        assert not Walk.over([axes]).is_narrow


@pytest.mark.parametrize("mode", ["fill", "clip", "wrap"])
def test_modes_that_cannot_fail_never_wait(gpu, launches, mode):
    table, indices = gpu.to_device(np.ones((5, 3))), gpu.to_device(np.array([7, -1]))
    rows = nk.gather(table, indices, mode=mode)
    nk.gather(table, [7, -1], mode=mode, out=rows)
    nk.scatter_add(table, indices, rows, mode=mode)
    nk.gather_grad(rows, indices, (5, 3), mode=mode)
    assert launches
    assert "download" not in launches


def test_the_first_bad_index_is_named(gpu):
    indices, table = np.zeros((9, 20), "i2"), gpu.to_device(np.ones(4))
    indices[3, 19], indices[4, 0], indices[8, 5] = 4, 5, 6
    indices = gpu.to_device(np.asfortranarray(indices))
    for call in (nk.gather, lambda *given: nk.scatter_add(*given, 1)):
        with pytest.raises(IndexError, match=r"indices\[3, 19\] = 4 is not in \[-4, 4\)"):
            call(table, indices)
    assert (table.copy_to_host() == 1).all()


@pytest.mark.parametrize(("dtype", "size"), [("f4", 3), ("f2", 300), ("c8", 70_000)])
def test_skewed_sums_take_several_rounds_and_keep_their_bits(mirrored, launches, rng, dtype, size):
    indices = np.minimum(rng.zipf(1.5, 700) - 1, size)  # the last is dropped
    rows = rng.standard_normal((700, 2)).astype(dtype)
    expected = np.zeros((size + 1, 2), complex)
    np.add.at(expected, indices, rows)
    first, second = (nk.gather_grad(rows, indices, (size, 2), mode="fill") for _ in range(2))
    assert first.tobytes() == second.tobytes()
    assert_near(first, expected[:-1], 2**-11 if dtype == "f2" else 1e-6)
    assert sum(name.startswith("fold_runs") for name in launches) == 2 * 3


@pytest.mark.parametrize(("shape", "multiples"), [((3,), (700,)), ((3, 1), (2, 300))], ids=str)
def test_long_sums_go_in_parts_whatever_the_layout(mirrored, launches, rng, shape, multiples):
    check_gradient(shape, multiples, "c8", "c", "stepped")
    assert len(launches) > 2
    grad = rng.standard_normal(np.multiply(shape, multiples), np.float32)
    results = [nk.tile_grad(laid_out(grad, way), multiples, shape) for way in ("c", "reversed")]
    assert results[0].tobytes() == results[1].tobytes()


def test_views_of_a_split(gpu):
    x = gpu.to_device(np.arange(24).reshape(4, 6))
    left, right = nk.split(x, 2, 1, copy=False)
    nk.strided_slice_assign(right, 0, -1)
    del x
    assert nk.concat([right, left], 1).copy_to_host()[:2, 2:4].tolist() == [[-1, 0], [11, 6]]


def test_a_loop_reads_strided_weights_anew(gpu, rng):
    x, h, peep, b = (gpu.to_device(rng.random(n)) for n in ((3, 2, 2), (2, 3), 3, 12))
    room = gpu.to_device(np.zeros((10, 24)))
    for _ in range(2):
        w = rng.standard_normal((5, 12))
        nk.strided_slice_assign(room, np.s_[::2, ::2], gpu.to_device(w))
        given = [x, h, h, room[::2, ::2], peep, peep, peep, b]
        expected = nk.rnn.block_lstm(3, *(nk.strided_slice(a, ...).copy_to_host() for a in given))
        assert_near(nk.rnn.block_lstm(3, *given).h.copy_to_host(), expected.h, 1e-12)


def test_a_long_input_goes_in_chunks(gpu, rng, monkeypatch):
    from numbakit.backends.cuda import backend

    monkeypatch.setattr(backend, "_WORKSPACE_ITEMS", 128)
    # A backend keeps that size, so these must neither be reused nor outlive the test.
    monkeypatch.setattr(backend, "_backend", functools.cache(backend.CudaBackend))
    monkeypatch.setattr(backend, "_uncaptured", backend._uncaptured.__wrapped__)
    host, x = nk.GRU(3, 5, bidirectional=True, dtype="f8"), rng.standard_normal((9, 2, 3))
    for lengths in (None, gpu.to_device(np.array([9, 4]))):
        y = host.to("cuda")(gpu.to_device(x), lengths=lengths)[0]
        assert_near(y.copy_to_host(), host(x, lengths=lengths)[0], 1e-12)


def test_dropout_masks(gpu, rng):
    backend = devices.available()["cuda"].backend
    like = backend.aligned_empty((4000,), np.dtype("f4"))
    first, second = (
        backend.to_host(backend.steps().dropout_mask(rng, 0.25, 3.0, like)) for _ in range(2)
    )
    assert set(first) == {0, 3}
    for agreement in (first == second, first[1:] == first[:-1]):
        assert agreement.mean() == pytest.approx(0.25**2 + 0.75**2, abs=0.03)


@forms
def test_a_layer_moves_and_is_pickled(gpu, kind, form):
    host = kind(3, 4, **form)
    layer = pickle.loads(pickle.dumps(host.to("cuda:0")))
    assert (layer.device, repr(layer)) == ("cuda:0", f"{host!r}.to('cuda:0')")
    assert kind.from_state_dict(layer.state_dict(), **form).device == "cuda:0"
    other = kind(3, 4, **form)
    other.load_state_dict(layer.state_dict())
    for back in (layer.to("cpu"), other):
        np.testing.assert_equal(back.state_dict(), host.state_dict())
    stream, x = layer.stream(), gpu.to_device(np.ones(3))
    stream.step(x)
    again = pickle.loads(pickle.dumps(stream))
    assert_same(again.step(x).copy_to_host(), stream.step(x).copy_to_host())


def test_memory_in_a_garbage_cycle_outlives_it(gpu):
    backend = devices.available()["cuda"].backend
    cycle = [backend.aligned_empty((12345,), np.dtype("u1"))]
    cycle.append(cycle)
    address = cycle[0].address
    del cycle
    gc.collect()
    again = backend.filled((12345,), np.dtype("u1"), 7)
    assert (again.address, address in backend.queue.pool._memory) == (address, True)
    assert (backend.to_host(again) == 7).all()


def test_data_on_two_devices(gpu):
    here, there = np.ones((2, 3), "f4"), gpu.to_device(np.ones((2, 3), "f4"))
    for call, name in (
        (lambda: nk.concat([there, here]), r"arrays\[1\] is on the CPU"),
        (lambda: nk.gather(there, [0, 1], out=here), "out is on the CPU"),
        (lambda: nk.gather(here, gpu.to_device(np.arange(2))), "params is on the CPU"),
        (lambda: nk.gemm(here.T, there), "a is on the CPU, but this call runs on cuda:0"),
        (lambda: nk.strided_slice_assign(there, 0, [1, 2, 3]), "value is on the CPU"),
        (lambda: nk.GRU(3, 4)(there), r"x is on a CUDA device.*\.to\(device\)"),
        (lambda: nk.GRU(3, 4).to("cuda")(here), "x is on the CPU"),
    ):
        with pytest.raises(TypeError, match=name):
            call()
    with pytest.raises(ValueError, match="no device 'cuda:99'"):
        nk.GRU(3, 4).to("cuda:99")


def test_a_cublas_status_is_an_error(gpu):
    handle, one = devices.available()["cuda"].backend.queue.cublas, ctypes.c_float(1)
    with pytest.raises(RuntimeError, match=r"cublasSgemm_v2_64 failed: .*INVALID_VALUE"):
        handle("cublasSgemm_v2_64", 0, 0, 2, 2, 2, one, 0, 1, 0, 1, one, 0, 1)  # lda < m
