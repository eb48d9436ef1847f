"""The race checks every peer against us, so its smallest rows double as tests."""

import zipfile

import numpy as np
import pytest

import numbakit as nk
from asv_bench import peers, race, sweep
from asv_bench.benchmarks import cells, copies, features, layers, lookups, models, new_shapes, speed
from asv_bench.benchmarks.narrow_steps import hbv, kalman
from asv_bench.benchmarks.suites import SUITES
from asv_bench.benchmarks.tensor_steps import sampler, tcn
from numbakit import rnn
from numbakit.backends import shortcuts
from tests.conftest import peer

WORKLOADS = [
    lookups.gather_columns(5, 7, 9),
    lookups.gather_grad(50, 3, 7),
    *(lookups.bags(reduce, 9, 2, (5, 3), reduce == "sum") for reduce in ("sum", "mean", "max")),
    lookups.scatter_max(50, 3, 7),
    lookups.gather_points(50, (3, 7, 2)),
    lookups.add_points(50, (3, 7)),
    copies.strided_slice("u1", (5, 6, 3), (slice(None, None, 2), ..., slice(None, None, -1))),
    copies.strided_slice("f4", (5, 6), order=(1, 0)),
    copies.slice_grad((5, 6), slice(None, None, 2)),
    copies.slice_assign((5, 6), (..., 1)),
    copies.gemm(5),
    *new_shapes.NEW_SHAPES,
    *copies.tile_and_grad((2, 3), (4, 5)),
    *copies.split_and_concat((4, 6), 3),
    *(
        workload
        for cell in ("LSTM", "GRU")
        for workload in (
            layers.inference(cell, (3, 2, 4, 5)),
            layers.int8_inference(cell, (3, 2, 40, 50)),
            layers.training(cell, (3, 2, 4, 5)),
            layers.module_training(cell, (3, 2, 4, 5)),
            layers.one_step(cell, 4, 5),
        )
    ),
    *(
        make(name, (3, 2, 4, 5))
        for name in cells.cells(4, 5)
        for make in (cells.cell_inference, cells.cell_training)
    ),
    *(each.inference(9, 2) for each in (hbv(), kalman(2, 1), sampler(11, 9))),
    *(each.training(9, 2) for each in (hbv(), tcn(3, 2))),
    layers.stack("LSTM", (3, 2, 4, 5)),
    layers.ragged("LSTM", (3, 2, 4, 5)),
    *(layers.block_op(op, (3, 2, 4, 5)) for op in ("BlockLSTM", "LSTMBlockCell", "GRUBlockCell")),
    models.forecaster((2, 3, 4), 5),
    models.tagger((2, 3), (11, 4), 5, 6),
    models.keras_forecaster("GRU", (2, 3, 4), 5),
    *SUITES["streaming-models"],
    models.deepcut(2),
    models.silero_callers(3),
]


@pytest.mark.slow
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_the_peers_do_the_same_job(workload):
    for module in ("onnx", *peers.PEERS.values()):
        peer(module)
    if not workload.can_run():
        pytest.skip("needs a published model, in the folder that NUMBAKIT_MODELS names")
    assert len(race.enter(workload, peers.installed(list(peers.PEERS)))) > 1


@pytest.mark.slow
def test_the_sweep_agrees_with_numpy(monkeypatch):
    monkeypatch.setattr(shortcuts, "forced", None)
    with np.errstate(over="ignore"):
        for case in sweep.cases(180):
            sweep.check(case)


def test_a_published_model_is_found_in_a_folder_or_a_wheel(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBAKIT_MODELS", str(tmp_path))
    assert not any(each.can_run() for each in SUITES["streaming-models"][1:])
    (tmp_path / "dtln_1.onnx").write_bytes(b"loose")
    with zipfile.ZipFile(tmp_path / "any.whl", "w") as wheel:
        wheel.writestr("silero_vad/data/silero_vad.onnx", b"packed")
    assert models.published("dtln_1.onnx").read_bytes() == b"loose"
    assert models.published("silero_vad.onnx").read_bytes() == b"packed"
    assert models.published("dtln_2.onnx") is None


def test_a_report_shows_a_loss(monkeypatch, capsys):
    monkeypatch.setattr(race, "race", lambda *_: {race.OURS: 4e-6, "slow": 9e-6, "fast": 2e-6})
    race.report("suite", WORKLOADS[:1], {})
    assert "worst row 0.50x, 1 lost" in capsys.readouterr().out


def test_the_page_shows_losses_and_replaces_only_its_own_sections():
    peer("matplotlib")
    from asv_bench import page

    many = {"suite": [race.Row("a", 2e-6, "", "JAX", 1e-6), race.Row("b", 1e-6, "", "JAX", 8e-6)]}
    one = {"suite": [race.Row("b", 4e-6, "", "JAX", 6e-6)]}
    assert "| `suite` | 2.00x | 0.50x | 1 of 2 | 1.50x | 1.50x | 0 of 1 |" in page.overview(
        many, one
    )
    assert "| `a` | 2 |  | JAX | **0.50** |  |  |" in page.every_row(many, one)
    front = page.headlines({"gather": many["suite"]}, "2 threads of a CPU: copy 9 GB/s")
    assert front.startswith("Measured on 2 threads of a CPU.")
    assert front.endswith("|---|--:|\n| Gather and its gradient | 2.00x |")
    assert page.chart(many, one).axes[0].get_xlim() == (0.5, 8)
    text = "a<!-- generated: rows -->old<!-- end -->b"
    assert page.filled(text, rows="new") == text.replace("old", "\n\nnew\n\n")


def test_a_measured_table_goes_into_its_section_with_the_machine(monkeypatch, tmp_path):
    peer("matplotlib")
    from asv_bench import tables

    page = tmp_path / "performance.md"
    page.write_bytes((tables.DOCS / page.name).read_bytes())
    monkeypatch.setattr(tables, "DOCS", tmp_path)
    monkeypatch.setattr(tables.Cpu, "hardware", lambda _: "a CPU: copy 9 GB/s")
    monkeypatch.setattr("sys.argv", ["tables"])
    for name in tables.TABLES:
        monkeypatch.setitem(tables.TABLES, name, lambda name=name: print(f"| {name} |"))
    tables.main()
    for name in tables.TABLES:
        section = f"{name} -->\n\nMeasured on a CPU.\n\n| {name} |\n\n<!-- end -->"
        assert section in page.read_text(encoding="utf-8")


def test_asv_follows_every_operation_and_layer():
    public = {*nk.__all__, *(f"rnn.{name}" for name in rnn.__all__)}
    untimed = {"load", "load_all", "load_arrays", "slice_key", "stop_gradient", "rnn.Stream"}
    assert public - set(features.FEATURES) == untimed


@pytest.mark.slow
@pytest.mark.parametrize("name", features.FEATURES)
def test_a_feature_benchmark_runs(name):
    if name == "load_model":
        peer("h5py")
    benchmark = features.Warm()
    benchmark.setup(name)
    result = benchmark.call()
    assert np.size(result[0]) > 1


def test_no_two_workloads_share_a_name():
    names = [workload.name for suite in SUITES.values() for workload in suite]
    assert len(set(names)) == len(names)


def test_asv_skips_the_recurrences_on_a_commit_without_them(monkeypatch):
    monkeypatch.delattr(nk, "stop_gradient")
    monkeypatch.delitem(nk._MODULES, "stop_gradient")  # or it would be imported again
    for suite in ("narrow", "narrow-training", "tensor", "tensor-training"):
        with pytest.raises(NotImplementedError):
            speed.Workloads().setup(SUITES[suite][0].name)
    with pytest.raises(NotImplementedError):
        speed.DelayLine().setup(3)


@pytest.mark.slow
@pytest.mark.parametrize("delay", speed.DelayLine.params[0])
def test_the_timed_delay_line_echoes(delay):
    benchmark = speed.DelayLine()
    benchmark.setup(delay)
    y = benchmark.layer(benchmark.x)[0]
    np.testing.assert_allclose(y[delay:], benchmark.x[delay:] + y[:-delay] / 2, atol=1e-6)
    np.testing.assert_array_equal(benchmark.stream.state[0][0], y[-delay:, 0, 0])
