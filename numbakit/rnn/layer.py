"""All that the layers share."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import fields
from typing import Any, ClassVar, Self

import numpy as np

from numbakit.backends import cpu
from numbakit.backends.choice import backend_named
from numbakit.backends.interface import Backend
from numbakit.backends.schedules import Lengths
from numbakit.core.host import Array
from numbakit.core.scalars import Shape
from numbakit.rnn.device_streams import DeviceStream
from numbakit.rnn.inputs import (
    as_generator,
    as_inputs,
    as_lengths,
    as_reals,
    flattened_rows,
    for_user,
    time_major,
)
from numbakit.rnn.options import Options, as_size
from numbakit.rnn.quantizing import Rounded, as_weight_dtype, is_small, widened
from numbakit.rnn.stack import Stack
from numbakit.rnn.states import States, UserState
from numbakit.rnn.streams import Stream
from numbakit.rnn.training import Recording

_SPARE_BLOCKS = 8  # of a direction's tapes, kept for the next training step

Gradients = tuple[Array, UserState, dict[str, Array]]


def option(name: str) -> Any:
    def read(layer: "Layer") -> Any:
        value = getattr(layer._stack.options, name)
        return dict(value) if isinstance(value, dict) else value

    return property(read, doc="As given; read-only.")


class Layer:
    _options_type: ClassVar[type[Options]]
    _dropout_seeds: Iterator[Any] = itertools.repeat(None)  # one for each call; None is a fresh one

    input_size, batch_first, reverse = map(option, ("input_size", "batch_first", "reverse"))
    dtype, engine = map(option, ("dtype", "engine"))

    @property
    def state_sizes(self) -> Any:
        """The sizes of the arrays in the state of `step`."""
        sizes = self._stack.options.state_sizes
        return dict(sizes) if isinstance(sizes, dict) else sizes * len(self._stack.directions)

    @property
    def device(self) -> str:
        """Where the weights are: "cpu", or as "cuda:0"."""
        return self._stack.backend.device

    @property
    def weight_dtype(self) -> np.dtype:
        """That of the matrices: `dtype`, unless the layer comes from `quantize`."""
        return self._stack.weight_dtype

    @property
    def kept_in_float32(self) -> tuple[str, ...]:
        """The keys of the matrices that `quantize` did not round, as that would lose too much."""
        return self._stack.kept_in_float32

    def _set_up(
        self,
        backend: Backend,
        options: Options,
        weights: Mapping[str, Any],
        small: Any = None,
        small_keys: Collection[str] | None = None,
    ) -> Self:
        weight_dtype = options.dtype if small is None else as_weight_dtype(small)
        self._stack = Stack(backend, options, weights, weight_dtype, small_keys)
        self._spares: deque[Any] = deque(maxlen=_SPARE_BLOCKS * len(options.shapes))
        return self

    def _move(self, backend: Backend) -> Self:
        """For a layer that is new."""
        if backend.device == self.device:
            return self
        return self._set_up(backend, self._stack.options, self.state_dict())

    def _check_forwards(self, action: str) -> None:
        for name in ("bidirectional", "reverse"):
            if getattr(self._stack.options, name):
                raise ValueError(
                    f"a layer with {name}=True cannot {action}: its outputs depend on future steps"
                )

    def step(self, x: Any, state: Any, w: Mapping[str, Any]) -> tuple[Any, Any]:
        """One step in plain NumPy, without dropout, for use in the step of a `Recurrent`.

        >>> import numbakit as nk, numpy as np
        >>> lstm = nk.LSTM(1, 8)
        >>> def step(x, state, w):
        ...     h, state = lstm.step(x, state, w["lstm"])
        ...     return h @ w["head"] + x, state
        >>> weights = {"lstm": lstm.state_dict(), "head": np.ones((8, 1))}
        >>> nk.Recurrent(step, weights, 1, lstm.state_sizes)(np.ones((5, 1)))[0].shape
        (5, 1)

        Parameters
        ----------
        x : array, (B, I)
            For a `Recurrent`, as its own step takes it.
        state : tuple or dict of arrays
            One (B, n) for each of `state_sizes`: for an LSTM, ``(h0, c0, h1, c1, ...)``.
        w : mapping
            The weights to use, under the keys of `state_dict`.

        Returns
        -------
        output, state
        """
        self._check_forwards("take one step")
        kind = type(sizes := self.state_sizes)
        is_of_kind = isinstance(state, Mapping if kind is dict else tuple | list)
        if not is_of_kind or len(state) != len(sizes):
            wanted = f"a {kind.__name__} of arrays with the sizes {sizes}"
            raise TypeError(f"state must be {wanted}, not {state!r:.200}")
        return self._step(x, kind(state), w)

    def _step(self, x: Any, state: tuple[Any, ...], w: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Array]:
        """Copies of the weights, on the layer's device. A built-in layer's are PyTorch's.

        >>> import numbakit as nk
        >>> {key: w.shape for key, w in nk.GRU(3, 5, bias=False).state_dict().items()}
        {'weight_ih_l0': (15, 3), 'weight_hh_l0': (15, 5)}
        """
        stack = self._stack
        with stack.backend.serving() as backend:
            return {key: backend.result(array) for key, array in stack.state_dict().items()}

    def load_state_dict(self, weights: Mapping[str, Any]) -> None:
        """Replace the weights with copies of these, from any device. An error changes nothing.

        >>> import numbakit as nk
        >>> gru = nk.GRU(3, 5)
        >>> gru.load_state_dict({key: 0 * w for key, w in gru.state_dict().items()})
        >>> gru([[1, 2, 3]])[0]
        array([[0., 0., 0., 0., 0.]], dtype=float32)

        Parameters
        ----------
        weights : mapping
            With exactly the keys and shapes of `state_dict`.
        """
        stack = self._stack
        self._stack = Stack(stack.backend, stack.options, weights, stack.weight_dtype)

    def to(self, device: Any) -> Self:
        """A new layer with the same weights and options, on `device`.

        >>> import numbakit as nk
        >>> nk.GRU(3, 5).to("cpu").device
        'cpu'

        Parameters
        ----------
        device : str
            "cpu", "cuda" for the current GPU, or "cuda:N".
        """
        backend, layer = backend_named(device), type(self).__new__(type(self))
        if self._stack.is_quantized:
            if backend is not cpu:
                raise ValueError(f"a quantised layer runs on the CPU, not on device = {device!r}")
            return copy.copy(self)
        layer._dropout_seeds = self._dropout_seeds
        return layer._set_up(backend, self._stack.options, self.state_dict())

    def quantize(self, weight_dtype: Any) -> Self:
        """A new layer with smaller matrices, for inference and streams on the CPU.

        >>> import numbakit as nk, numpy as np
        >>> lstm, x = nk.LSTM(64, 128, rng=0), np.ones((5, 64))
        >>> small = lstm.quantize("int8")
        >>> small.weight_dtype, np.allclose(small(x)[0], lstm(x)[0], atol=0.01)
        (dtype('int8'), True)

        Parameters
        ----------
        weight_dtype : {"int8", "float16"}
            See :doc:`/quantizing`. All else is float32, as are the matrices in `kept_in_float32`.
            `state_dict` gives the rounded weights.

        Raises
        ------
        ValueError
            If a weight is not finite, or is too large for float16.
        """
        return self._quantize(as_weight_dtype(weight_dtype))

    def _quantize(self, small: Any, small_keys: Collection[str] | None = None) -> Self:
        options = self._stack.options
        with np.errstate(over="ignore"):  # what is too large for float32 is refused by its key
            layer = type(self).__new__(type(self))
            weights = self._weights_to_round()
            return layer._set_up(cpu, options.in_float32(), weights, small, small_keys)

    def _weights_to_round(self) -> dict[str, Array]:
        return self.state_dict()

    def __call__(
        self, x: Any, state: UserState = None, *, lengths: Any = None
    ) -> tuple[Array, UserState]:
        """Run the layer over a batch of sequences, without dropout.

        >>> import numbakit as nk, numpy as np
        >>> y, h = nk.GRU(3, 5)(np.ones((4, 2, 3)), lengths=[4, 1])
        >>> y.any(axis=2).T
        array([[ True,  True,  True,  True],
               [ True, False, False, False]])

        Parameters
        ----------
        x : array_like
            (T, B, I), or (B, T, I) with `batch_first`, or (T, I) for one sequence. Real numbers,
            which are cast to the layer's dtype. A `Recurrent` has the shape of a row in place of I,
            and a dict of such arrays if its `input_size` is a dict.
        state : optional
            The initial state, each array (L * D, B, H), or (L * D, H) for one sequence. Those of a
            `Recurrent` have B and then their size, in a tuple or a dict. What is missing is zeros.
        lengths : array_like of int, (B,), optional
            How many steps each row has, in any order. Later steps are never read, and give zeros.

        Returns
        -------
        y : array
            The last layer's outputs, laid out like `x`, with the directions side by side. A dict or
            None, if a `Recurrent`'s step returns that.
        state
            The state after each row's last step.
        """
        stack = self._stack
        with stack.backend.serving(x, state) as backend:
            xs, states, lengths = _checked(backend, stack.options, x, state, lengths)
            y = for_user(backend, stack.options.outputs, stack.infer(xs, states, lengths))
            return y, states.for_user(backend, states.rows)

    def vjp(
        self, x: Any, state: UserState = None, *, lengths: Any = None, rng: Any = None
    ) -> tuple[tuple[Array, UserState], Callable[..., Gradients]]:
        """Run the layer for training: its results, and a function for their gradients.

        >>> import numbakit as nk, numpy as np
        >>> (y, state), pullback = nk.LSTM(3, 5).vjp(np.ones((7, 2, 3)))
        >>> dx, dstate, grads = pullback(np.ones_like(y))
        >>> dx.shape, grads["weight_hh_l0"].shape
        ((7, 2, 3), (20, 5))

        Parameters
        ----------
        x, state, lengths
            As for calling the layer.
        rng : optional
            Draws the dropout masks: anything that `numpy.random.default_rng` takes. Without it,
            each call has new masks that follow from the constructor's `rng`.

        Returns
        -------
        (y, state)
            As from calling the layer.
        pullback : callable
            ``pullback(dy, dstate=None)`` takes the gradients of `y` and of the final state, with
            None or a missing key for zeros. It returns those of `x`, of the initial state and of
            the weights, the last under the keys of `state_dict`. It may be called again, and later
            changes to the weights, `x`, `state` or `y` do not affect it.
        """
        stack, options = self._stack, self._stack.options
        if stack.is_quantized:
            raise TypeError(
                f"a layer with {stack.weight_dtype} weights has no vjp: train the float layer, and "
                "then quantize it"
            )
        if rng is None and options.dropout:
            rng = next(self._dropout_seeds)
        generator = as_generator(rng) if options.dropout or rng is not None else None
        with stack.backend.serving(x, state) as forward:
            xs, states, lengths = _checked(forward, options, x, state, lengths)
            recording = Recording(stack, lengths, self._spares)
            y = for_user(forward, options.outputs, recording.forward(xs, states, generator))
            outer, rows = xs[0].shape[:-1], states.rows
            results = y, states.for_user(forward, rows)

        def pullback(dy: Any, dstate: UserState = None, *, _gives_dx: bool = True) -> Gradients:
            with forward.serving(dy, dstate) as backend:
                dys = _output_gradients(backend, options, dy, outer)
                d_states = States(backend, options, dstate, rows, "dstate")
                dxs, grads = recording.backward(dys, d_states, _gives_dx)
                grads = {key: backend.result(grad) for key, grad in grads.items()}
                dx = for_user(backend, options.inputs, dxs)
                return dx, d_states.for_user(backend, rows), grads

        return results, pullback

    def stream(self, batch_size: int = 1, state: UserState = None) -> Stream:
        """Start feeding the layer a step or a chunk at a time.

        >>> import numbakit as nk, numpy as np
        >>> stream = nk.GRU(3, 5).stream()
        >>> stream.step(np.ones(3)).shape, stream(np.ones((7, 3))).shape
        ((5,), (7, 5))

        Parameters
        ----------
        batch_size : int
            How many sequences advance together.
        state : optional
            The initial state, as for calling the layer.

        Returns
        -------
        numbakit.rnn.Stream
        """
        self._check_forwards("stream")
        kind = DeviceStream if self._stack.backend.is_asynchronous else Stream
        return kind(self, as_size(batch_size, "batch_size", least=0), state)

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))  # a stack never changes, so it can be shared
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # Plain values only: packed weights fit one CPU, and the classes inside may change.
        options = self._stack.options.values() | {"dtype": self.dtype.name}
        stack = self._stack
        pickled = {"options": options, "device": self.device}
        if stack.is_quantized:
            small = {
                key: tuple(w) if type(w) is Rounded else w for key, w in stack.stored().items()
            }
            return pickled | {"weights": small, "weight_dtype": stack.weight_dtype.name}
        weights = {key: stack.backend.to_host(array) for key, array in stack.state_dict().items()}
        return pickled | {"weights": weights}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        weights, small = pickled["weights"], pickled.get("weight_dtype")
        small_keys = [key for key, weight in weights.items() if is_small(weight)]
        if small:
            weights = {key: widened(weight) for key, weight in weights.items()}
        options = self._options_type(**pickled["options"])
        backend = backend_named(pickled.get("device", "cpu"))
        self._set_up(backend, options, weights, small, small_keys)

    def _changed_options(self, first: int, last: int | None = None) -> list[str]:
        """Those in that range of the fields that are not at their defaults."""
        options: Any = self._stack.options
        shown = fields(options)[first:last]
        changed = [f.name for f in shown if getattr(options, f.name) != f.default]
        values = options.values() | {"dtype": self.dtype.name}
        return [f"{name}={values[name]!r}" for name in changed]

    def _arguments(self) -> list[str]:
        raise NotImplementedError

    def __repr__(self) -> str:
        small = f".quantize({self.weight_dtype.name!r})" if self._stack.is_quantized else ""
        moved = "" if self.device == "cpu" else f".to({self.device!r})"
        return f"{type(self).__name__}({', '.join(self._arguments())}){small}{moved}"


def _checked(
    backend: Backend, options: Options, x: Any, state: UserState, lengths: Any
) -> tuple[list[Array], States, Lengths | None]:
    xs = as_inputs(backend, options, x)
    steps, batch, _ = time_major(options, xs[0]).shape
    states = States(backend, options, state, (batch,) if xs[0].ndim == 3 else ())
    return xs, states, as_lengths(lengths, steps, batch)


def _output_gradients(backend: Backend, options: Options, dy: Any, outer: Shape) -> list[Array]:
    """None stands for zeros."""
    outputs, arrays = options.outputs, []
    for n, part in enumerate(outputs.parts(dy, "dy", may_lack=True)):
        shape = outer + (row := outputs.shapes[n])
        if part is None:
            part = np.broadcast_to(backend.aligned_zeros(row, options.dtype), shape)
        arrays.append(flattened_rows(as_reals(backend, part, outputs.label("dy", n), shape), row))
    return arrays
