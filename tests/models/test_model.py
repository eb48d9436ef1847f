"""Calling a model: arguments, shapes, plans, threads and pickles."""

import gc
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import numbakit as nk
from numbakit.cli import main
from numbakit.models import model as model_module
from tests.conftest import peer
from tests.models.onnx_checks import assert_near, loaded, normal, session, written

DATA = Path(__file__).parent.parent / "data" / "models"
TAGGER = """g (int32[N, T] tokens, float[N, 6] start, int64 width)
    => (float[N, W] y, int64[N] best) {
    embedded = Gather(table, tokens)
    by_time = Transpose<perm = [1, 0, 2]>(embedded)
    first = Unsqueeze(start, zero)
    all, last = GRU<hidden_size = 6>(by_time, W, R, "", "", first)
    h = Squeeze(last, zero)
    end = Unsqueeze(width, zero)
    y = Slice(h, zero, end, one)
    best = ArgMax<axis = 1, keepdims = 0>(h)
}"""
TOKENS, START = np.array([[1, 9, -2], [0, 4, 4]], np.int32), np.full((2, 6), 0.25, np.float32)


def write_tagger(folder):
    sizes = {"table": (10, 4), "W": (1, 18, 4), "R": (1, 18, 6)}
    weights = {k: np.sin(np.arange(np.prod(s), dtype="f4")).reshape(s) for k, s in sizes.items()}
    return written(folder, TAGGER, zero=np.array([0]), one=np.array([1]), **weights)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_tagger(tmp_path_factory.mktemp("tagger"))


@pytest.fixture(scope="module")
def model(path):
    return nk.load_model(path)


def expected(path, tokens=TOKENS, start=START, width=3):
    return session(path).run(None, {"tokens": tokens, "start": start, "width": np.array(width)})


def test_it_describes_its_inputs_and_outputs(model):
    assert model.inputs == {
        "tokens": ((None, None), np.int32),
        "start": ((None, 6), np.float32),
        "width": ((), np.int64),
    }
    assert model.outputs == {"y": ((None, None), np.float32), "best": ((None,), np.int64)}


def test_inputs_go_by_position_or_name_in_any_layout(model, path):
    for _ in range(2):  # the second call repeats the first
        assert_near(model(TOKENS, START, 3), expected(path))
    for _ in range(2):
        strided = np.asfortranarray(TOKENS, np.int64)
        assert_near(model(strided, width=np.int8(3), start=START.tolist()), expected(path))


def test_it_follows_new_shapes_and_an_integer_that_decides_one(model, path):
    for tokens, width in [(TOKENS, 3), (TOKENS, 5), (TOKENS[:, :1], 5), (TOKENS, 3)]:
        assert_near(model(tokens, START, width), expected(path, tokens, width=width))


def test_results_are_new_arrays(model):
    first, second = (model(tokens, START, 3)[0] for tokens in (TOKENS, TOKENS[::-1]))
    assert not np.shares_memory(first, second)
    np.testing.assert_array_equal(first, second[::-1])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((TOKENS, START), TypeError, r"takes the inputs \['tokens', 'start', 'width'\], but got 2"),
        ((TOKENS * 1.0, START, 3), TypeError, "tokens must hold int32, to which float64"),
        ((TOKENS, START[:, :5], 3), ValueError, r"start must have shape \(None, 6\), not \(2, 5\)"),
        ((TOKENS, np.ma.array(START), 3), TypeError, "start is a masked array"),
        ((TOKENS, START[:1].repeat(3, 0), 3), ValueError, "GRU .* do not broadcast"),
        ((TOKENS + 1, START, 3), IndexError, "index 10 is out of bounds .* of the model"),
        ((TOKENS + np.int64(2**32), START, 3), OverflowError, "tokens holds 4294967297"),
        ((TOKENS + 2**24, START, 3), OverflowError, r"must be in \[-16777215, 16777215\]"),
    ],
)
def test_bad_inputs_are_named_and_leave_no_trace(arguments, error, message, model, path):
    model(TOKENS, START, 3)
    with pytest.raises(error, match=message):
        model(*arguments)
    assert_near(model(TOKENS, START, 3), expected(path))


def test_many_threads_share_a_model(model, path):
    cases = [(np.roll(TOKENS, n)[:, : 1 + 2 * (n % 2)], START * n, 3) for n in range(6)] * 50
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: model(*case), cases))
    wanted = [expected(path, *case) for case in cases[:6]]
    for found, own in zip(results, wanted * 50, strict=True):
        assert_near(found, own)


def test_a_model_pickles(model, path):
    assert_near(pickle.loads(pickle.dumps(model))(TOKENS, START, 3), expected(path))


def test_the_first_pickles_still_load(path):
    model, layer = pickle.loads((DATA / "onnx.pickle").read_bytes())
    assert_near(model(TOKENS, START, 3), expected(path))
    y, _ = layer({"tokens": TOKENS[None], "start": START[None]})
    assert_near(y["y"][0], expected(path)[:1])


def test_the_first_pickles_of_keras_still_load():
    model, layer = pickle.loads((DATA / "keras.pickle").read_bytes())
    ids, x, y = np.load(DATA.parent / "old_keras" / "3.15.1.keras.npz").values()
    assert_near((model(ids, x), layer({"ids": ids, "x": x})[0]), [y, y])


@pytest.mark.slow
def test_memory_stays_flat_over_many_lengths(path, monkeypatch):
    monkeypatch.setattr(model_module, "MOST_PLANS", 4)
    model, taken = nk.load_model(path), []
    tracemalloc.start()
    for length in range(2, 32):
        model(np.zeros((2, length), np.int32), START, 3)
        if length % 10 == 1:
            gc.collect()
            taken.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert taken[2] - taken[1] < 200_000  # ten more plans would take five times that


@pytest.mark.parametrize("dtype", ["double", "float16"])
def test_other_floats_keep_their_dtype(dtype, rng, tmp_path):
    text = f"g ({dtype}[2, 20] x) => ({dtype}[2, 9] y) {{a = MatMul(x, w) y = Tanh(a)}}"
    x, w = (rng.normal(size=shape).astype(dtype) for shape in ((2, 20), (20, 9)))
    exact = np.tanh(x.astype(float) @ w.astype(float)).astype(dtype)
    assert_near(loaded(tmp_path, text, w=w)(x), [exact], 8 * np.finfo(dtype).eps)


def test_outputs_may_be_known_empty_or_repeated(tmp_path):
    text = """g (float[N, 3] x) => (int64[2] size, float[N, 3] x, float[N, 3] y) {
        size = Shape(x)
        y = Identity(x)
    }"""
    model = loaded(tmp_path, text)
    for x in (np.ones((2, 3), "f4"), np.ones((2, 3), "f4"), np.ones((0, 3), "f4")):
        assert_near(results := model(x), [np.array(x.shape), x, x])
        results[0][:] = 0


def test_threads_give_the_same_bits(rng, tmp_path, on_each_thread_count):
    text = """g (float[1, 8, 40] x) => (float[1, 1, 200] y) {
        a = Conv<pads = [1, 1]>(x, kernel)
        b = Transpose<perm = [2, 0, 1]>(a)
        all, y = RNN<hidden_size = 200>(b, W, R)
    }"""
    sizes = {"kernel": (400, 8, 3), "W": (1, 200, 400), "R": (1, 200, 200)}
    path = written(tmp_path, text, **{k: normal(rng, *s, scale=0.05) for k, s in sizes.items()})
    x = normal(rng, 1, 8, 40)
    alone, together = on_each_thread_count(lambda: nk.load_model(path)(x))
    np.testing.assert_array_equal(alone, together)
    assert_near(alone, session(path).run(None, {"x": x}))


def test_bench_shows_the_model_and_its_difference(path, capsys):
    peer("onnxruntime")
    with pytest.raises(SystemExit, match=r"tokens has the shape \(None, None\); give one"):
        main(["bench", str(path)])
    main(["bench", str(path), "--input", "tokens=2x3", "--input", "start=2x6", "--input=width=3"])
    shown = capsys.readouterr().out
    assert "tokens: (None, None), int32" in shown
    assert "width = 3" in shown
    assert "times as long" in shown
    assert float(shown.partition("difference: ")[2].partition(",")[0]) < 1e-5


@pytest.mark.slow
def test_warmup_compiles_a_whole_model(rng, tmp_path, monkeypatch):
    from numbakit.compiler import loading

    path = written(tmp_path, "g (float[N, T] x) => (float[N, T] y) {y = Softmax(x)}")
    main(["warmup", str(path), "--input", "x=3x37"])
    monkeypatch.setattr(loading, "parsed", None)  # which any compiling would call
    x = normal(rng, 3, 37)
    assert_near(nk.load_model(path)(x), session(path).run(None, {"x": x}))
