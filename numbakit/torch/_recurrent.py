"""A step function as a module."""

import copy
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

import numbakit
from numbakit.cells.tracing import StepFunction
from numbakit.rnn.recurrent import flattened, nested
from numbakit.torch._autograd import STEP, Job, is_plain, run_layer
from numbakit.torch._weights import Packer


class Recurrent(torch.nn.Module):
    """`numbakit.Recurrent` as a module, whose parameters are the weights.

    >>> import numpy as np, torch, numbakit.torch
    >>> def step(x, state, w):
    ...     h = np.tanh(x @ w["in"] + state[0])
    ...     return h, (h,)
    >>> module = numbakit.torch.Recurrent(step, {"in": torch.ones(3, 5)}, 3, (5,))
    >>> y, (h,) = module(torch.ones(7, 2, 3))
    >>> y.sum().backward()
    >>> {name: weight.grad.shape for name, weight in module.named_parameters()}
    {'in': torch.Size([3, 5])}

    The arguments are those of `numbakit.Recurrent`. A weight that is a `Parameter` is shared, and
    any other is copied. Booleans and integers become buffers, which no optimiser changes. The
    module computes on the CPU, in the dtype of its input, or for tokens in that of its weights:
    float32 or float64. It has no second derivatives, and cannot be traced or exported.
    """

    __module__ = "numbakit.torch"

    def __init__(
        self,
        step: StepFunction,
        weights: Mapping[Any, Any],
        input_size: Any,
        state_sizes: Any = (),
        *,
        batch_first: bool = False,
        reverse: bool = False,
    ) -> None:
        super().__init__()
        flat, tree = flattened(weights)
        arrays = {key: w.detach().cpu() if torch.is_tensor(w) else w for key, w in flat.items()}
        sizes = input_size, tuple(state_sizes) if isinstance(state_sizes, Iterator) else state_sizes
        make = functools.partial(numbakit.Recurrent, batch_first=batch_first, reverse=reverse)
        self._layers = {
            dtype: make(step, nested(tree, arrays), *sizes, dtype=ours)
            for dtype, ours in ((torch.float32, np.float32), (torch.float64, np.float64))
        }
        self._keys = list(flat)
        for key, value in flat.items():
            self._register(key, _as_tensor(value))

    def _register(self, key: str, weight: torch.Tensor) -> None:
        """Within submodules, so that `state_dict` has the flat key."""
        owner, (*path, name) = self, key.split(".")
        try:
            for part in path:
                if part not in owner._modules:
                    owner.add_module(part, torch.nn.Module())
                owner = owner._modules[part]
            if weight.is_floating_point():
                owner.register_parameter(name, weight)
            else:
                owner.register_buffer(name, weight.detach())
        except KeyError as error:
            raise ValueError(f"a module cannot have the weight {key!r}: {error.args[0]}") from None

    @torch.compiler.disable
    def forward(self, x: Any, state: Any = None, *, lengths: Any = None) -> tuple[Any, Any]:
        """As a call of `numbakit.Recurrent`, on tensors."""
        options = self._layers[torch.float32]._options
        xs, parts = options.inputs.parts(x, "x"), options.state.parts(state, "state", may_lack=True)
        named = {options.inputs.label("x", n): part for n, part in enumerate(xs)}
        named |= {options.state.label("state", n): s for n, s in enumerate(parts) if s is not None}
        weights = [functools.reduce(getattr, key.split("."), self) for key in self._keys]
        for name, tensor in (*named.items(), *zip(self._keys, weights, strict=True)):
            if not is_plain(tensor) or torch.jit.is_tracing():
                raise TypeError(f"{name} must be a plain tensor on the CPU, not {tensor!r:.80}")
        # Tokens have no dtype to compute in, so then the weights decide.
        dtypes = (each.dtype for each in (*xs, *weights) if each.is_floating_point())
        if (dtype := next(dtypes, torch.float32)) not in self._layers:
            raise TypeError(f"x must be float32 or float64, not {dtype}")
        packer = self.__dict__.setdefault("_packers", defaultdict(Packer))[dtype]
        make = functools.partial(_loaded, self._layers[dtype])
        job = Job(STEP, self._keys, packer, make, lengths=copy.deepcopy(lengths), options=options)
        tensors = [*(each.to(dtype) for each in xs), *parts, *(w.to(dtype) for w in weights)]
        results, count = run_layer(job, tensors), len(options.outputs.keys)
        return options.outputs.joined(results[:count]), options.state.joined(results[count:])

    def __getstate__(self) -> dict[str, Any]:
        # The packers lie here, since a table outside would keep a module that its step refers to.
        return {name: v for name, v in super().__getstate__().items() if name != "_packers"}

    def extra_repr(self) -> str:
        return repr(self._layers[torch.float32]).removeprefix("Recurrent(").removesuffix(")")


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.nn.Parameter):
        return value
    tensor = value.detach().clone() if torch.is_tensor(value) else torch.tensor(np.array(value))
    return torch.nn.Parameter(tensor) if tensor.is_floating_point() else tensor


def _loaded(layer: numbakit.Recurrent, weights: Mapping[str, Any]) -> numbakit.Recurrent:
    twin = copy.copy(layer)
    twin.load_state_dict(weights)
    return twin
