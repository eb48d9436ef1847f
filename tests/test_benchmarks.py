"""The race checks every peer against us, so its smallest rows double as tests."""

import pytest

from asv_bench import peers, race
from asv_bench.benchmarks import copies, layers, lookups
from tests.conftest import peer

WORKLOADS = [
    lookups.gather_columns(5, 7, 9),
    lookups.gather_grad(50, 3, 7),
    copies.strided_slice("u1", (5, 6, 3), (slice(None, None, 2), ..., slice(None, None, -1))),
    copies.strided_slice("f4", (5, 6), order=(1, 0)),
    copies.slice_grad((5, 6), slice(None, None, 2)),
    copies.slice_assign((5, 6), (..., 1)),
    *copies.tile_and_grad((2, 3), (4, 5)),
    *copies.split_and_concat((4, 6), 3),
    *(
        workload
        for cell in ("LSTM", "GRU")
        for workload in (
            layers.inference(cell, (3, 2, 4, 5)),
            layers.training(cell, (3, 2, 4, 5)),
            layers.module_training(cell, (3, 2, 4, 5)),
            layers.one_step(cell, 4, 5),
        )
    ),
    layers.stack("LSTM", (3, 2, 4, 5)),
    layers.ragged("LSTM", (3, 2, 4, 5)),
    *(layers.block_op(op, (3, 2, 4, 5)) for op in ("BlockLSTM", "LSTMBlockCell", "GRUBlockCell")),
]


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_the_peers_do_the_same_job(workload):
    for module in ("onnx", *peers.PEERS.values()):
        peer(module)
    assert len(race.enter(workload, peers.installed(list(peers.PEERS)))) > 1


def test_a_report_shows_a_loss(monkeypatch, capsys):
    monkeypatch.setattr(race, "race", lambda *_: {race.OURS: 4e-6, "slow": 9e-6, "fast": 2e-6})
    race.report("suite", WORKLOADS[:1], {})
    assert "worst row 0.50x, 1 lost" in capsys.readouterr().out
