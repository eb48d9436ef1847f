"""Layers on a cluster of processes."""

import os

import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_near, assert_same
from tests.conftest import peer

pytestmark = pytest.mark.slow
kinds = pytest.mark.parametrize("kind", [nk.LSTM, nk.GRU])


@pytest.fixture(scope="module")
def client():
    distributed = peer("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # it serves HTTP regardless
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def outputs(block, layer):
    return layer(block)[0]


def gradients(layer, x, target, lengths):
    """Of half the squared error; and the process that took them."""
    (y, _), pullback = layer.vjp(x, lengths=lengths)
    return pullback(y - target)[2], os.getpid()


@kinds
def test_batch_inference(kind, client, rng):
    layer = kind(6, 20, 2, bidirectional=True, batch_first=True, rng=0)
    x = rng.standard_normal((50, 12, 6), np.float32)
    blocks = peer("dask.array").from_array(x, chunks=(7, -1, -1))
    y = blocks.map_blocks(
        outputs, layer, chunks=(blocks.chunks[0], 12, 40), meta=np.empty((0, 0, 0), layer.dtype)
    )
    assert_near(client.compute(y).result(), layer(x)[0], 1e-6)


@kinds
def test_data_parallel_training(kind, client, rng):
    layer = kind(6, 20, 2, batch_first=True, dtype=np.float64, rng=0)
    data = rng.standard_normal((30, 12, 6)), rng.random((30, 12, 20)), rng.integers(13, size=30)
    shards = [[array[rows] for array in data] for rows in np.array_split(np.arange(30), 4)]
    workers = list(client.nthreads()) * 2
    for _ in range(3):
        futures = [
            client.submit(gradients, layer, *shard, workers=[worker])
            for shard, worker in zip(shards, workers, strict=True)
        ]
        parts, processes = zip(*client.gather(futures), strict=True)
        assert len(set(processes) - {os.getpid()}) == 2
        whole, first = (gradients(layer, *each)[0] for each in (data, shards[0]))
        summed = {key: sum(part[key] for part in parts) for key in whole}
        for key in whole:
            assert_same(parts[0][key], first[key])
            assert_near(summed[key], whole[key], 1e-12)
        layer.load_state_dict({k: w - 1e-3 * summed[k] for k, w in layer.state_dict().items()})
