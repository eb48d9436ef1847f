"""ONNX's products, convolutions, pools, norms and recurrent layers."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numbakit.cells.equations import gru_update
from numbakit.cells.faults import Check, Fault
from numbakit.cells.loops import scan
from numbakit.cells.standins import Value
from numbakit.models import functions as f
from numbakit.models.functions import Axis
from numbakit.models.onnx_arithmetic import ACTIVATIONS
from numbakit.models.onnx_running import Site, choice, operator

_layer = functools.partial(operator, is_traced=True)
_PADDINGS = "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"

_layer("MatMul")(lambda a, b: a @ b)
_layer("Einsum")(lambda *operands, equation: np.einsum(equation, *operands))
_layer("Det")(lambda x: np.linalg.det(x))
_layer("GlobalAveragePool")(lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True))
_layer("GlobalMaxPool")(lambda x: x.max(tuple(range(2, x.ndim)), keepdims=True))


@_layer("Gemm")
def _gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    y = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    y = y if alpha == 1 else alpha * y
    return y if c is None or beta == 0 else y + (c if beta == 1 else beta * c)


def _axes_of(
    sizes: Sequence[int],
    taps: Sequence[int],
    strides: Any,
    dilations: Any,
    pads: Any,
    auto_pad: str,
) -> list[Axis]:
    rank = len(sizes)
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    columns = taps, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:]
    axes = [Axis(*each) for each in zip(*columns, strict=True)]
    if choice("auto_pad", auto_pad, *_PADDINGS).startswith("SAME"):
        return [a.same(size, auto_pad == "SAME_LOWER") for a, size in zip(axes, sizes, strict=True)]
    return axes


@_layer("Conv", "ConvTranspose")
def _convolution(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    site: Site,
) -> Any:
    sizes, taps, x = x.shape[2:], w.shape[2:], np.moveaxis(x, 1, -1)
    choice("kernel_shape", tuple(kernel_shape or taps), taps)
    axes = _axes_of(sizes, taps, strides, dilations, pads, auto_pad)
    if site.operation.operator == "ConvTranspose":
        x = f.spread(x, [axis.stride for axis in axes])
        w = w.reshape(group, -1, *w.shape[1:]).swapaxes(1, 2).reshape(-1, len(w) // group, *taps)
        w = np.flip(w, tuple(range(2, w.ndim)))
        for n, (axis, size) in enumerate(zip(axes, sizes, strict=True)):
            more, before, after = output_padding[n] if output_padding else 0, *axis[3:]
            if output_shape or auto_pad.startswith("SAME"):
                wanted = output_shape[n - len(axes)] if output_shape else size * axis.stride
                total = axis.stride * (size - 1) + more + axis.span - wanted
                before = (max(total, 0) + (auto_pad != "SAME_UPPER")) // 2
                after = total - before
            ends = axis.span - 1 - before, axis.span - axis.stride - after + more
            axes[n] = Axis(axis.taps, 1, axis.dilation, *ends)
    y = f.convolution(x, np.moveaxis(w, (1, 0), (-2, -1)), axes, group)
    return np.moveaxis(y if bias is None else y + bias, -1, 1)


@_layer("MaxPool", "AveragePool")
def _pool(
    x: Any,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
    storage_order: int = 0,  # of the indices, which are refused
    site: Site,
) -> Any:
    sizes, x = x.shape[2:], np.moveaxis(x, 1, -1)
    axes = _axes_of(sizes, kernel_shape, strides, dilations, pads, auto_pad)
    counted = [axis[3:] for axis in axes] * bool(count_include_pad)
    for n, axis in enumerate(axes):
        if ceil_mode:  # but no window begins behind the image
            after = min(axis.after + axis.stride - 1, axis.span - 1)
            axes[n] = axis._replace(after=after)
    is_max = site.operation.operator == "MaxPool"
    return np.moveaxis(f.max_pool(x, axes) if is_max else f.average_pool(x, axes, counted), -1, 1)


def _by_channel(x: Any, vector: Any) -> Any:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


@_layer("BatchNormalization")
def _batch_norm(
    x: Any,
    scale: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Any:
    choice("training_mode", training_mode, 0)
    factor = scale / np.sqrt(variance + epsilon)
    return (x - _by_channel(x, mean)) * _by_channel(x, factor) + _by_channel(x, bias)


@_layer("InstanceNormalization", "GroupNormalization")
def _group_norm(
    x: Any,
    scale: Any,
    bias: Any,
    *,
    epsilon: float = 1e-5,
    num_groups: int = 0,
    stash_type: int = 1,
) -> Any:
    grouped = x.reshape(len(x), num_groups or x.shape[1], -1, *x.shape[2:])
    y = f.normalized(grouped, tuple(range(2, grouped.ndim)), epsilon)
    # In operator set 18 these have an item for each group, and later one for each channel.
    scale, bias = (v.reshape(y.shape[1], -1, *[1] * (x.ndim - 2)) for v in (scale, bias))
    return (y * scale + bias).reshape(x.shape)


@_layer("LayerNormalization")
def _layer_norm(
    x: Any,
    scale: Any,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    axes = tuple(range(range(x.ndim)[axis], x.ndim))
    y, variance = f.normalized(x, axes, epsilon) * scale, x.var(axes, keepdims=True)
    return (
        y if bias is None else y + bias,
        x.mean(axes, keepdims=True),
        1 / np.sqrt(variance + epsilon),
    )


@_layer("RMSNormalization")
def _rms_norm(
    x: Any, scale: Any, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    squares = (x * x).mean(tuple(range(range(x.ndim)[axis], x.ndim)), keepdims=True)
    return x * (1 / np.sqrt(squares + epsilon)) * scale


@_layer("LpNormalization")
def _unit_length(x: Any, *, axis: int = -1, p: int = 2) -> Any:
    length = np.linalg.norm(x, choice("p", p, 1, 2), axis, keepdims=True)
    return np.where(length == 0, 0, x / length)


# Each cell takes the product of its input, its state, its weights and its activations.


def _rnn(x: Any, state: Any, w: dict[str, Any], squash: Any) -> list[Any]:
    return [squash(x + (w["Wb"] + w["Rb"]) + state[0] @ w["R"])]


def _gru(x: Any, state: Any, w: dict[str, Any], gate: Any, squash: Any) -> list[Any]:
    (h,), gated = state, 2 * state[0].shape[-1]
    x, matrix, bias = x + w["Wb"], w["R"], w["Rb"]
    own = h @ matrix + bias if w["resets_after"] else h @ matrix[:, :gated] + bias[:gated]
    z, r = np.split(gate(x[:, :gated] + own[:, :gated]), 2, -1)
    reset = r * own[:, gated:] if w["resets_after"] else (r * h) @ matrix[:, gated:] + bias[gated:]
    return [gru_update(squash(x[:, gated:] + reset), z, h)]


def _lstm(x: Any, state: Any, w: dict[str, Any], gate: Any, squash: Any, last: Any) -> list[Any]:
    h, c = state
    i, o, forget, new = np.split(x + (w["Wb"] + w["Rb"]) + h @ w["R"], 4, -1)
    if peepholes := w["P"]:
        i, forget = i + peepholes[0] * c, forget + peepholes[2] * c
    c = (1 - gate(i) if w["is_coupled"] else gate(forget)) * c + gate(i) * squash(new)
    return [gate(o + peepholes[1] * c if peepholes else o) * last(c), c]


_CELLS: dict[str, tuple[Callable[..., list[Any]], list[str]]] = {
    "RNN": (_rnn, ["Tanh"]),
    "GRU": (_gru, ["Sigmoid", "Tanh"]),
    "LSTM": (_lstm, ["Sigmoid", "Tanh", "Tanh"]),
}
_IN_CELLS: dict[str, Callable[..., Any]] = {
    **{name.lower(): each for name, each in ACTIVATIONS.items()},
    "tanh": lambda x: np.tanh(x),
    "affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "scaledtanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
}


def _activations(names: list[str], alphas: Any, betas: Any) -> list[Callable[[Any], Any]]:
    """Only the functions that have parameters take them from the lists."""
    lists, found = {"alpha": iter(alphas), "beta": iter(betas)}, []
    for name in names:
        function = _IN_CELLS[choice("an activation", name.lower(), *_IN_CELLS)]
        taken = lists.keys() & inspect.signature(function).parameters
        values = {key: value for key in taken for value in itertools.islice(lists[key], 1)}
        found.append(functools.partial(function, **values))
    return list(found)


@_layer(*_CELLS)
def _recurrent(
    x: Any,
    W: Any,
    R: Any,
    B: Any = None,
    given_lengths: Any = None,
    h: Any = None,
    c: Any = None,
    P: Any = None,
    *,
    activation_alpha: Any = (),
    activation_beta: Any = (),
    activations: Any = None,
    clip: Any = None,
    direction: str = "forward",
    hidden_size: Any = None,
    layout: int = 0,
    input_forget: int = 0,
    linear_before_reset: int = 0,
    site: Site,
) -> Any:
    (cell, defaults), units = _CELLS[site.operation.operator], R.shape[-1]
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    reverses = ways[choice("direction", direction, *ways)]
    choice("hidden_size", hidden_size or units, units)
    choice("the number of directions in R", len(R), len(reverses))
    functions = _activations(activations or defaults * 2, activation_alpha, activation_beta)
    if clip is not None:  # not the last function of an LSTM, as in onnxruntime
        for n in (n for n in range(len(functions)) if n % len(defaults) < 2):
            functions[n] = lambda v, own=functions[n]: own(np.clip(v, -clip, clip))  # type: ignore[misc]
    x, *starts = (
        v.swapaxes(0, 1) if v is not None and choice("layout", layout, 0, 1) else v
        for v in (x, h, c)[: 2 + (cell is _lstm)]
    )
    zeros = np.broadcast_to(np.float32(0), (len(R), x.shape[1], units))
    masks, results = _masks(given_lengths, len(x)), []
    for n, reverse in enumerate(reverses):
        biases = np.split(np.zeros(2 * R.shape[1], np.float32) if B is None else B[n], 2)
        w = {
            "R": R[n].T,
            "Wb": biases[0],
            "Rb": biases[1],
            "P": P is not None and np.split(P[n], 3),
        }
        w |= {"resets_after": linear_before_reset, "is_coupled": input_forget}
        own = functions[n * len(defaults) :][: len(defaults)]

        def turn(state: list[Any], given: list[Any], w: Any = w, own: Any = own) -> Any:
            after = cell(given[0], state, w, *own)
            if not masks:
                return after, after[:1]
            kept = [np.where(given[1], *pair) for pair in zip(after, state, strict=True)]
            return kept, [np.where(given[1], after[0], 0)]

        start = [(zeros if each is None else each)[n] for each in starts]
        start = list(map(x.owner.value_of, start))
        state, (y,) = scan(turn, start, [x @ W[n].T, *masks], len(x), reverse)
        results.append([y, *(np.where(masks[0][0], s, 0) if masks else s for s in state)])
    y, *state = (np.stack(each, -3) for each in zip(*results, strict=True))
    return (np.moveaxis(y, 2, 0), *(s.swapaxes(0, 1) for s in state)) if layout else (y, *state)


def _masks(lengths: Any, count: int) -> list[Any]:
    """Which steps exist, as (T, B, 1), unless all do."""
    if lengths is None:
        return []
    is_good, message = (lengths >= 0) & (lengths <= count), f"a length {{}} is not in [0, {count}]"
    if isinstance(lengths, Value):
        lengths.owner.checks[Check(is_good.node, lengths.node, Fault(ValueError, message))] = None
    elif not is_good.all():
        raise ValueError(message.format(lengths[~is_good][0]))
    elif (lengths == count).all():
        return []
    return [(np.arange(count)[:, None] < lengths)[..., None]]
