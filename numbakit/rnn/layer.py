"""All that the LSTM and the GRU share."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, ClassVar, Self

import numpy as np

from numbakit.cpu.memory import Arena, no_spares
from numbakit.rnn import weights as keyed
from numbakit.rnn.arguments import as_generator, as_input, as_lengths, as_reals, time_major
from numbakit.rnn.options import Options, as_size
from numbakit.rnn.schedules import Lengths
from numbakit.rnn.stack import Stack
from numbakit.rnn.states import States, UserState
from numbakit.rnn.streams import Stream
from numbakit.rnn.training import Recording

Gradients = tuple[np.ndarray, UserState, dict[str, np.ndarray]]


def option(name: str) -> Any:
    return property(lambda layer: getattr(layer._stack.options, name), doc="As given; read-only.")


class Layer:
    _options_type: ClassVar[type[Options]]
    _gates: ClassVar[int]

    input_size, hidden_size, num_layers = map(option, ("input_size", "hidden_size", "num_layers"))
    bias, batch_first, dropout = map(option, ("bias", "batch_first", "dropout"))
    bidirectional, reverse, dtype, engine = map(
        option, ("bidirectional", "reverse", "dtype", "engine")
    )

    def _set_up(self, options: Options, weights: Mapping[str, Any]) -> None:
        self._stack, self._spares = Stack(options, weights), no_spares(len(options.shapes))

    def _initialise(self, options: Options, rng: Any) -> None:
        self._set_up(options, options.initial_weights(as_generator(rng)))

    @classmethod
    def _implied_options(cls, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return keyed.implied_options(arrays, cls._gates)

    @classmethod
    def from_state_dict(
        cls, weights: Mapping[str, Any], *, prefix: str = "", **options: Any
    ) -> Self:
        """Make a layer from weights under PyTorch's keys.

        >>> import numbakit as nk
        >>> model = {f"encoder.{key}": w for key, w in nk.LSTM(3, 5, 2).state_dict().items()}
        >>> nk.LSTM.from_state_dict(model, prefix="encoder.", batch_first=True)
        LSTM(3, 5, num_layers=2, batch_first=True)

        Parameters
        ----------
        weights : mapping
            The keys of `state_dict`, or those of a cell module, which lack ``_l0``. They give the
            sizes, the layers, the directions and the dtype: float64 if any array is.
        prefix : str
            What the layer's keys begin with, dot included. Other keys are ignored.
        **options
            Those of the constructor that the weights do not reveal.
        """
        arrays = keyed.select_layer(weights, prefix)
        known = [field.name for field in fields(cls._options_type)]
        if unknown := [name for name in options if name not in known]:
            raise TypeError(f"{cls.__name__} has no option {unknown[0]!r} for given weights")
        layer = cls.__new__(cls)
        layer._set_up(cls._options_type(**cls._implied_options(arrays) | options), arrays)
        return layer

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the weights, with PyTorch's keys and layout."""
        return self._stack.state_dict()

    def load_state_dict(self, weights: Mapping[str, Any]) -> None:
        """Replace the weights with copies of these. An error leaves the layer as it was."""
        self._stack = Stack(self._stack.options, weights)

    def __call__(
        self, x: Any, state: UserState = None, *, lengths: Any = None
    ) -> tuple[np.ndarray, UserState]:
        """Run the layer over a batch of sequences, without dropout.

        Parameters
        ----------
        x : array_like
            (T, B, I), or (B, T, I) with `batch_first`, or (T, I) for one sequence. Real numbers,
            which are cast to the layer's dtype.
        state : optional
            The initial state, each array (L * D, B, H), or (L * D, H) for one sequence. None stands
            for zeros.
        lengths : array_like of int, (B,), optional
            How many steps each row has, in any order. Later steps are never read, and give zeros.

        Returns
        -------
        y : ndarray
            The last layer's outputs, laid out like `x`, with the directions side by side.
        state
            The state after each row's last step.
        """
        stack = self._stack
        x, states, lengths = _checked(stack.options, x, state, lengths)
        return stack.infer(x, states, lengths), states.for_user()

    def vjp(
        self, x: Any, state: UserState = None, *, lengths: Any = None, rng: Any = None
    ) -> tuple[tuple[np.ndarray, UserState], Callable[..., Gradients]]:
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
            Draws the dropout masks: anything that `numpy.random.default_rng` takes.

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
        stack, options = self._stack, self._stack.options
        x, states, lengths = _checked(options, x, state, lengths)
        generator = as_generator(rng) if options.dropout or rng is not None else None
        recording = Recording(stack, lengths, Arena(self._spares))
        y = recording.forward(x, states, generator)
        shape, rows = y.shape, states.rows

        def pullback(dy: Any, dstate: UserState = None) -> Gradients:
            dy = np.zeros(shape, options.dtype) if dy is None else as_reals(dy, "dy", shape)
            d_states = States(options, dstate, rows, is_gradient=True)
            dx, grads = recording.backward(dy, d_states)
            return dx, d_states.for_user(), grads

        return (y, states.for_user()), pullback

    def stream(self, batch_size: int = 1, state: UserState = None) -> Stream:
        """Start feeding the layer a step or a chunk at a time.

        >>> import numbakit as nk, numpy as np
        >>> stream = nk.GRU(3, 5).stream()
        >>> stream.step(np.ones(3)).shape, stream(np.ones((7, 3))).shape
        ((5,), (7, 5))

        Parameters
        ----------
        batch_size : int
        state : optional
            The initial state, each array (L, batch_size, H). None stands for zeros.
        """
        for name in ("bidirectional", "reverse"):
            if getattr(self, name):
                raise ValueError(
                    f"a layer with {name}=True cannot stream: its outputs depend on future steps"
                )
        return Stream(self, as_size(batch_size, "batch_size", least=0), state)

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))  # a stack never changes, so it can be shared
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # Plain values only: packed weights fit one CPU, and the classes inside may change.
        options = self._stack.options.values() | {"dtype": self.dtype.name}
        return {"options": options, "weights": self.state_dict()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._set_up(self._options_type(**pickled["options"]), pickled["weights"])

    def __repr__(self) -> str:
        shown = [str(self.input_size), str(self.hidden_size)]
        for field in fields(self._stack.options)[2:]:
            if (value := getattr(self, field.name)) != field.default:
                shown.append(f"{field.name}={value.name if field.name == 'dtype' else value!r}")
        return f"{type(self).__name__}({', '.join(shown)})"


def _checked(
    options: Options, x: Any, state: UserState, lengths: Any
) -> tuple[np.ndarray, States, Lengths | None]:
    x = as_input(options, x)
    steps, batch, _ = time_major(options, x).shape
    return (
        x,
        States(options, state, (batch,) if x.ndim == 3 else ()),
        as_lengths(lengths, steps, batch),
    )
