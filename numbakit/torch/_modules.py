"""The modules. They keep PyTorch's own checks, and replace only its kernel."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from numbakit.torch._autograd import Job, is_plain, run_layer
from numbakit.torch._weights import Packer

# Kept outside the modules, so that copies, pickles and state dicts are PyTorch's own.
_PACKERS: weakref.WeakKeyDictionary[Any, dict[int, Packer]] = weakref.WeakKeyDictionary()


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
        raise NotImplementedError(
            f"TorchScript cannot compile numbakit.torch.{self.mode}; trace or export it, or load "
            f"its state_dict into a torch.nn.{self.mode}"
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


class _OurKernel(TorchFunctionMode):
    """Takes over the calling thread's `torch.lstm` and `torch.gru`."""

    def __init__(self, module: _Accelerated) -> None:
        super().__init__()
        self._module = module

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.lstm or func is torch.gru:
            if isinstance(args[2], list):  # the overload for a batch has its weights there
                (x, hx, weights), batch_sizes = args[:3], None
            else:
                x, batch_sizes, hx, weights = args[:4]
            state = list(hx) if func is torch.lstm else [hx]
            if _is_ours([x, *state, *weights]):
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
    packers = _PACKERS.setdefault(module, defaultdict(Packer))
    layers, is_transposed = module.num_layers, module.batch_first and batch_sizes is None
    names = module._flat_weights_names[: len(weights) // layers]  # the first layer's
    shares = [part.tensor_split(layers) if layers > 1 else [part] for part in state]
    x, finals = x.transpose(0, 1) if is_transposed else x, []
    for n, initial in enumerate(zip(*shares, strict=True)):
        if n:
            x = torch.nn.functional.dropout(x, module.dropout, module.training)
        tensors = x, *initial, *weights[n * len(names) : (n + 1) * len(names)]
        x, *final = run_layer(Job(module.mode, names, batch_sizes, packers[n]), tensors)
        finals.append(final)
    final = finals[0] if layers == 1 else [torch.cat(parts) for parts in zip(*finals, strict=True)]
    return x.transpose(0, 1) if is_transposed else x, *final
