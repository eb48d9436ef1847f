"""The block ops, against TensorFlow's, finite differences and the layers."""

import numpy as np
import pytest

import numbakit as nk
from numbakit import rnn
from numbakit.cells.compiling import program_of
from numbakit.cells.passes import inference_of
from numbakit.cells.program import Form
from numbakit.rnn import lstm_blocks
from tests import reference_rnn
from tests.arrays import assert_fresh, assert_near, assert_same, laid_out

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.not_on_sycl]

SIZES = [(4, 3, 2, 5), (1, 1, 1, 1), (9, 70, 13, 37), (20, 9, 13, 70)]
LSTM_OPS = {
    "LSTMBlockCell": ("lstm_block_cell", "LSTMBlockCellGrad", "lstm_block_cell_grad"),
    "BlockLSTM": ("block_lstm", "BlockLSTMGrad", "block_lstm_grad"),
    "BlockLSTMV2": ("block_lstm_v2", "BlockLSTMGradV2", "block_lstm_grad_v2"),
}


def functions(op):
    forward, _, backward = LSTM_OPS[op]
    return getattr(rnn, forward), getattr(rnn, backward)


def arrays(dtype, **shapes):
    rng = np.random.default_rng(len(shapes))
    return {name: rng.uniform(-1, 1, shape).astype(dtype) for name, shape in shapes.items()}


def lstm_arguments(op, sizes, dtype, length=None):
    """The forward op's arrays, and the two incoming gradients."""
    steps, batch, inputs, hidden = sizes
    rows = (batch,) if op == "LSTMBlockCell" else (steps, batch)
    given = arrays(
        dtype,
        x=(*rows, inputs),
        **dict.fromkeys(["cs_prev", "h_prev"], (batch, hidden)),
        w=(inputs + hidden, 4 * hidden),
        **dict.fromkeys(["wci", "wcf", "wco"], hidden),
        b=4 * hidden,
    )
    given["w"] /= np.sqrt(hidden)
    if op != "LSTMBlockCell":
        given["seq_len_max"] = np.int64(steps if length is None else length)
    return given, arrays(dtype, **dict.fromkeys(["cs_grad", "h_grad"], (*rows, hidden)))


def saved_by(op, outputs):
    return {
        name: value
        for name, value in outputs._asdict().items()
        if name != "h" or op != "LSTMBlockCell"
    }


def gru_arguments(sizes, dtype):
    _, batch, inputs, hidden = sizes
    matrices = {"w_ru": (inputs + hidden, 2 * hidden), "w_c": (inputs + hidden, hidden)}
    return arrays(
        dtype, x=(batch, inputs), h_prev=(batch, hidden), **matrices, b_ru=2 * hidden, b_c=hidden
    )


def assert_like_tensorflow(ours, theirs, steps=None):
    assert ours._fields == theirs._fields
    for name, mine, expected in zip(ours._fields, ours, map(np.asarray, theirs), strict=True):
        if steps is not None and name not in ("cs", "h"):  # TensorFlow leaves the rest unset
            assert not mine[steps:].any()
            mine, expected = mine[:steps], expected[:steps]
        assert mine.dtype == expected.dtype
        assert_near(mine, expected, 1e-5)


@pytest.mark.parametrize("op", LSTM_OPS)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize(
    ("options", "unused_steps"),
    [
        ({}, 0),
        ({"use_peephole": True, "cell_clip": 0.5}, 1),
        ({"cell_clip": -1, "forget_bias": 0.3}, 0),
    ],
)
def test_lstm_ops_match_tensorflow(tf, op, sizes, options, unused_steps):
    (forward, backward), grad_op = functions(op), LSTM_OPS[op][1]
    options = {k: v for k, v in options.items() if k != "forget_bias" or op != "BlockLSTMV2"}
    given, seeds = lstm_arguments(op, sizes, "f4", sizes[0] - unused_steps)
    outputs = forward(**given, **options)
    assert_like_tensorflow(
        outputs, getattr(tf.raw_ops, op)(**given, **options), given.get("seq_len_max")
    )
    given |= saved_by(op, outputs) | seeds | {"use_peephole": options.get("use_peephole", False)}
    assert_like_tensorflow(backward(**given), getattr(tf.raw_ops, grad_op)(**given))


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_gru_ops_match_tensorflow(tf, sizes):
    given = gru_arguments(sizes, "f4")
    r, u, c, h = outputs = rnn.gru_block_cell(**given)
    assert_like_tensorflow(outputs, tf.raw_ops.GRUBlockCell(**given))
    given |= {"r": r, "u": u, "c": c, "d_h": np.cos(h)}
    assert_like_tensorflow(rnn.gru_block_cell_grad(**given), tf.raw_ops.GRUBlockCellGrad(**given))


@pytest.mark.parametrize("op", LSTM_OPS)
@pytest.mark.parametrize("steps", [3, 17])
@pytest.mark.large
def test_lstm_gradients_are_exact_given_the_clip(op, steps):
    (forward, backward), options = functions(op), {"use_peephole": True, "cell_clip": 0.4}
    given, seeds = lstm_arguments(op, (steps + 1, 2, 2, 3), "f8", steps)

    def loss():
        outputs = forward(**given, **options)
        return np.vdot(outputs.cs, seeds["cs_grad"]) + np.vdot(outputs.h, seeds["h_grad"])

    outputs = forward(**given, **options)
    assert (abs(outputs.cs) == 0.4).any()
    for name, ours in (
        backward(**given, **saved_by(op, outputs), **seeds, **options)._asdict().items()
    ):
        assert_fresh(ours, *given.values(), *outputs)
        ours, name = (ours.sum(0), "b") if name == "dicfo" else (ours, name.removesuffix("_grad"))
        assert_near(ours, reference_rnn.gradient(loss, given[name]), 1e-8)


def test_by_default_the_gradient_ignores_the_clip():
    given = [[[0]], [[10]], [[0]], np.zeros((2, 4)), [0], [0], [0], np.zeros(4)]
    given += [*rnn.lstm_block_cell(*given)[:6], [[1]], [[0]], False]
    assert rnn.lstm_block_cell_grad(*given).cs_prev_grad.item() == pytest.approx(0.7310586)
    assert rnn.lstm_block_cell_grad(*given, cell_clip=3).cs_prev_grad == 0


@pytest.mark.large
def test_gru_gradients_are_exact():
    given = gru_arguments(SIZES[0], "f8")
    r, u, c, h = rnn.gru_block_cell(**given)
    d_x, d_h_prev, d_c, d_ru = rnn.gru_block_cell_grad(*given.values(), r, u, c, h)
    for name, ours in {
        "x": d_x,
        "h_prev": d_h_prev,
        "b_c": d_c.sum(0),
        "b_ru": d_ru.sum(0),
    }.items():
        expected = reference_rnn.gradient(
            lambda: np.vdot(rnn.gru_block_cell(**given).h, h), given[name]
        )
        assert_near(ours, expected, 1e-8)


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("BlockLSTM", {"cell_clip": 0.5}),
        ("BlockLSTMV2", {"gate_order": "ifco", "forget_bias": 0, "cell_clip": 0}),
    ],
)
@pytest.mark.parametrize("use_peephole", [False, True])
def test_an_lstm_from_block_weights(op, options, use_peephole):
    given, _ = lstm_arguments(op, SIZES[0], "f8")
    outputs = functions(op)[0](**given, cell_clip=options["cell_clip"], use_peephole=use_peephole)
    peepholes = {name: given[name] for name in ("wci", "wcf", "wco") if use_peephole}
    layer = nk.LSTM.from_block(given["w"], given["b"], **peepholes, **options)
    y, (_, c) = layer(given["x"], (given["h_prev"][None], given["cs_prev"][None]))
    assert_near(y, outputs.h, 1e-12)
    assert_near(c[0], outputs.cs[-1], 1e-12)


def test_a_gru_from_block_weights():
    x, h_prev, *weights = gru_arguments(SIZES[0], "f8").values()
    layer = nk.GRU.from_block(*weights, batch_first=True)
    assert_near(
        layer(x[:, None], h_prev[None])[0][:, 0], rnn.gru_block_cell(x, h_prev, *weights).h, 1e-12
    )


@pytest.mark.parametrize("layout", ["fortran", "reversed", "unaligned"])
def test_any_layout(layout):
    given, seeds = lstm_arguments("BlockLSTM", SIZES[0], "f8")
    outputs = rnn.block_lstm(**given, use_peephole=True)
    everything = given | outputs._asdict() | seeds
    expected = [*outputs, *rnn.block_lstm_grad(**everything, use_peephole=True)]
    moved = {name: laid_out(np.asarray(value), layout) for name, value in everything.items()}
    results = rnn.block_lstm(**{name: moved[name] for name in given}, use_peephole=True)
    for ours, theirs in zip(
        [*results, *rnn.block_lstm_grad(**moved, use_peephole=True)], expected, strict=True
    ):
        assert_near(ours, theirs, 1e-12)

    given = gru_arguments(SIZES[0], "f8")
    outputs = rnn.gru_block_cell(**given)
    moved = [laid_out(value, layout) for value in (*given.values(), *outputs)]
    expected = [*outputs, *rnn.gru_block_cell_grad(*given.values(), *outputs)]
    for ours, theirs in zip(
        [*rnn.gru_block_cell(*moved[:6]), *rnn.gru_block_cell_grad(*moved)], expected, strict=True
    ):
        assert_near(ours, theirs, 1e-12)


@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 3, 0, 4), (2, 3, 4, 0)], ids=str)
def test_empty_axes(sizes):
    with np.errstate(all="ignore"):
        given, seeds = lstm_arguments("BlockLSTM", sizes, "f4")
    outputs = rnn.block_lstm(**given)
    gradients = rnn.block_lstm_grad(**given, **outputs._asdict(), **seeds, use_peephole=True)
    for name, gradient in gradients._asdict().items():
        assert gradient.shape == given[name.removesuffix("_grad")].shape
    given = gru_arguments(sizes, "f4")
    assert (
        rnn.gru_block_cell_grad(*given.values(), *rnn.gru_block_cell(**given)).d_x.shape
        == given["x"].shape
    )


def test_an_infinite_cell_is_clipped():
    given = [[0]], [[np.inf]], [[0]], np.zeros((2, 4)), [0], [0], [0], np.zeros(4)
    assert rnn.lstm_block_cell(*given).cs == 3
    assert rnn.lstm_block_cell(*given, cell_clip=0).h == 0.5
    assert nk.LSTM(1, 1, cell_clip=3)([[0]], (None, [[-np.inf]]))[1][1] == -3


def test_nan_passes_the_clip_and_stays_in_its_row():
    given, _ = lstm_arguments("BlockLSTM", SIZES[0], "f4")
    given["x"][0, 1, 0] = np.nan
    assert_same(
        np.isnan(rnn.block_lstm(**given).cs).all(axis=(0, 2)), np.array([False, True, False])
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"seq_len_max": 5}, ValueError, r"seq_len_max = 5 is not in \[0, 4\]"),
        ({"seq_len_max": None}, TypeError, "seq_len_max must be an integer, not None"),
        ({"x": np.ones((3, 2))}, ValueError, r"x must have shape \(T, B, I\), not \(3, 2\)"),
        ({"h_prev": np.ones((2, 5))}, ValueError, r"h_prev must have shape \(3, H\), not \(2, 5\)"),
        ({"cs_prev": np.ones(5)}, ValueError, r"cs_prev must have shape \(3, 5\), not \(5,\)"),
        ({"w": np.ones((20, 7))}, ValueError, r"w must have shape \(7, 20\), not \(20, 7\)"),
        ({"w": np.ones((7, 20), "f2")}, TypeError, "w must be float32 or float64, not float16"),
        ({"wcf": np.ones(4)}, ValueError, r"wcf must have shape \(5,\), not \(4,\)"),
        ({"b": np.ones(5)}, ValueError, r"b must have shape \(20,\), not \(5,\)"),
    ],
)
def test_refuses(changes, error, message):
    with pytest.raises(error, match=message):
        rnn.block_lstm(**lstm_arguments("BlockLSTM", SIZES[0], "f4")[0] | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": np.ones((7, 21))}, r"w must have shape \(I \+ H, 4 \* H\), not \(7, 21\)"),
        ({"gate_order": "ifgo"}, "gate_order = 'ifgo'"),
        ({"wci": np.ones(5)}, "give wci, wcf and wco together"),
    ],
)
def test_from_block_refuses(changes, message):
    with pytest.raises(ValueError, match=message):
        nk.LSTM.from_block(**{"w": np.ones((7, 20)), "b": np.ones(20), **changes})


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (8, {}, r"block_lstm_grad\(\) missing 11 .* 'b', 'i'"),
        (19, {"clip": 1}, "unexpected keyword argument 'clip'"),
        (20, {}, "takes cell_clip only as a keyword"),
    ],
)
def test_arguments_are_bound_as_by_any_function(count, options, message):
    with pytest.raises(TypeError, match=message):
        nk.rnn.block_lstm_grad(*range(count), **options)


def test_the_product_with_the_input_leaves_the_loop_over_time():
    settings = lstm_blocks._Settings("icfo", 0.0, None)
    sizes = (96, 256), np.dtype("f4"), (64, 64), (160, 256)
    step = lstm_blocks.traced(lstm_blocks._forward_step, settings, *sizes)
    phases = program_of(inference_of(step), Form()).phases[1:4]
    depths = [[each.depth for stage in phase for each in stage.products] for phase in phases]
    assert depths == [[96], [64], []]
