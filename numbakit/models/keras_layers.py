"""Keras's layers that have one input and no state, at inference."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakit.cells import equations
from numbakit.models import functions
from numbakit.models.functions import Axis
from numbakit.models.keras_running import ROWS, Call, Masked, Time, runs

_LAST = "channels_last"
_SOFTMAXES = {"softmax": functions.softmax, "log_softmax": functions.log_softmax}
_SOFTMAXES["softmax_v2"] = functions.softmax  # tf.nn.softmax
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    **equations.ACTIVATIONS,
    **_SOFTMAXES,
    **dict.fromkeys(["silu", "swish"], lambda x: x * equations.sigmoid(x)),
    **dict.fromkeys(["hard_silu", "hard_swish"], lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    **dict.fromkeys(["elu", "celu"], functions.elu),
    "selu": lambda x: 1.0507009873554805 * functions.elu(x, 1.6732632423543772),
    "gelu": functions.gelu,
    "softplus": functions.softplus,
    "log_sigmoid": lambda x: -functions.softplus(-x),
    "mish": lambda x: x * np.tanh(functions.softplus(x)),
    "exponential": np.exp,
    "leaky_relu": lambda x: np.where(x > 0, x, 0.2 * x),
    "relu6": lambda x: np.clip(x, 0, 6),
    "hard_tanh": lambda x: np.clip(x, -1, 1),
    "tanh_shrink": lambda x: x - np.tanh(x),
}


def activation_of(call: Call, activation: Any) -> Callable[[Any], Any]:
    """From a name, or from the class and the options of a layer that stands in for one."""
    if isinstance(activation, str):
        return ACTIVATIONS[activation]
    return functools.partial(ROWS[activation[0]].function, call, **activation[1])


@runs("Activation", keeps_mask=True)
def _activation(call: Call, x: Any, *, activation: Any) -> Any:
    call.along(x, -1 if activation in list(_SOFTMAXES) else ())
    return activation_of(call, activation)(x)


@runs("ReLU", keeps_mask=True)
def _relu(
    call: Call, x: Any, *, max_value: Any = None, negative_slope: Any = 0, threshold: Any = 0
) -> Any:
    below = negative_slope * (x - threshold) if negative_slope else 0
    return np.where(x <= threshold, below, x if max_value is None else np.minimum(x, max_value))


@runs("LeakyReLU", keeps_mask=True)
def _leaky_relu(call: Call, x: Any, *, negative_slope: Any = None, alpha: Any = None) -> Any:
    return np.where(x > 0, x, x * (alpha if negative_slope is None else negative_slope))


@runs("PReLU", keeps_mask=True)
def _prelu(call: Call, x: Any, *, shared_axes: Any = ()) -> Any:
    own = call.along(x, [n for n in range(1, x.ndim) if n not in shared_axes])
    alpha = call.weight(*(x.shape[n] if n in own else 1 for n in range(1, x.ndim)))
    return np.where(x > 0, x, x * alpha)


@runs("ELU", keeps_mask=True)
def _elu(call: Call, x: Any, *, alpha: float = 1.0) -> Any:
    return functions.elu(x, alpha)


@runs("Softmax", keeps_mask=True)
def _softmax(call: Call, x: Any, *, axis: Any = -1) -> Any:
    if call.mask is None:
        return functions.softmax(x, call.along(x, axis))
    x, mask = call.lined_up(x, call.mask)
    y = functions.softmax(np.where(mask, x, -1e9), call.along(x, axis))
    return np.where(mask, y, 0) if call.run.release >= (3, 10) else y


@runs("Dropout SpatialDropout1D SpatialDropout2D AlphaDropout GaussianDropout", keeps_mask=True)
@runs("GaussianNoise ActivityRegularization Mask.given", keeps_mask=True)
def _unchanged(call: Call, x: Any, *, data_format: str = _LAST) -> Any:
    return x


def _with_mask_in_keras_3(call: Call, y: Any) -> Masked:
    return Masked(y, call.mask if call.run.release >= (3,) else None)


runs("Identity")(_with_mask_in_keras_3)


@runs("Masking")
def _masking(call: Call, x: Any, *, mask_value: float) -> Masked:
    mask = np.any(x != mask_value, call.along(x, -1))
    return Masked(np.where(mask[..., None], x, 0), mask)


@runs("Embedding")
def _embedding(call: Call, x: Any, *, input_dim: int, output_dim: int, mask_zero: bool) -> Masked:
    rows = np.take(call.weight(input_dim, output_dim), x.astype(np.int64), 0)
    return Masked(rows, x != 0 if mask_zero else None)


@runs("Dense", keeps_mask=True)
def _dense(call: Call, x: Any, *, units: int, use_bias: bool, activation: Any) -> Any:
    call.along(x, -1)
    y = x @ call.weight(x.shape[-1], units)
    return _activation(call, y + call.weight(units) if use_bias else y, activation=activation)


@runs("BatchNormalization", keeps_mask=True)
def _batch_norm(call: Call, x: Any, *, axis: Any, epsilon: float, center: bool, scale: bool) -> Any:
    take = functools.partial(call.weight_along, x, call.along(x, axis))
    gamma, beta, mean, variance = take() if scale else 1, take() if center else 0, take(), take()
    factor = gamma / np.sqrt(variance + epsilon)
    return x * factor + (beta - mean * factor)


@runs("LayerNormalization", keeps_mask=True)
def _layer_norm(
    call: Call,
    x: Any,
    *,
    axis: Any,
    epsilon: float,
    center: bool,
    scale: bool,
    rms_scaling: Any = 0,
) -> Any:
    take = functools.partial(call.weight_along, x, axes := call.along(x, axis))
    if rms_scaling:
        return x / np.sqrt(x.var(axes, keepdims=True) + epsilon) * take()
    y = functions.normalized(x, axes, epsilon)
    y = y * take() if scale else y
    return y + take() if center else y


@runs("Normalization")
def _normalization(
    call: Call, x: Any, *, axis: Any = (), mean: Any = None, variance: Any = None, invert: Any = 0
) -> Masked:
    axes = call.along(x, axis)
    if mean is None:
        mean, variance = call.weight_along(x, axes), call.weight_along(x, axes)
    else:
        sizes, others = [x.shape[n] for n in sorted(axes)], [*{*range(x.ndim)} - {*axes}]
        mean, variance = (
            np.expand_dims(np.broadcast_to(each, sizes), others) for each in (mean, variance)
        )
    deviation = np.maximum(np.sqrt(variance), 1e-7)
    return _with_mask_in_keras_3(call, mean + x * deviation if invert else (x - mean) / deviation)


@runs("Rescaling")
def _rescaling(call: Call, x: Any, *, scale: Any, offset: Any) -> Masked:
    x, scale, offset = call.lined_up(x.astype(float), scale, offset)
    return _with_mask_in_keras_3(call, x * scale + offset)


def _channels_last(call: Call, x: Any, data_format: str) -> Any:
    if data_format not in (_LAST, "channels_first"):
        raise ValueError(f"data_format = {data_format!r} is not one of Keras's")
    return x if data_format == _LAST else np.moveaxis(x, call.along(x, 1), -1)


def _in_format(y: Any, data_format: str) -> Any:
    return y if data_format == _LAST else np.moveaxis(y, -1, 1)


def _windows(
    call: Call, x: Any, padding: str, taps: Any, strides: Any, dilations: Any
) -> tuple[Any, list[Axis]]:
    """In a step, a causal window reads a delay line, which is given in place of `x`."""
    axes = [Axis(*each) for each in zip(taps, strides, dilations, strict=True)]
    if padding == "causal" and call.is_stepping and axes[0].stride == 1 and axes[0].span > 1:
        zeros = np.broadcast_to(0.0, (1, axes[0].span - 1, x.shape[-1]))
        line = np.concatenate([call.recall("past", zeros), x], 1)
        call.keep("past", line[:, 1:])
        return line, axes
    call.along(x, [n for n, axis in enumerate(axes, 1) if axis[:2] != (1, 1)])
    if padding == "causal":
        return x, [axis._replace(before=axis.span - 1) for axis in axes]
    if padding not in ("same", "valid"):
        raise ValueError(f"padding = {padding!r} is not one of Keras's")
    return x, list(map(Axis.same, axes, x.shape[1:])) if padding == "same" else axes


@runs("Conv1D Conv2D DepthwiseConv1D DepthwiseConv2D SeparableConv1D SeparableConv2D")
def _convolution(
    call: Call,
    x: Any,
    *,
    kernel_size: Any,
    strides: Any,
    padding: str,
    dilation_rate: Any,
    use_bias: bool,
    activation: Any,
    data_format: str = _LAST,
    filters: Any = None,
    groups: int = 1,
    depth_multiplier: Any = None,
) -> Any:
    x = _channels_last(call, x, data_format)
    x, axes = _windows(call, x, padding, kernel_size, strides, dilation_rate)
    if depth_multiplier is None:
        kernel = call.weight(*kernel_size, x.shape[-1] // groups, filters)
        y = functions.convolution(x, kernel, axes, groups)
    else:
        kernel = call.weight(*kernel_size, x.shape[-1], depth_multiplier)
        y = functions.convolution(x, kernel.reshape(*kernel_size, 1, -1), axes, x.shape[-1])
        if filters is not None:
            y = y @ call.weight(*[1] * len(axes), y.shape[-1], filters).reshape(-1, filters)
    y = y + call.weight(y.shape[-1]) if use_bias else y
    return _activation(call, _in_format(y, data_format), activation=activation)


def _pooled(
    pool: Any,
    call: Call,
    x: Any,
    *,
    pool_size: Any,
    strides: Any,
    padding: str,
    data_format: str = _LAST,
) -> Any:
    x = _channels_last(call, x, data_format)
    y = pool(*_windows(call, x, padding, pool_size, strides, [1] * len(strides)))
    return _in_format(y, data_format)


runs("MaxPooling1D MaxPooling2D")(functools.partial(_pooled, functions.max_pool))
runs("AveragePooling1D AveragePooling2D")(functools.partial(_pooled, functions.average_pool))


def _image_axes(call: Call, x: Any, data_format: str) -> tuple[int, ...]:
    call.along(_channels_last(call, x, data_format), 1)
    return tuple(range(1, x.ndim - 1) if data_format == _LAST else range(2, x.ndim))


@runs("GlobalMaxPooling1D GlobalMaxPooling2D")
def _global_max(call: Call, x: Any, *, data_format: str = _LAST, keepdims: bool = False) -> Any:
    return x.max(_image_axes(call, x, data_format), keepdims=keepdims)


@runs("GlobalAveragePooling1D GlobalAveragePooling2D")
def _global_mean(call: Call, x: Any, *, data_format: str = _LAST, keepdims: bool = False) -> Any:
    axes = _image_axes(call, x, data_format)
    if call.mask is None or len(axes) > 1:
        return x.mean(axes, keepdims=keepdims)
    x, mask = call.lined_up(x, np.expand_dims(call.mask, 3 - axes[0]))
    total = functools.partial(np.sum, axis=axes, keepdims=keepdims)
    return total(np.where(mask, x, 0)) / total(mask.astype(float))


@runs("ZeroPadding1D ZeroPadding2D")
def _zero_padding(call: Call, x: Any, *, padding: Any, data_format: str = _LAST) -> Any:
    x, widths = _channels_last(call, x, data_format), np.reshape(padding, (x.ndim - 2, 2))
    call.along(x, [n for n, pair in enumerate(widths, 1) if pair.any()])
    return _in_format(functions.padded(x, [(0, 0), *widths.tolist(), (0, 0)]), data_format)


@runs("Cropping1D Cropping2D")
def _cropping(call: Call, x: Any, *, cropping: Any, data_format: str = _LAST) -> Any:
    return _zero_padding(call, x, padding=np.negative(cropping), data_format=data_format)


@runs("UpSampling1D")
def _upsampling(call: Call, x: Any, *, size: int) -> Any:
    return np.repeat(x, size, *call.along(x, 1))


@runs("Flatten")
def _flatten(call: Call, x: Any, *, data_format: str = _LAST) -> Any:
    call.along(x, range(1, x.ndim))
    return (_channels_last(call, x, data_format) if x.ndim > 1 else x).reshape(len(x), -1)


@runs("Reshape")
def _reshape(call: Call, x: Any, *, target_shape: Any) -> Any:
    if call.is_stepping:
        first, *rest = target_shape
        if first != call.run.length and (first, math.prod(rest)) != (-1, x.size):
            call.refuse_to_step()
        target_shape = 1, *rest
    return x.reshape(len(x), *target_shape)


@runs("Permute")
def _permute(call: Call, x: Any, *, dims: Any) -> Any:
    call.along(x, [n for n, source in enumerate(dims, 1) if source != n])
    return x.transpose(0, *dims)


@runs("RepeatVector")
def _repeat_vector(call: Call, x: Any, *, n: int) -> Any:
    if call.time in (Time.AXIS, Time.SO_FAR):
        call.refuse_to_step()
    if call.time is Time.NONE and n == call.run.length:
        call.time, n = Time.AXIS, 1
    return np.broadcast_to(x[:, None], (len(x), n, *x.shape[1:]))


@runs("TimeDistributed")
def _steps_as_rows(call: Call, x: Any) -> Masked:
    """The wrapped layer runs between this and the next."""
    call.time = Time.FOLDED
    rows = (None if each is None else each.reshape(-1, *each.shape[2:]) for each in (x, call.mask))
    return Masked(*rows)


@runs("TimeDistributed.end")
def _rows_as_steps(call: Call, x: Any, y: Any) -> Masked:
    mask, inner = call.masks
    if call.run.release < (3,) and inner is not None:
        mask = inner.reshape(*x.shape[:2], *inner.shape[1:])
    elif call.run.release < (3,) and mask is not None:
        mask = mask.reshape(*x.shape[:2], -1).any(-1)
    return Masked(y.reshape(*x.shape[:2], *y.shape[1:]), call.run.passed_on(mask))
