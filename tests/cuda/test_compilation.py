"""Every kernel compiles, to the code that it is meant to. Needs no GPU."""

import importlib
import itertools
import pkgutil
import re

import ml_dtypes
import numpy as np
import pytest
from scipy.special import erf, expit

import numbakit as nk
from numbakit.cells.compiling import program_of
from numbakit.cells.graph import PRIMITIVES
from numbakit.cells.passes import inference_of, training_of
from numbakit.cells.program import Form
from numbakit.cells.recurrence import LOOP
from numbakit.indexmath import MAX, MIN, SET, SUM
from tests.cells import cells, drawn
from tests.conftest import peer
from tests.devices import IS_SIMULATED

pytestmark = [pytest.mark.slow, pytest.mark.skipif(IS_SIMULATED, reason="nothing is compiled")]

F4, F8 = np.dtype("f4"), np.dtype("f8")


def _every_function(x, state, w):
    """But the waves."""
    unary = np.sqrt, np.exp, np.expm1, np.log, np.log2, np.log1p, np.abs, np.floor, np.rint
    unary += np.log10, np.tanh, expit, erf, nk.stop_gradient
    unary += np.arcsin, np.arccos, np.arctan, np.sinh, np.cosh, np.arcsinh, np.arccosh, np.arctanh
    unary += (lambda v: np.arctan2(v, w["b"]) + np.hypot(v, w["b"]),)
    total = sum(function(x) for function in unary) + np.logaddexp(x, w["b"]) * x ** w["b"]
    total = np.maximum(np.clip(total, -x, 3) / x, (x < 2) - total)
    return np.where(x == 1, np.minimum(total, x.max(axis=1, keepdims=True)), x <= 2), ()


def _every_nest(x, state, w):
    """Several axes, folds over some of them, lookups, and in its gradient both scatters."""
    (grid,), at = state, x[:, :2].astype(int)
    windows = np.lib.stride_tricks.sliding_window_view(grid, 2, axis=1)
    lines = w["table"][at] * np.take_along_axis(grid, at[:, :, None], axis=1)
    return windows.max(axis=(1, 3)), (grid * x[:, :, None] + lines.sum(axis=1)[:, None],)


def _step_of(layer):
    return layer._stack.directions[0].step


def programs():
    """Those of some layers, forwards and backwards, with their dtypes."""
    step, shapes, sizes = cells(3, 9)["normed_lstm"]
    layers = [
        nk.LSTM(3, 12, peepholes=True, cell_clip=1, proj_size=6, dtype=F8),
        nk.GRU(3, 9, reset_after=False),
        nk.Recurrent(step, drawn(shapes, np.random.default_rng(0)), 3, sizes),
        nk.LSTM(3, 9),
        nk.Recurrent(_every_nest, {"table": np.ones((3, 4))}, 3, [(3, 4)]),
        nk.Recurrent(_every_function, {"b": np.ones(3)}, 3),
    ]
    return [
        (program_of(recurrence, Form(interleaves=True)), layer.dtype)
        for layer in layers
        for recurrence in training_of(_step_of(layer))[:2]
    ]


def nest_sources():
    from numbakit.backends.cuda import narrow, nests

    of_rows, dtype = programs()[8]
    by_nest = {
        nests.written_out(nest, dtype)[0] for program, dtype in programs() for nest in program.nests
    }
    return {*by_nest, narrow.written_out(of_rows.phases[LOOP], dtype)[0]}


def loop_sources():
    """Between them, they have every tile and both places for the weights."""
    from numbakit.backends.cuda import loops, teams
    from numbakit.backends.cuda.products import Tile
    from numbakit.backends.cuda.queues import Card

    turns, sources = itertools.count(1), []
    for n, (program, dtype) in enumerate(programs()[:10]):
        stages = program.phases[LOOP]
        plan = teams.best_plan(stages, 2, dtype.itemsize, Card(132, 200_000, 132))
        gates = [product.result.gates for product in teams.products_of(stages)]
        tiles = teams.tiles_for(stages, dtype.itemsize)
        shapes = [tiles[next(turns) % 3 if teams.is_crowded(stages) else -1] for _ in gates]
        chosen = tuple(
            Tile(*shape, own, n % 2 == 0, n % 3 > 0)
            for shape, own in zip(shapes, gates, strict=True)
        )
        sources.append(loops.LoopSource(loops._Writer(stages, plan, dtype).source, chosen))
    return sources


@pytest.fixture(scope="module")
def variants():
    """By a kernel's name, its arguments for each way through its code."""
    peer("numba_cuda")
    from numbakit.backends.cuda.access import Access
    from numbakit.backends.cuda.scatter import Folding
    from numbakit.backends.cuda.walks import Walk

    def of(dtype, *more):
        return Access.of(np.dtype(dtype), *more)

    flat, deep, wide = Walk(True, 1, 1), Walk(True, 0, 1), Walk(False, 0, 1)
    return {
        "copy": [
            (Walk(True, 4, 16),),
            (Walk(True, 1, 1),),
            (Walk(True, 0, 8),),
            (Walk(False, 0, 16),),
        ],
        "copy_many": [(Walk(True, 2, 16),), (Walk(False, 0, 2),)],
        "transpose": [(Walk(True, 2, 4),), (Walk(False, 0, 8),)],
        "read_rows": [(flat, of("i4")), (wide, of(">u8", 1, False))],
        "copy_rows": [
            (Walk(True, 2, 16), of("i8"), "copy", False),
            (Walk(False, 0, 4), of("u1"), "pick", True),
            (Walk(True, 3, 16), of("i8"), "put", False),
        ],
        "tally": [()],
        "distribute": [()],
        "fold_runs": [
            (of("f4", 4), Folding(SUM), True),
            (of("f4", 4), Folding(SUM), False),
            (of("f2", 4), Folding(MAX), True),
            (of("u8", 1, False), Folding(MIN), True),
            (of("f8", 2), Folding(SUM), False),
            (of("u4", 4), Folding(SET), True),
            (of("f4", 4), Folding(SUM, has_bags=True, into_bags=True, is_weighted=True), True),
            (of("i2", 8), Folding(MIN, has_bags=True, into_bags=True), True),
            (of("u8", 2), Folding(SUM, has_bags=True, is_weighted=True), True),
        ],
        "finish_rows": [(of("f4"), True), (of("u1"), False)],
        "best_items": [(of("f2"), MAX), (of("i4"), MIN)],
        "add_terms": [
            (of("f4"), of("f4"), Walk(True, 2, 1), flat),
            (of(ml_dtypes.bfloat16), of(ml_dtypes.bfloat16), deep, wide),
            (of("u8"), of("u8"), flat, flat),
            (of("f8"), of("f8"), wide, flat),
        ],
        "pointwise": [
            ("set", of("f4"), of("i8"), flat),
            ("set", of("f2"), of("f8"), wide),
            ("add", of("f4"), of("f4"), deep),
            ("multiply", of("f4"), of("f4"), flat),
        ],
        "draw_mask": [(of("f4"),)],
        "nest_kernel": [(source,) for source in nest_sources()],
        "loop_kernel": [(source,) for source in loop_sources()],
    }


@pytest.fixture(scope="module")
def kernels(variants):
    """Every kernel in the package, by name."""
    import numbakit.backends.cuda

    found = {}
    for module in pkgutil.iter_modules(numbakit.backends.cuda.__path__):
        members = vars(importlib.import_module(f"numbakit.backends.cuda.{module.name}"))
        found |= {
            name: member for name, member in members.items() if hasattr(member, "makes_kernels")
        }
    return found


@pytest.mark.parametrize("age", ["older", "hopper"])
def test_every_kernel(kernels, variants, age):
    from numbakit.backends.cuda.toolkit import MAJOR

    capability = (9, 0) if age == "hopper" else (7, 0) if MAJOR == 12 else (8, 0)
    assert kernels.keys() == variants.keys()
    for kernel in (kernels[name](*each) for name in kernels for each in variants[name]):
        name, (_, _, ptx, log) = kernel.name, kernel.compile(capability)
        assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, name
        is_tuned = "32bit" in name and "64bit" not in name and capability >= (8, 0)
        if is_tuned:  # half of a processor's threads then fit
            assert int(re.search(r"Used (\d+) registers", log)[1]) <= 64, name
        if "float64" not in name or "nest" not in name:  # one that only copies moves bits
            assert (".f64" in ptx) == ("float64" in name), name
        if name.startswith("loop"):  # what a member wrote is then seen by the others
            assert re.search(r"red\.release\.gpu[^}]*ld\.acquire\.gpu", ptx), name
        assert not re.search(r"\bcall\b", ptx), name
        if "by16" in name or "float32x4" in name:
            for move in ("ld", "st"):
                assert re.search(rf"{move}\.global\.v4\.[ubf]32", ptx), name
        if name.startswith("copy") and "32bit" in name and not name.endswith("pick_1"):
            assert not re.search(r"\b(div|rem)\.", ptx), name


def test_a_kernel_is_compiled_once_for_each_gpu(kernels, monkeypatch, tmp_path):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    kernel = kernels["tally"]()
    entry, cubin = kernel.cached((8, 0))
    assert cubin.startswith(b"\x7fELF")
    assert entry.encode() in cubin
    assert kernel.cached((9, 0)) != (entry, cubin)
    monkeypatch.setattr(kernel, "compile", None)
    assert kernel.cached((8, 0)) == (entry, cubin)


def test_compiling_asks_for_no_gpu(kernels, monkeypatch):
    """Asking opens a context on the first one, wherever the data is."""
    from numba.cuda import dispatcher

    from numbakit.backends.cuda.kernels import CudaKernel, helper

    monkeypatch.setattr(dispatcher, "get_current_device", ask := lambda: pytest.fail("it asked"))
    doubled = helper(lambda n: 2 * n)

    def run(n):
        doubled(n)

    assert CudaKernel("with_a_new_helper", run).compile((8, 0)).cubin.startswith(b"\x7fELF")
    assert dispatcher.get_current_device is ask


def test_the_assemblers_complaint_is_passed_on(kernels):
    from numbakit.backends.cuda.toolkit import assemble

    with pytest.raises(RuntimeError, match=r"(?s)Unsupported .version 99.*of several releases"):
        assemble(".version 99.0\n.target sm_80\n.address_size 64\n", (8, 0))


def test_those_programs_have_every_primitive_and_kind_of_nest():
    nests = [nest for program, _ in programs() for nest in program.nests]
    with_code = {op for op, primitive in PRIMITIVES.items() if primitive.code}
    assert with_code - {node.op for nest in nests for node in nest.nodes} == {"sin", "cos", "tan"}
    stores = [store for nest in nests for store in nest.stores]
    assert {store.fold for store in stores} == {"", "sum", "max"}
    assert {bool(store.target.lookup) for store in stores if store.adds} == {False, True}
    assert any(access.lookup for nest in nests for access in nest.reads())
    assert {(True,), (False, False), (True, False)} <= {nest.serial for nest in nests}


@pytest.fixture
def compiled_nests(kernels):
    """Gives the binaries of a step that has no weights."""
    from numbakit.backends.cuda.nests import written_out

    def binaries(step, input_size, dtype=F4):
        layer = nk.Recurrent(step, {}, input_size)
        nests = program_of(inference_of(_step_of(layer)), Form()).nests
        sources = {written_out(nest, dtype)[0] for nest in nests}
        return [kernels["nest_kernel"](source).compile((8, 0)) for source in sources]

    return binaries


def test_a_nest_with_waves(compiled_nests):
    """Apart, since NVIDIA's sine keeps a stack frame for very large arguments."""
    (binary,) = compiled_nests(lambda x, state, w: (np.sin(x) + np.cos(x) * np.tan(x), ()), 3)
    assert "0 bytes spill stores" in binary.log


def test_a_long_step_has_nothing_that_numba_takes_quadratic_time_for(kernels):
    """Such are a long run of statements with no branch, and many names that are assigned twice."""
    from numbakit.backends.cuda import narrow

    def step(x, state, w):
        (y,) = state
        for n in range(100):
            y = np.tanh(y * n + x)
            y = y - y.max(axis=1, keepdims=True) if n == 50 else y
        return y, (y,)

    program = program_of(inference_of(_step_of(nk.Recurrent(step, {}, 3, (3,)))), Form(True))
    text = narrow.written_out(program.phases[LOOP], F4)[0].text
    assert max(run.count("\n") for run in re.split(r"\b(?:if|for) ", text)) < 30
    computed = re.findall(r"(\w+) = tanh", text)
    assert len(computed) >= 100
    assert all(text.count(f" {name} = ") == 1 for name in computed)


def test_every_function_in_float64(compiled_nests):
    binaries = compiled_nests(lambda x, state, w: _every_function(x, state, {"b": x}), 3, F8)
    assert any("fma.rn.f64" in binary.ptx for binary in binaries)
