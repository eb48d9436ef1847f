"""The modules. They keep PyTorch's own checks, and replace only its kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from numbakit.rnn import built_in
from numbakit.torch._autograd import KERNELS, Job, is_plain, run_layer
from numbakit.torch._weights import Make, packers_of

_MAKERS: dict[str, Make] = {
    "LSTM": built_in.LSTM.from_state_dict,
    "GRU": built_in.GRU.from_state_dict,
    "RNN_TANH": functools.partial(built_in.RNN.from_state_dict, activation="tanh"),
    "RNN_RELU": functools.partial(built_in.RNN.from_state_dict, activation="relu"),
}


class _Accelerated(torch.nn.RNNBase):
    @torch.compiler.disable
    def forward(self, input: Any, hx: Any = None) -> Any:
        if hx is None and is_plain(input) and input.dim() == 3:
            self._update_flat_weights()
            if _is_ours([input, *self._flat_weights]):
                return self._from_zeros(input)
        with _OurKernel(self):
            return super().forward(input, hx)

    def _from_zeros(self, x: Any) -> tuple[Any, Any]:
        """The usual call, without a mode, which would slow each look at a tensor's shape."""
        self.check_input(x, None)
        state = [x.new_zeros(self.get_expected_hidden_size(x, None))]
        if self.mode == "LSTM":
            state.append(x.new_zeros(self.get_expected_cell_size(x, None)))
        y, *final = _run_stack(self, x, None, state, self._flat_weights)
        return y, tuple(final) if self.mode == "LSTM" else final[0]

    def __prepare_scriptable__(self) -> NoReturn:
        name = self.mode.partition("_")[0]
        raise NotImplementedError(
            f"TorchScript cannot compile numbakit.torch.{name}; trace or export it, or load "
            f"its state_dict into a torch.nn.{name}"
        )


class LSTM(_Accelerated, torch.nn.LSTM):
    """`torch.nn.LSTM`, with the same constructor, parameters, calls and autograd.

    >>> import torch, numbakit.torch
    >>> lstm = numbakit.torch.LSTM(3, 5, batch_first=True)
    >>> y, (h, c) = lstm(torch.ones(2, 7, 3))
    >>> y.sum().backward()
    >>> lstm.weight_hh_l0.grad.shape
    torch.Size([20, 5])

    numbakit computes float32 and float64 on the CPU. PyTorch's kernels take the rest: other devices
    and dtypes, autocast, tracing, export, `torch.func` and second derivatives.
    """

    __module__ = "numbakit.torch"


class GRU(_Accelerated, torch.nn.GRU):
    """`torch.nn.GRU`, computed as `LSTM` is."""

    __module__ = "numbakit.torch"


class RNN(_Accelerated, torch.nn.RNN):
    """`torch.nn.RNN`, computed as `LSTM` is."""

    __module__ = "numbakit.torch"


class _OurKernel(TorchFunctionMode):
    """Takes over the module's kernel, such as `torch.lstm`, on the calling thread."""

    def __init__(self, module: _Accelerated) -> None:
        super().__init__()
        self._module = module

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is KERNELS[self._module.mode]:
            if isinstance(args[2], list):  # the overload for a batch has its weights there
                (x, hx, weights), batch_sizes = args[:3], None
            else:
                x, batch_sizes, hx, weights = args[:4]
            state = list(hx) if func is torch.lstm else [hx]
            if _is_ours([x, *state, *weights]):
                if batch_sizes is not None:  # PyTorch's LSTM leaves this one to its kernel
                    self._module.check_forward_args(x, hx, batch_sizes)
                return _run_stack(self._module, x, batch_sizes, state, weights)
        return func(*args, **kwargs or {})


def _is_ours(tensors: list[Any]) -> bool:
    """Otherwise PyTorch computes the call, or raises its own error."""
    x = tensors[0]
    return (
        not (torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"))
        and not torch._C._are_functorch_transforms_active()
        and all(is_plain(tensor) and tensor.dtype == x.dtype for tensor in tensors)
        and x.dtype in (torch.float32, torch.float64)
        and x.numel() > 0
    )


def _run_stack(
    module: _Accelerated, x: Any, batch_sizes: Any, state: list[Any], weights: list[Any]
) -> tuple[Any, ...]:
    """A layer at a time, so that dropout is PyTorch's, drawn from its generator."""
    packers = packers_of(module)
    layers, is_transposed = module.num_layers, module.batch_first and batch_sizes is None
    names = module._flat_weights_names[: len(weights) // layers]  # the first layer's
    shares = [part.tensor_split(layers) if layers > 1 else [part] for part in state]
    x, finals = x.transpose(0, 1) if is_transposed else x, []
    for n, initial in enumerate(zip(*shares, strict=True)):
        if n:
            x = torch.nn.functional.dropout(x, module.dropout, module.training)
        tensors = x, *initial, *weights[n * len(names) : (n + 1) * len(names)]
        job = Job(module.mode, names, packers[n], _MAKERS[module.mode], batch_sizes)
        x, *final = run_layer(job, tensors)
        finals.append(final)
    final = finals[0] if layers == 1 else [torch.cat(parts) for parts in zip(*finals, strict=True)]
    return x.transpose(0, 1) if is_transposed else x, *final
