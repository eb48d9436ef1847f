"""One layer, in one or both directions, as a node of PyTorch's autograd."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd import forward_ad

from numbakit.backends.cpu import threads
from numbakit.cells.structure import Structure
from numbakit.rnn.layer import Layer
from numbakit.torch._sequences import Rows
from numbakit.torch._weights import Make, Packer

Tensors = Sequence[Any]  # x, then the state's parts, then the weights; or their gradients
Pullback = Callable[[Tensors], Tensors]


STEP = "step"  # the kind of a step function; the others are PyTorch's modes
KERNELS = {
    "LSTM": torch.lstm,
    "GRU": torch.gru,
    "RNN_TANH": torch.rnn_tanh,
    "RNN_RELU": torch.rnn_relu,
}
_NONE, _ONE, _PAIR = Structure(None, (), ()), Structure.of_one(()), Structure.of_several([(), ()])


class Job(NamedTuple):
    kind: str
    names: list[str]  # of the weights
    packer: Packer
    make: Make
    batch_sizes: Any = None  # those of the packed sequence whose data x is
    lengths: Any = None
    options: Any = None  # for a step function, which says how it holds its arrays

    @property
    def inputs(self) -> Structure:
        return self.options.inputs if self.options else _ONE

    @property
    def outputs(self) -> Structure:
        return self.options.outputs if self.options else _ONE

    @property
    def state(self) -> Structure:
        return self.options.state if self.options else _PAIR if self.kind == "LSTM" else _ONE

    def split(self, tensors: Tensors) -> tuple[Any, Any, Tensors]:
        """x, the state and the weights."""
        count, first_weight = len(self.inputs.keys), len(tensors) - len(self.names)
        x, state = (
            self.inputs.joined(tensors[:count]),
            self.state.joined(tensors[count:first_weight]),
        )
        return x, state, tensors[first_weight:]

    def flattened(self, structure: Structure, sequences: Any, state: Any, rows: Rows) -> Tensors:
        """x or y, and the state, as tensors."""
        arrays = map(rows.packed, structure.parts(sequences, "y"))
        return _as_tensors(*arrays, *self.state.parts(state, "state"))


def is_plain(tensor: Any) -> bool:
    """Whether it is only numbers in the CPU's memory, with nothing that NumPy would lose."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and not tensor.is_nested
        and torch._C._has_storage(tensor)
        and forward_ad.unpack_dual(tensor).tangent is None
    )


def run_layer(job: Job, tensors: Tensors) -> Tensors:
    """y, then the final state's parts."""
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in tensors):
        return NumbakitLayer.apply(job, *tensors)
    with _torch_thread_limit():
        layer, x, state, rows = _prepare(job, tensors, is_training=False)
        y, state = layer(rows.padded(x), state, lengths=rows.lengths)
        return job.flattened(job.outputs, y, state, rows)


class NumbakitLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, *tensors: Any) -> Tensors:
        with _torch_thread_limit():
            outputs, ctx.pullback = _record(job, tensors)
        ctx.job = job
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return outputs

    @staticmethod
    def backward(ctx: Any, *d_outputs: Any) -> Tensors:
        tensors = ctx.saved_tensors
        # A loss keeps `ctx` alive, so the tape goes now. A retained graph records it again.
        pullback, ctx.pullback = ctx.pullback, None
        if torch.is_grad_enabled() or not all(d is None or is_plain(d) for d in d_outputs):
            return None, *_gradients_by_torch(ctx.job, tensors, d_outputs)
        with _torch_thread_limit():
            found = (pullback or _record(ctx.job, tensors)[1])(d_outputs)
        return None, *(None if t is None else each for t, each in zip(tensors, found, strict=True))


def _torch_thread_limit() -> AbstractContextManager[None]:
    """Honour `torch.set_num_threads`, by which processes share a machine."""
    limit = torch.get_num_threads()
    threads.allowed()  # starts Numba's pool, which resets OpenMP's count
    if torch.get_num_threads() != limit:
        torch.set_num_threads(limit)
    return threads.limited_to(limit)


def _as_arrays(tensors: Tensors) -> list[Any]:
    return [None if tensor is None else tensor.numpy(force=True) for tensor in tensors]


def _as_tensors(*arrays: np.ndarray) -> Tensors:
    return tuple(map(torch.from_numpy, arrays))


def _prepare(job: Job, tensors: Tensors, is_training: bool) -> tuple[Layer, Any, Any, Rows]:
    x, state, weights = job.split(_as_arrays(tensors))
    layer = job.packer.layer(job.make, dict(zip(job.names, weights, strict=True)), is_training)
    return layer, x, state, Rows(job.batch_sizes, len(tensors[0]), job.lengths)


def _record(job: Job, tensors: Tensors) -> tuple[Tensors, Pullback]:
    layer, x, state, rows = _prepare(job, tensors, is_training=True)
    inputs, outputs = len(job.inputs.keys), len(job.outputs.keys)
    gives_dx = any(x.requires_grad for x in tensors[:inputs])
    (y, state), pull_arrays = layer.vjp(rows.padded(x), state, lengths=rows.lengths)

    def pullback(d_outputs: Tensors) -> Tensors:
        given = _as_arrays(d_outputs)
        dy, d_final = job.outputs.joined(given[:outputs]), job.state.joined(given[outputs:])
        dx, d_state, grads = pull_arrays(rows.padded(dy), d_final, _gives_dx=gives_dx)
        found = job.flattened(
            job.inputs if gives_dx else _NONE, dx if gives_dx else None, d_state, rows
        )
        return (
            *[None] * (inputs * (not gives_dx)),
            *found,
            *_as_tensors(*map(grads.__getitem__, job.names)),
        )

    return job.flattened(job.outputs, y, state, rows), pullback


def _gradients_by_torch(job: Job, tensors: Tensors, d_outputs: Tensors) -> Tensors:
    """For gradients that are batched, or will be differentiated in turn."""
    if job.kind == STEP:
        raise NotImplementedError("a Recurrent module has no second or batched derivatives")
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that a tensor given twice, or one made from another, is not counted twice.
        tensors = [tensor.view_as(tensor) for tensor in tensors]
        x, state, weights = job.split(tensors)
        options = "bias_ih_l0" in job.names, 1, 0.0, True, "weight_ih_l0_reverse" in job.names
        kernel = KERNELS[job.kind]
        if job.batch_sizes is None:
            outputs = kernel(x, state, weights, *options, False)
        else:
            outputs = kernel(x, job.batch_sizes, state, weights, *options)
    seeds = {y: dy for y, dy in zip(outputs, d_outputs, strict=True) if dy is not None}
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    grads = iter(
        torch.autograd.grad(
            list(seeds), wanted, list(seeds.values()), create_graph=create_graph, allow_unused=True
        )
    )
    return [next(grads) if tensor.requires_grad else None for tensor in tensors]
