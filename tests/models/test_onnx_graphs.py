"""Branches, loops and functions in an ONNX file, and all that is refused."""

import numpy as np
import pytest

import numbakit as nk
from tests.conftest import peer
from tests.models.onnx_checks import assert_runs_alike, loaded, normal, written

ONE, ZERO = np.array(1), np.array(0)


def test_a_branch_follows_an_integer_input(rng, tmp_path):
    text = """g (float[4] x, int64 rate) => (float[N] y) {
        is_one = Equal(rate, one)
        y = If<
            then_branch = a () => (float[4] v) {v = Tanh(x)},
            else_branch = b () => (float[8] v) {v = Concat<axis = 0>(x, x)}
        >(is_one)
    }"""
    for rate in (ONE, ZERO):
        assert_runs_alike(written(tmp_path, text, one=ONE), normal(rng, 4), rate)


LOOP = """g (float[T, 5] x) => (float[A, 5] last, float[B, C] ys) {{
    size = Shape(x)
    count = Gather(size, zero)
    go = Less(zero, count)
    n, last, ys = Loop<body = body (int64 i, bool on, int64 t, float[A, 5] h)
        => (bool more, int64 next, float[A, 5] after, float[C] y) {{
        next = Add(t, one)
        more = Less(next, count)
        {body}
    }}>({most}, go, zero, start)
}}"""


@pytest.mark.parametrize(
    "body",
    [
        "y = Gather(x, t) a = MatMul(h, w) b = Add(a, y) after = Tanh(b)",
        "a = Unsqueeze(i, axes) b = Unsqueeze(next, axes) c = Slice(x, a, b)"
        "after = Add(h, c) y = Squeeze(after, axes)",
        "y = Gather(x, i) a = Unsqueeze(y, axes) after = Concat<axis = 0>(h, a)",
    ],
    ids=["a lookup", "a slice by the counter", "a state that grows"],
)
@pytest.mark.parametrize("most", ['""', "four"])
def test_a_loop_runs_as_often_as_its_counters_say(body, most, rng, tmp_path):
    stored = {"zero": ZERO, "one": ONE, "four": np.array(4), "axes": np.array([0])}
    stored |= {"start": normal(rng, 1, 5), "w": normal(rng, 5, 5)}
    path = written(tmp_path, LOOP.format(body=body, most=most), **stored)
    assert_runs_alike(path, normal(rng, 6, 5))


def test_a_lookup_may_be_all_that_reads_a_loop(rng, tmp_path):
    text = """g (float[7, 1, 3] x, int64[2] at) => (float[2, 1, 1, 4] y) {
        all = RNN<hidden_size = 4>(x, W, R)
        y = Gather(all, at)
    }"""
    path = written(tmp_path, text, W=normal(rng, 1, 4, 3), R=normal(rng, 1, 4, 4))
    assert_runs_alike(path, normal(rng, 7, 1, 3), np.array([5, -1]))


def test_a_bad_index_inside_a_loop_is_an_error(rng, tmp_path):
    text = """g (int64[4] tokens) => (float[3] total) {
        total = Scan<num_scan_inputs = 1, body = b (float[3] h, int64 token) => (float[3] after) {
            line = Gather(table, token)
            after = Add(h, line)
        }>(start, tokens)
    }"""
    path = written(tmp_path, text, table=normal(rng, 5, 3), start=normal(rng, 3))
    model = assert_runs_alike(path, np.array([4, 0, 2, -5]))
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        model([4, 0, 5, 1])


def test_local_functions_and_lists(rng, tmp_path):
    text = """g (float[3, 4] x) => (float[4, 2] y) {
        parts = SplitToSequence<keepdims = 0>(x)
        a = SequenceAt(parts, one)
        b = own.leaky<slope = 0.25>(a)
        pair = SequenceConstruct(a, b)
        y = ConcatFromSequence<axis = 1, new_axis = 1>(pair)
    }
    <domain: "own", opset_import: ["": 18]>
    leaky <slope> (v) => (u) {u = LeakyRelu<alpha: float = @slope>(v)}"""
    assert_runs_alike(written(tmp_path, text, one=ONE), normal(rng, 3, 4))


def test_one_error_lists_all_that_is_not_supported(tmp_path):
    text = """g (float[2] x, string[2] words) => (float[2] y) {
        a = RandomUniformLike(x)
        b = own.Secret(a)
        c = Relu<slope = 2.0>(b)
        d = Gather(c)
        y = If<then_branch = p () => (float[2] v) {v = Bernoulli(c)},
               else_branch = q () => (float[2] v) {v = Softmax<site = 1>(c)}>(x)
    }"""
    with pytest.raises(ValueError, match=r"cannot load .*model\.onnx") as refusal:
        loaded(tmp_path, text)
    causes = "RandomUniformLike", "own.Secret", "Relu with the attribute slope", "Bernoulli"
    causes += "attribute site", "STRING, in words", "its input indices"
    assert all(cause in str(refusal.value) for cause in causes)


@pytest.mark.parametrize("opset", [8, 1000])
def test_an_unknown_operator_set_is_refused(opset, tmp_path):
    with pytest.raises(ValueError, match=f"operator set {opset}"):
        loaded(tmp_path, "g (float[2] x) => (float[2] y) {y = MatMul(x, x)}", opset)


def loop_of(count, condition):
    body = "b (int64 i, bool on, float[2] h) => (bool more, float[2] after)"
    return f"y = Loop<body = {body} {{{condition} after = Tanh(h)}}>({count}, yes, x)"


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Expand(x, huge)", "too large|broadcast"),
        ("y = ConstantOfShape(huge)", "too large"),
        ("y = Tile(x, long)", "too large"),
        ("y = Pad(x, huge)", "too large"),
        ("y = Range(zero, many, one)", "too large"),
        ("a = Range(zero, million, one) b = Unsqueeze(a, last) y = Add(a, b)", "too large"),
        ("a = Tile(x, some) b = Unsqueeze(a, last) c = Mul(a, b) y = MatMul(c, c)", "too large"),
        (loop_of("many", "more = Identity(on)"), "more turns than the limit"),
        (loop_of('""', "m = ReduceMax(h) more = Cast<to = 9>(m)"), "condition is computed from"),
        (
            "m = ReduceMax(x) n = Cast<to = 7>(m) y = Expand(x, n)",
            "shape is computed from the data",
        ),
        ("y = Gather(x, many)", "Gather .* out of bounds"),
        ("y = Reshape(x, some)", r"Reshape .*\(2,\) cannot be reshaped"),
        ("y = Add(x, later) later = Relu(x)", "nothing before it gives 'later'"),
        ("y = Conv(x, x)", "Conv"),
    ],
)
def test_what_is_too_large_or_cannot_be_known_is_refused(nodes, cause, tmp_path):
    numbers = {"zero": 0, "one": 1, "million": 10**6, "many": 2**60, "yes": True, "last": [-1]}
    numbers |= {"huge": [2**40, 2], "long": [2**40], "some": [8190]}
    stored = {name: np.array(value) for name, value in numbers.items()}
    model = loaded(tmp_path, f"g (float[2] x) => (float[N] y) {{{nodes}}}", **stored)
    with pytest.raises(ValueError, match=cause):
        model(np.ones(2, np.float32))


def test_names_stay_text(rng, tmp_path):
    onnx, name = peer("onnx"), '"); import os; @{x}\n%s'
    model = onnx.load(
        path := written(
            tmp_path, "g (float[9] x) => (float[9] y) {y = Mul(x, w)}", w=normal(rng, 9)
        )
    )
    graph, (node,) = model.graph, model.graph.node
    graph.input[0].name, graph.initializer[0].name = node.input[:] = "self", name
    onnx.save(model, path)
    ours = assert_runs_alike(path, x := normal(rng, 9))
    np.testing.assert_array_equal(ours(self=x), ours(x))
    assert list(ours.recurrent({}).state_dict()) == [name]


def test_a_stored_state_that_load_refuses_is_part_of_a_model(rng, tmp_path):
    text = """g (float[5, 1, 3] x) => (float[5, 1, 1, 4] y) {
        y = GRU<hidden_size = 4>(x, W, R, "", "", start)
    }"""
    sizes = {"W": (1, 12, 3), "R": (1, 12, 4), "start": (1, 1, 4)}
    path = written(tmp_path, text, **{name: normal(rng, *shape) for name, shape in sizes.items()})
    with pytest.raises(ValueError, match=r"initial_h is stored .*nk\.load_model"):
        nk.load(path)
    assert_runs_alike(path, normal(rng, 5, 1, 3))


def test_integers_that_floats_would_confuse_are_refused(tmp_path):
    text = "g (int64[2] i) => (bool[2] y) {a = Gather(ids, i) y = Equal(a, wanted)}"
    model = loaded(tmp_path, text, ids=2**30 + np.arange(3), wanted=np.array(2**30))
    with pytest.raises(ValueError, match="integers beyond 16,777,216 are not supported"):
        model([0, 1])


def test_a_model_may_have_a_hundred_caches(rng, tmp_path):
    ends = [", ".join(f"float[3] {side}{n}" for n in range(100)) for side in "xy"]
    nodes = " ".join(f"y{n} = Neg(x{99 - n})" for n in range(100))
    path = written(tmp_path, f"g ({ends[0]}) => ({ends[1]}) {{{nodes}}}")
    assert_runs_alike(path, *normal(rng, 100, 3))


@pytest.mark.parametrize(("operator", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_oldest_resizing(operator, opset, mode, rng, tmp_path):
    node = f'y = {operator}<mode = "{mode}">(x, s)'
    text = f"g (float[1, 2, 3, 4] x) => (float[1, 2, A, B] y) {{{node}}}"
    path = written(tmp_path, text, opset, s=np.array([1, 1, 2, 1.5], "f4"))
    assert_runs_alike(path, normal(rng, 1, 2, 3, 4))
