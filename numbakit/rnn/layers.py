"""The recurrent layers."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from numbakit.cpu.memory import Arena, no_spares
from numbakit.cpu.rnn.packed import PackedEngine
from numbakit.rnn import arguments, sequence
from numbakit.rnn.arguments import KEYS, as_layer_dtype, as_reals, as_size, unstack_state
from numbakit.rnn.engine import Engine, Weights
from numbakit.rnn.gates import LSTM_CELL, Cell
from numbakit.rnn.stepwise import BlasEngine

State = Any  # (h, c) for an LSTM
Pullback = Callable[..., tuple[np.ndarray, State, dict[str, np.ndarray]]]

_ENGINES: dict[str, Callable[[Cell, Weights], Engine]] = {"auto": PackedEngine, "blas": BlasEngine}


class Layer:
    """All that layers share. A subclass names its cell."""

    _cell: ClassVar[Cell]
    _runner: Engine  # replaced, never changed, so a running call or a pullback keeps its weights

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        dtype: DTypeLike = np.float32,
        engine: str = "auto",
        rng: Any = None,
    ) -> None:
        self._configure(input_size, hidden_size, dtype=dtype, engine=engine)
        try:
            generator = np.random.default_rng(rng)
        except (TypeError, ValueError) as error:
            raise type(error)(f"rng = {rng!r} is not a seed or a generator: {error}") from None
        bound = 1 / math.sqrt(self._hidden_size)
        shapes = self._shapes.items()
        self.load_state_dict(
            {key: generator.uniform(-bound, bound, shape) for key, shape in shapes}
        )

    def _configure(
        self, input_size: int, hidden_size: int, *, dtype: DTypeLike, engine: str
    ) -> None:
        self._input_size = as_size(input_size, "input_size")
        self._hidden_size = as_size(hidden_size, "hidden_size")
        self._dtype = as_layer_dtype(dtype)
        if not isinstance(engine, str) or engine not in _ENGINES:
            raise ValueError(f"engine = {engine!r} is not one of {tuple(_ENGINES)}")
        self._engine, self._spares = engine, no_spares()
        self._shapes = arguments.weight_shapes(self._cell, self._input_size, self._hidden_size)

    @classmethod
    def from_state_dict(
        cls,
        weights: Mapping[str, Any],
        *,
        prefix: str = "",
        dtype: DTypeLike | None = None,
        engine: str = "auto",
    ) -> Self:
        """Make a layer from weights under PyTorch's keys, with the sizes that they have.

        >>> import numbakit as nk
        >>> model = {f"encoder.{key}": w for key, w in nk.LSTM(3, 5).state_dict().items()}
        >>> nk.LSTM.from_state_dict(model, prefix="encoder.")
        LSTM(3, 5)

        Parameters
        ----------
        weights : mapping
            The keys of `state_dict`, or those of a cell module, which lack ``_l0``.
        prefix : str
            What the layer's keys begin with, dot included. Other keys are ignored.
        dtype : {float32, float64}, optional
            By default float64 if any of the arrays is, and float32 otherwise.
        engine : {"auto", "blas"}
        """
        arrays = arguments.select_layer(weights, prefix)
        weight_ih, weight_hh = matrices = [arrays[key] for key in KEYS[:2]]
        for key, matrix in zip(KEYS, matrices, strict=False):
            if matrix.ndim != 2:
                raise ValueError(f"{key} must be a matrix, but has shape {matrix.shape}")
        if dtype is None:
            is_double = any(array.dtype.type is np.float64 for array in arrays.values())
            dtype = np.float64 if is_double else np.float32
        layer = cls.__new__(cls)
        layer._configure(weight_ih.shape[1], weight_hh.shape[1], dtype=dtype, engine=engine)
        layer.load_state_dict(arrays)
        return layer

    @property
    def input_size(self) -> int:
        return self._input_size

    @property
    def hidden_size(self) -> int:
        return self._hidden_size

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def engine(self) -> str:
        return self._engine

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the weights, with PyTorch's keys and layout."""
        return {key: w.copy() for key, w in zip(KEYS, self._runner.weights, strict=True)}

    def load_state_dict(self, weights: Mapping[str, Any]) -> None:
        """Replace the weights with copies of these. An error leaves the layer as it was."""
        arguments.check_keys(weights, KEYS)
        arrays = [as_reals(weights[key], key, shape) for key, shape in self._shapes.items()]
        copies = Weights(*(array.astype(self._dtype, order="C") for array in arrays))
        self._runner = _ENGINES[self._engine](self._cell, copies)

    def __call__(self, x: Any, state: State = None) -> tuple[np.ndarray, State]:
        """Run the layer over a sequence.

        Parameters
        ----------
        x : array_like, (T, B, I)
            Real numbers, which are cast to the layer's dtype.
        state : optional
            The initial state, each array (1, B, H). None stands for zeros.

        Returns
        -------
        y : ndarray, (T, B, H)
        state
            The state after the last step.
        """
        x, stacked = self._check_inputs(x, state)
        return sequence.infer(self._runner, x, stacked), unstack_state(stacked)

    def vjp(self, x: Any, state: State = None) -> tuple[tuple[np.ndarray, State], Pullback]:
        """Run the layer for training: its results, and a function for their gradients.

        >>> import numbakit as nk, numpy as np
        >>> (y, state), pullback = nk.LSTM(3, 5).vjp(np.ones((7, 2, 3)))
        >>> dx, dstate, grads = pullback(np.ones_like(y))
        >>> dx.shape, grads["weight_hh_l0"].shape
        ((7, 2, 3), (20, 5))

        Returns
        -------
        (y, state)
            As from calling the layer.
        pullback : callable
            ``pullback(dy, dstate=None)`` takes the gradients of `y` and of the final state, with
            None for zeros. It returns those of `x`, of the initial state and of the weights, the
            last under the keys of `state_dict`. It may be called again, and later changes to the
            weights, `x`, `state` or `y` do not affect it.
        """
        x, stacked = self._check_inputs(x, state)
        y, tape = sequence.record(self._runner, x, stacked, Arena(self._spares))
        shape, dtype, cell = y.shape, self._dtype, self._cell

        def pullback(
            dy: Any, dstate: State = None
        ) -> tuple[np.ndarray, State, dict[str, np.ndarray]]:
            dy = np.zeros(shape, dtype) if dy is None else as_reals(dy, "dy", shape)
            d_stacked = arguments.stack_state(cell, dstate, "dstate", shape[1], shape[2], dtype)
            dx, grads = sequence.pull_back(tape, np.ascontiguousarray(dy, dtype), d_stacked)
            return dx, unstack_state(d_stacked), dict(zip(KEYS, grads, strict=True))

        return (y, unstack_state(stacked)), pullback

    def _check_inputs(self, x: Any, state: State) -> tuple[np.ndarray, np.ndarray]:
        x = as_reals(x, "x")
        if x.ndim != 3 or x.shape[2] != self._input_size:
            raise ValueError(f"x must have shape (T, B, {self._input_size}), not {x.shape}")
        sizes = x.shape[1], self._hidden_size
        return x, arguments.stack_state(self._cell, state, "state", *sizes, self._dtype)

    def __getstate__(self) -> dict[str, Any]:
        # Packed weights fit only the CPU that packed them, so they stay behind.
        sizes = {"input_size": self._input_size, "hidden_size": self._hidden_size}
        options = {**sizes, "dtype": self._dtype.name, "engine": self._engine}
        return {"options": options, "weights": self.state_dict()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._configure(**pickled["options"])
        self.load_state_dict(pickled["weights"])

    def __repr__(self) -> str:
        dtype = f", dtype={self._dtype.name!r}" if self._dtype != np.float32 else ""
        engine = f", engine={self._engine!r}" if self._engine != "auto" else ""
        return f"{type(self).__name__}({self._input_size}, {self._hidden_size}{dtype}{engine})"


class LSTM(Layer):
    """A long short-term memory layer, with PyTorch's equations, weights and initialisation.

    >>> import numbakit as nk, numpy as np
    >>> lstm = nk.LSTM(input_size=3, hidden_size=5, rng=0)
    >>> y, (h, c) = lstm(np.ones((7, 2, 3)))
    >>> y.shape, h.shape
    ((7, 2, 5), (1, 2, 5))

    Parameters
    ----------
    input_size, hidden_size : int
    dtype : {float32, float64}
    engine : {"auto", "blas"}
        "auto" runs compiled loops over weights that are packed once, and gives the same bits for
        any number of threads. "blas" runs each step as a BLAS product and a gate kernel.
    rng : optional
        Draws the initial weights: anything that `numpy.random.default_rng` takes.

    Notes
    -----
    The state is ``(h, c)``. A layer can be pickled, and called from many threads at once.
    """

    __module__ = "numbakit"  # pickles name the public class, which outlives any move of this file
    _cell = LSTM_CELL
