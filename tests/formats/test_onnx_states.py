"""Initial states and lengths that an ONNX file fixes. onnxruntime says which ones matter."""

import numpy as np
import pytest

import numbakit as nk
from tests.conftest import peer
from tests.formats import onnx_models as models
from tests.formats.checks import TOLERANCE, assert_all_near, assert_refused
from tests.formats.onnx_models import BATCH, HIDDEN, INPUTS, STEPS

# Every graph has these. `size` is a state's shape, and `steps` and `rows` are X's first two sizes.
HEAD = """
    <ir_version: 8, opset_import: ["": 17]>
    graph (float[T, N, 4] X, float[1, N, 5] fed, int32[N] lens, bool flag) => (float[A, B, C, D] Y)
    <float zero = {0}, float one = {1}, int64[1] i0 = {0}, int64[1] i1 = {1}, int64[1] i2 = {2},
     int64[1] i5 = {5}, int64 twice = {2}, float[1, 1, 5] h0 = {1, -2, 3, -4, 5}> {
    shape = Shape(X)
    steps = Slice(shape, i0, i1)
    rows = Gather(shape, i1)
    size = Concat<axis = 0>(i1, rows, i5)
    zeros = ConstantOfShape(size)
    learned = Expand(h0, size)
"""
WITH_H, WITH_C = (
    'Y = LSTM<hidden_size = 5>(X, W, R, B, "", s)',
    'Y = LSTM<hidden_size = 5>(X, W, R, B, "", "", s)',
)
WITH_LENGTHS = "s = Cast<to = 6>(n) Y = LSTM<hidden_size = 5>(X, W, R, B, s)"


def choice(first, second):
    branches = [f"g () => (float[1, N, 5] v) {{v = Identity({name})}}" for name in (first, second)]
    return f"s = If<then_branch = {branches[0]}, else_branch = {branches[1]}>(flag)"


ZERO_STATES = [
    "s = Identity(zeros)",
    "s = Expand(zero, size)",
    "s = Mul(fed, zero)",
    "s = Mul(zeros, h0)",
    "s = Add(zeros, zeros)",
    "s = Tanh(zeros)",
    "s = Div(zeros, h0)",
    "s = Sub(learned, learned)",
    "a = Cos(zeros) s = Sub(a, one)",
    "a = Cast<to = 7>(zeros) s = CastLike(a, X)",
    "a = Concat<axis = 0>(zeros, zeros) b = Tile(a, size) c = Mul(size, i0) s = Slice(b, c, size)",
    "a = Concat<axis = 0>(zeros, zeros) s = ReduceSum(a, i0)",
    "a = Constant<value = float[2] {0, 7}>() b = Slice(a, i0, i1) s = Expand(b, size)",
    "s = MatMul(zeros, M)",
    "s = Where(flag, zeros, zero)",
    choice("zeros", "zeros"),
]
STORED_STATES = [
    "s = Add(h0, zeros)",
    "s = Tanh(learned)",
    "s = Sigmoid(zeros)",
    "s = MatMul(learned, M)",
    "a = Mul(fed, zero) s = Add(a, h0)",
    "a = Sub(fed, fed) s = Add(a, h0)",
    "a = Size(X) b = CastLike(a, fed) s = Expand(b, size)",
    "s = RandomNormalLike(fed)",
    "s = RandomUniform<shape = [1, 3, 5]>()",
    "s = Where(flag, learned, fed)",
    "a = Slice(fed, i0, i2, i1) b = Concat<axis = 1>(a, h0) s = Tanh(b)",
    "a = Slice(fed, i0, i2, i1) b = Concat<axis = 0>(i0, i1, i0, i0, i0, i0) s = Pad(a, b, one)",
    "a = Cast<to = 7>(lens) b = Mod(a, rows) s = Gather<axis = 1>(learned, b)",
    "a = SequenceConstruct(learned) s = ConcatFromSequence<axis = 0>(a)",
    choice("learned", "zeros"),
    choice("learned", "fed"),
]
FED_STATES = [
    "s = Identity(fed)",
    "a = MatMul(fed, M) b = Add(a, h0) s = Tanh(b)",
    "a = Slice(fed, i0, i2, i1) b = Mul(h0, zero) s = Concat<axis = 1>(a, b)",
    "a = Cast<to = 7>(lens) b = Mod(a, i5) c = Gather(M, b) d = Tanh(c) s = Unsqueeze(d, i0)",
    'a, s = LSTM<hidden_size = 5>(X, W, R, B, "", zeros)',
    choice("fed", "zeros"),
]


@pytest.fixture
def feeds(rng):
    x, fed = rng.standard_normal((STEPS, BATCH, INPUTS), "f4"), rng.random((1, BATCH, HIDDEN), "f4")
    return {"X": x, "fed": fed, "lens": np.array([2, 6, 1], "i4"), "flag": np.array(True)}


@pytest.fixture
def write(rng, tmp_path):
    onnx = peer("onnx")
    stored = models.random_tensors(rng, "LSTM") | {"M": rng.random((HIDDEN, HIDDEN), "f4")}

    def write(body, head=HEAD, defaults=None, sparse=()):
        model = peer("onnx.parser").parse_model(f"{head} {body} }}")
        for name, array in (stored | (defaults or {})).items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        model.graph.sparse_initializer.extend(sparse)
        onnx.save(model, path := tmp_path / "model.onnx")
        return path

    write.bare = nk.load(write("Y = LSTM<hidden_size = 5>(X, W, R, B)"))
    return write


def assert_loads_whole(path, feeds, **arguments):
    y, _ = nk.load(path)(feeds["X"], **arguments)
    assert_all_near([y], [models.run(path, feeds)[0][:, 0]])


def assert_matters_and_is_refused(path, cause, feeds, bare):
    assert np.abs(models.run(path, feeds)[0][:, 0] - bare(feeds["X"])[0]).max() > 100 * TOLERANCE
    assert_refused(path, f"{cause} is stored in the file")


@pytest.mark.parametrize("state", ZERO_STATES)
def test_zero_states_load(state, write, feeds):
    assert_loads_whole(write(f"{state} {WITH_H}"), feeds)


@pytest.mark.parametrize("state", STORED_STATES)
@pytest.mark.parametrize(("node", "role"), [(WITH_H, "initial_h"), (WITH_C, "initial_c")])
def test_stored_states_are_refused(state, node, role, write, feeds):
    assert_matters_and_is_refused(write(f"{state} {node}"), role, feeds, write.bare)


@pytest.mark.parametrize("state", FED_STATES)
def test_states_from_the_inputs_load(state, write, feeds):
    head = HEAD.replace("D] Y", "D] Y, float[1, N, 5] s")
    y, h = models.run(path := write(f"{state} {WITH_H}", head), feeds)
    assert_all_near([nk.load(path, "Y")(feeds["X"], (h, 0 * h))[0]], [y[:, 0]])


@pytest.mark.parametrize("value", [0, 2])
@pytest.mark.parametrize("way", ["default", "sparse"])
def test_defaults_and_sparse_tensors(way, value, write, feeds):
    onnx, shape = peer("onnx"), feeds["fed"].shape
    if way == "default":
        del feeds["fed"]
        path = write(f"s = Identity(fed) {WITH_H}", defaults={"fed": np.full(shape, value, "f4")})
    else:
        values = onnx.numpy_helper.from_array(np.full(1, value, "f4"), "s")
        places = onnx.numpy_helper.from_array(np.array([3]))
        path = write(WITH_H, sparse=[onnx.helper.make_sparse_tensor(values, places, shape)])
    if value:
        assert_matters_and_is_refused(path, "initial_h", feeds, write.bare)
    else:
        assert_loads_whole(path, feeds)


@pytest.mark.parametrize("operator", ["Loop", "Scan"])
@pytest.mark.parametrize(
    ("start", "carried", "loads"),
    [
        ("zeros", "Identity(h)", True),
        ("fed", "Identity(h)", True),
        ("learned", "Identity(h)", False),
        ("zeros", "Add(s, h0)", False),
    ],
)
def test_states_that_a_loop_carries(operator, start, carried, loads, write, feeds):
    body = f'y, h = LSTM<hidden_size = 5>(X, W, R, B, "", s) next = {carried}'
    state, results = "float[1, N, 5] s", "float[1, N, 5] next, float[T, 1, N, 5] y"
    if operator == "Loop":
        body = f"g (int64 n, bool go, {state}) => (bool on, {results}) {{on = Identity(go) {body}}}"
        loop = f"Loop<body = {body}>(twice, flag, {start})"
    else:
        body = f"g ({state}, int32 n) => ({results}) {{{body}}}"
        loop = f"Scan<body = {body}, num_scan_inputs = 1>({start}, lens)"
    path = write(f"last, ys = {loop} a = Gather(ys, i0) Y = Squeeze(a, i0)")
    if loads:
        h = feeds["fed"] * (start == "fed")
        assert_loads_whole(path, feeds, state=(h, 0 * h))
    else:
        assert_refused(path, "initial_h is stored")


def test_a_state_from_deep_in_a_model(write, feeds):
    chain = " ".join(f"v{n + 1} = Neg(v{n})" for n in range(2000))
    path = write(f"v0 = Identity(fed) {chain} s = Identity(v2000) {WITH_H}")
    assert_loads_whole(path, feeds, state=(feeds["fed"], 0 * feeds["fed"]))


@pytest.mark.parametrize(
    "lengths",
    [
        "n = Expand(steps, rows)",
        "a = Cast<to = 1>(shape) b = Slice(a, i0, i1) n = Tile(b, rows)",
        "a = Expand(i1, rows) n = Mul(a, steps)",
        "n = Concat<axis = 0>(steps, steps, steps)",
        "a = Expand(steps, rows) b, order = TopK(a, rows) n = Gather(b, order)",
        "a = Transpose<perm = [1, 0, 2]>(X) b = Shape<start = 1, end = 2>(a) n = Expand(b, rows)",
    ],
)
@pytest.mark.parametrize("sizes", ["T, N", "?, ?", "6, 3"])
def test_full_lengths_load(lengths, sizes, write, feeds):
    head = HEAD.replace("[T, N, 4]", f"[{sizes}, 4]")
    assert_loads_whole(write(f"{lengths} {WITH_LENGTHS}", head), feeds)


@pytest.mark.parametrize(
    "lengths",
    [
        "n = Constant<value = int64[3] {2, 6, 1}>()",
        "n = Expand(i2, rows)",
        "n = Expand(rows, rows)",
        "a = Expand(steps, rows) b, n = TopK(a, rows)",
        "a = Sub(steps, i1) n = Expand(a, rows)",
        "a = Min(steps, i5) n = Expand(a, rows)",
        "n = Concat<axis = 0>(steps, steps, i2)",
        "a = Cast<to = 7>(lens) b = Slice(a, i0, i2) n = Concat<axis = 0>(b, i0)",
    ],
)
def test_stored_lengths_are_refused(lengths, write, feeds):
    path = write(f"{lengths} {WITH_LENGTHS}")
    assert_matters_and_is_refused(path, "sequence_lens", feeds, write.bare)


def test_stored_lengths_are_full_only_for_a_fixed_number_of_steps(write, feeds):
    body = f"n = Constant<value = int64[3] {{6, 6, 6}}>() {WITH_LENGTHS}"
    assert_loads_whole(write(body, HEAD.replace("[T, N, 4]", "[6, 3, 4]")), feeds)
    assert_refused(write(body), "sequence_lens is stored")


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("LSTM<forget_bias = 1.0>(X, W, R)", "attributes .*forget_bias"),
        ("LSTM<linear_before_reset = 1>(X, W, R)", "attributes .*linear_before_reset"),
        ('LSTM(X, W, R, B, "", "", "", "", M)', "inputs .*M.* beyond"),
        ('GRU(X, W, R, B, "", "", zeros)', "inputs .*zeros.* beyond"),
    ],
)
def test_what_onnx_does_not_define(node, cause, write):
    assert_refused(write(f"Y = {node}"), cause)
