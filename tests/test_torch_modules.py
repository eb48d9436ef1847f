"""`numbakit.torch` against `torch.nn`."""

import copy
import gc
import io
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_near
from tests.cells import cells, drawn, flat, trained
from tests.conftest import peer
from tests.processes import run_python

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
kinds = pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
STACK = {"num_layers": 3, "bidirectional": True}


@pytest.fixture
def twins(torch):
    def twins(kind, **options):
        """Ours and PyTorch's, whose initial weights come from the same seed."""
        for library in (peer("numbakit.torch"), torch.nn):
            torch.manual_seed(0)
            yield getattr(library, kind)(3, 5, **options)

    return twins


@pytest.fixture
def calls(monkeypatch):
    """The methods of our layers that have been called, lest PyTorch be compared with itself."""
    names = []
    for kind in (nk.LSTM, nk.GRU, nk.RNN):
        for name in ("__call__", "vjp", "load_state_dict"):
            monkeypatch.setattr(kind, name, noting(names, getattr(kind, name)))
    return names


def noting(names, method):
    return lambda *args, **kwargs: names.append(method.__name__) or method(*args, **kwargs)


def leaves(tree):
    return [leaf for item in tree for leaf in leaves(item)] if isinstance(tree, tuple) else [tree]


def assert_agree(actual, expected):
    for ours, theirs in zip(leaves(actual), leaves(expected), strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert (ours.dtype, ours.requires_grad) == (theirs.dtype, theirs.requires_grad)
            arrays = (tensor.detach().double().numpy() for tensor in (ours, theirs))
            assert_near(*arrays, 1e-12 if ours.itemsize == 8 else 1e-5)


def train(torch, module, form="batch", **grad_options):
    """The results for a random input and state, then all the gradients of a random loss."""
    torch.manual_seed(1)
    dtype, rows = module.weight_ih_l0.dtype, () if form == "unbatched" else (4,)
    shape = (*rows, 6, 3) if module.batch_first else (6, *rows, 3)
    count = module.num_layers * (1 + module.bidirectional)
    x, h, c = (
        torch.randn(each, dtype=dtype, requires_grad=True)
        for each in (shape, (count, *rows, module.proj_size or 5), (count, *rows, 5))
    )
    given, state = x, (h, c) if module.mode == "LSTM" else h
    if lengths := {"packed": [2, 5, 1, 5], "sorted": [6, 6, 6, 6]}.get(form):
        pack = torch.nn.utils.rnn.pack_padded_sequence
        given = pack(x, lengths, module.batch_first, enforce_sorted=form == "sorted")
    states = () if form == "stateless" else (state,)
    results = tuple(leaves(module(given, *states)))
    loss = sum((y * torch.randn(y.shape)).sum() for y in results if y is not None and y.grad_fn)
    inputs = [x, *leaves(states), *(each for each in module.parameters() if each.requires_grad)]
    return results, torch.autograd.grad(loss, inputs, **grad_options)


@kinds
@pytest.mark.parametrize("form", ["batch", "stateless", "unbatched", "packed", "sorted"])
@pytest.mark.parametrize(
    "options",
    [{}, STACK | {"batch_first": True, "dropout": 0.4}, STACK | {"bias": False, "proj_size": 2}],
    ids=["plain", "dropout", "projection"],
)
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_results_and_gradients(kind, form, options, dtype, twins, calls, torch):
    options = {name: options[name] for name in options if kind == "LSTM" or name != "proj_size"}
    ours, theirs = twins(kind, **options, dtype=getattr(torch, dtype))
    assert_agree(train(torch, ours, form), train(torch, theirs, form))
    assert calls == ["vjp"] * ours.num_layers


@kinds
def test_inference(kind, twins, calls, torch):
    ours, theirs = (module.eval() for module in twins(kind, **STACK, dropout=0.5))
    x = torch.randn(3, 6, 4).permute(1, 2, 0)
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, [1, 6, 2, 3], enforce_sorted=False)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            for given in (x, packed, x[:, :0]):
                assert_agree(ours(given), theirs(given))
    assert calls == ["__call__"] * 12  # with no repacking


@kinds
def test_it_is_pytorchs_module(kind, twins, torch):
    ours, theirs = twins(kind, **STACK)
    x = torch.randn(6, 3)
    ours(x)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    assert vars(ours).keys() == vars(theirs).keys()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.save(ours, file := io.BytesIO())
    file.seek(0)
    for twin in (copy.deepcopy(ours), torch.load(file, weights_only=False)):
        assert type(twin) is type(ours)
        assert_agree(twin(x), theirs(x))
    reference, ours = weakref.ref(ours), None
    gc.collect()
    assert reference() is None


@kinds
@pytest.mark.parametrize("is_training", [False, True])
def test_weights_are_never_stale(kind, is_training, twins, torch):
    def optimise(module):
        module(x)[0].sum().backward()
        torch.optim.SGD(module.parameters(), lr=0.1).step()

    def poke(module):
        module.weight_hh_l1.detach().numpy()[-1, -1] += 1

    def replace(module):
        module.weight_ih_l1 = torch.nn.Parameter(module.weight_hh_l0.data.T.contiguous().T)

    (ours, theirs), x = twins(kind, num_layers=2), torch.randn(6, 2, 3)
    for change in [
        lambda module: None,
        optimise,
        lambda module: module.bias_hh_l0.data.add_(1),
        lambda module: setattr(module.weight_ih_l0, "data", -module.weight_ih_l0.data),
        poke,
        replace,
        lambda module: module.load_state_dict({k: -w for k, w in module.state_dict().items()}),
        lambda module: peer("torch.nn.utils.prune").l1_unstructured(module, "weight_hh_l0", 0.5),
        lambda module: torch.nn.utils.parametrizations.weight_norm(module, "weight_ih_l0"),
    ]:
        change(ours), change(theirs)
        with torch.set_grad_enabled(is_training):
            assert_agree(ours(x), theirs(x))


def test_a_change_of_dtype(twins, torch):
    ours, theirs = twins("GRU")
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float32):
        assert_agree(train(torch, ours.to(dtype)), train(torch, theirs.to(dtype)))


@kinds
def test_graphs_that_overlap_or_are_kept(kind, twins, torch):
    def gradients(module):
        module.weight_ih_l0.requires_grad_(False)
        first, state = module(x)
        second, state = module(x * 2, state)
        leaves(state)[-1].sum().backward(retain_graph=True)
        (first.sum() + second.square().sum()).backward()
        with pytest.raises(RuntimeError, match="second time"):
            first.sum().backward()
        y, _ = module(x)
        torch.nn.init.ones_(module.weight_hh_l0)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
        return tuple(parameter.grad for parameter in module.parameters())

    x = torch.randn(6, 2, 3)
    assert_agree(*map(gradients, twins(kind)))


@kinds
@pytest.mark.parametrize("form", ["batch", "packed"])
def test_second_derivatives(kind, form, twins, torch):
    def penalty_gradients(module):
        module.weight_hh_l1 = module.weight_hh_l1_reverse  # a tied weight counts once for each use
        _, gradients = train(torch, module, form, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in gradients), [*module.parameters()])

    assert_agree(*map(penalty_gradients, twins(kind, **STACK, dropout=0.3, dtype=torch.float64)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Converting a tensor")
def test_transforms(twins, torch):
    def autocast(module):
        with torch.autocast("cpu"):
            return module(x)

    def tangent(module):
        with (forward_ad := torch.autograd.forward_ad).dual_level(), torch.no_grad():
            return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x))[0]).tangent

    def checkpointed(module):
        y, _ = peer("torch.utils.checkpoint").checkpoint(module, x, use_reentrant=False)
        return torch.autograd.grad(y.sum(), module.weight_hh_l0)

    def substituted(module):
        weights = {key: 2 * weight for key, weight in module.named_parameters()}
        return torch.func.functional_call(module, weights, x)

    x, (ours, theirs) = torch.randn(4, 2, 3), twins("GRU", num_layers=2)
    for use in [
        autocast,
        tangent,
        checkpointed,
        substituted,
        lambda module: torch.func.grad(lambda x: module(x)[0].sum())(x),
        lambda module: torch.autograd.functional.jacobian(module, x, vectorize=True),
        lambda module: torch.jit.trace(module, x + 1)(x),
    ]:
        assert_agree(use(ours), use(theirs))
    with pytest.raises(NotImplementedError, match=r"state_dict into a torch\.nn\.GRU"):
        torch.jit.script(torch.nn.Sequential(ours))
    assert ours.to("meta")(x.to("meta"))[0].shape == (4, 2, 5)


@pytest.mark.slow
@kinds
@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_compiling_and_exporting(kind, twins, calls, torch):
    x, (ours, theirs) = torch.randn(4, 2, 3), twins(kind)
    assert_agree(torch.export.export(ours, (x + 1,)).module()(x), theirs(x))
    assert not calls
    assert_agree(torch.compile(lambda x: ours(x.sin()), backend="aot_eager")(x), theirs(x.sin()))
    assert calls == ["vjp"]


@kinds
def test_bad_calls_fail_as_in_pytorch(kind, twins, torch):
    (ours, theirs), x = twins(kind), torch.ones(6, 2, 3)
    states = [(h, h) if kind == "LSTM" else h for h in (torch.ones(1, 3, 5), x[:1, :, :1].double())]
    for arguments in [[x[0, 0]], [x[..., 1:]], [x[:0]], [x.double()], *([x, h] for h in states)]:
        with pytest.raises((RuntimeError, ValueError)) as expected:
            theirs(*arguments)
        with pytest.raises(expected.type) as caught:
            ours(*arguments)
        assert str(caught.value) == str(expected.value)
    for sizes in ([2, 4], [3, 2]):
        with pytest.raises(ValueError, match="batch_sizes"):
            ours(torch.nn.utils.rnn.PackedSequence(x[:, 0], torch.tensor(sizes)))


@kinds
@pytest.mark.parametrize("shape", [(1, 3, 5), (3, 3, 5), (4, 3, 5), (2, 2, 5), (2, 3, 4), (3, 5)])
def test_a_packed_batch_names_the_state_that_it_needs(kind, shape, twins, torch):
    ours, _ = twins(kind, num_layers=2)
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(n, 3) for n in (4, 2, 1)])
    good, bad = torch.zeros(2, 3, 5), torch.zeros(shape)
    for state in [(bad, good), (good, bad)] if kind == "LSTM" else [bad]:
        with pytest.raises(RuntimeError, match=r"\(2, 3, 5\), got") as caught:
            ours(packed, state)
        assert str(list(shape)) in str(caught.value)


def test_a_kept_loss_does_not_keep_its_tape(twins, torch):
    (ours, _), x, losses = twins("LSTM"), torch.ones(200, 50, 3), []
    ours(x)[0].sum().backward()
    tracemalloc.start()
    try:
        for _ in range(20):
            losses.append(ours(x)[0].sum())
            losses[-1].backward()
        assert tracemalloc.get_traced_memory()[0] < 10 * x.nbytes  # a tape is more
    finally:
        tracemalloc.stop()


def test_threads_share_a_module(twins, torch):
    def gradient(module, x):
        return torch.autograd.grad(module(x)[0].sum(), module.weight_hh_l0)

    (ours, theirs), inputs = twins("LSTM"), torch.randn(16, 20, 2, 3)
    with ThreadPoolExecutor(4) as pool:
        for x, actual in zip(inputs, pool.map(gradient, [ours] * 16, inputs), strict=True):
            assert_agree(actual, gradient(theirs, x))


@pytest.mark.slow
@pytest.mark.skipif(numba.config.NUMBA_NUM_THREADS < 2, reason="needs a limit to lower")
def test_pytorchs_thread_limit_is_kept_and_obeyed(torch):
    code = """
        import numba, torch, numbakit as nk, numbakit.torch
        call = nk.GRU.__call__
        nk.GRU.__call__ = lambda *a, **k: print(numba.get_num_threads()) or call(*a, **k)
        torch.set_num_threads(1)
        numbakit.torch.GRU(3, 5).requires_grad_(False)(torch.ones(2, 3))
        print(torch.get_num_threads(), numba.get_num_threads())
    """
    assert run_python(code).split() == ["1", "1", str(numba.config.NUMBA_NUM_THREADS)]


def test_an_rnn_with_relu(twins, calls, torch):
    ours, theirs = twins("RNN", nonlinearity="relu", **STACK)
    assert_agree(train(torch, ours, "packed"), train(torch, theirs, "packed"))
    assert calls == ["vjp"] * 3


@pytest.mark.parametrize("name", ["denoiser", "dense"])
def test_a_step_function_as_a_module(name, torch, rng):
    step, shapes, sizes = cells(3, 4)[name]
    weights, x, lengths = drawn(shapes, rng), rng.standard_normal((2, 5, 3)), [2, 5]
    module = peer("numbakit.torch").Recurrent(step, weights, 3, sizes, batch_first=True)
    assert sorted(module.state_dict()) == sorted(flat(weights))
    state = tuple(rng.standard_normal((2, n)) for n in sizes)
    inputs = [torch.tensor(each, requires_grad=True) for each in (x, *state)]
    layer = nk.Recurrent(step, weights, 3, sizes, batch_first=True, dtype="f8")
    for _ in range(2):  # the second time, with the weights that an optimiser left
        y, last = module(inputs[0], inputs[1:], lengths=torch.tensor(lengths))
        parameters = [module.get_parameter(key) for key in flat(weights)]
        grads = torch.autograd.grad([y, *last], inputs + parameters, [y, *last])
        seeds = layer(x, state, lengths=lengths)
        expected = trained(layer, x, state, *seeds, lengths)
        for ours, theirs in zip((y, *last, *grads), expected, strict=True):
            assert_near(ours.detach().numpy(), theirs, 1e-12)
        module(inputs[0])[0].square().mean().backward()
        torch.optim.SGD(module.parameters(), lr=0.1).step()
        layer.load_state_dict(module.state_dict())
    with torch.no_grad():
        assert_near(copy.deepcopy(module)(inputs[0].float())[0].numpy(), layer(x)[0], 1e-5)


def test_what_a_step_module_refuses(torch):
    def make(weights):
        return peer("numbakit.torch").Recurrent(lambda x, s, w: (np.tanh(x), s), weights, 3, (2,))

    shared = torch.nn.Parameter(torch.ones(2))
    module, x = make({"a": shared}), torch.ones(4, 1, 3, requires_grad=True)
    assert module.a is shared
    with pytest.raises(ValueError, match="cannot have the weight 'train'"):
        make({"train": np.ones(2)})
    with pytest.raises(TypeError, match=r"x must be float32 or float64, not torch\.float16"):
        module(x.half())
    with pytest.raises(TypeError, match="x must be a plain tensor on the CPU"):
        module(x.to("meta"))
    with pytest.raises(TypeError, match="state must be a tuple of 1 or None"):
        module(x, x)
    with pytest.raises(NotImplementedError, match="no second"):
        torch.autograd.grad(module(x)[0].sum(), x, create_graph=True)


@pytest.mark.parametrize("options", [{}, STACK])
def test_an_input_that_needs_no_gradient(torch, twins, options):
    def gradients(module):
        x = torch.linspace(-1, 1, 72).reshape(6, 4, 3)
        module(x)[0].square().sum().backward()
        return x.grad, *(weight.grad for weight in module.parameters())

    assert_agree(*map(gradients, twins("LSTM", **options)))
