"""A layer made from a user's step function."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self, cast

import numpy as np
from numpy.typing import DTypeLike

from numbakit.backends import cpu
from numbakit.backends.choice import backend_of, on_host
from numbakit.cells.recurrence import Step
from numbakit.cells.standins import Trace
from numbakit.cells.structure import Structure
from numbakit.cells.tracing import StepFunction, trace_step
from numbakit.core.host import Array
from numbakit.core.lazy import lazy
from numbakit.rnn import faithfulness
from numbakit.rnn.inputs import as_reals
from numbakit.rnn.layer import Layer
from numbakit.rnn.narrowing import narrowed, narrowed_constant
from numbakit.rnn.options import Options, Shapes, as_input_sizes
from numbakit.rnn.probes import Probes
from numbakit.rnn.weights import check_mapping

Tree = dict[Any, Any]  # like the user's nested weights, with a flat key for each array
_MOST_NESTING = 32


def flattened(weights: Mapping[Any, Any]) -> tuple[dict[str, Any], Tree]:
    """The arrays by their keys joined with dots, and where each was."""
    check_mapping(weights)
    flat: dict[str, Any] = {}

    def visit(branch: Mapping[Any, Any], path: tuple[str, ...]) -> Iterator[tuple[Any, Any]]:
        if len(path) > _MOST_NESTING:
            raise ValueError(f"weights nests over {_MOST_NESTING} deep, at {path[0]!r}")
        for name, value in branch.items():
            key = ".".join(inner := (*path, str(name)))
            if isinstance(value, Mapping):
                yield name, dict(visit(value, inner))
            elif key in flat:
                raise ValueError(f"weights has two arrays whose flat key is {key!r}")
            else:
                flat[key] = value
                yield name, key

    return flat, dict(visit(weights, ()))


def nested(tree: Tree, flat: Mapping[str, Any]) -> dict[Any, Any]:
    return {name: flat[at] if type(at) is str else nested(at, flat) for name, at in tree.items()}


@dataclass(frozen=True)
class _StepOptions(Options):
    function: StepFunction
    tree: Tree
    weight_shapes: Shapes
    input_size: Any = field(metadata={"check": as_input_sizes})
    state_sizes: Any = ()
    batch_first: bool = False
    reverse: bool = False
    dtype: Any = np.float32
    engine: str = "auto"
    masks: tuple[str, ...] = ()  # the keys of the weights that were given as booleans
    was_float64: bool = False  # before it was quantised

    num_layers, dropout, bidirectional, state_names = 1, 0.0, False, ()

    def in_float32(self) -> Self:
        was_float64 = self.was_float64 or self.dtype == np.float64
        other = replace(super().in_float32(), was_float64=was_float64)
        vars(other)["_traces"] = self._traces[-1:]  # tracing again might find other constants
        return other

    def step(self, x: Any, state: Any, flat: Mapping[str, Any]) -> Any:
        masks = {key: flat[key] != 0 for key in self.masks}
        return self.function(x, state, nested(self.tree, {**flat, **masks}))

    def step_on(self, rows: list[Any], flat: Mapping[str, Any]) -> list[Any]:
        """From the arrays of x and of the state to those of the output and of the next state."""
        count = len(self.inputs.keys)
        y, after = self.step(
            self.inputs.joined(rows[:count]), self.state.joined(rows[count:]), flat
        )
        return [*self.outputs.parts(y, "the output"), *self.state.parts(after, "the state")]

    def traced(self, dtype: Any = None, cast: Any = None) -> tuple[Step, Structure]:
        trace = Trace(np.dtype(dtype or self.dtype), cast)
        return trace_step(self.step, self.weight_shapes, self.inputs, self.state, trace, True)

    def _narrowed(self) -> tuple[Step, Structure]:
        """For float32 arithmetic. A step that insists on float64 is shown that."""
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            return self.traced(np.float32, narrowed_constant)
        return self.traced(np.float64, narrowed_constant)

    @lazy
    def _traces(self) -> list[tuple[Step, Structure]]:
        """The layer's own, and last the one that `quantize` takes."""
        step = self._narrowed() if self.was_float64 else self.traced()
        return [step, self._narrowed()] if self.dtype == np.float64 else [step]

    @lazy
    def name(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)

    @lazy
    def shapes(self) -> dict[str, Shapes]:
        return {"": self.weight_shapes}

    @lazy
    def steps(self) -> list[Step]:
        return [self._traces[0][0]]

    @lazy
    def inputs(self) -> Structure:
        is_dict = isinstance(self.input_size, dict)
        return (Structure.of_several if is_dict else Structure.of_one)(self.input_size)

    @lazy
    def state(self) -> Structure:
        return Structure.of_several(self.state_sizes)

    @lazy
    def outputs(self) -> Structure:
        return self._traces[0][1]


class Recurrent(Layer):
    """A layer that repeats one step, which is written in plain NumPy.

    >>> import numbakit as nk, numpy as np
    >>> def step(x, state, w):
    ...     h = np.tanh(x @ w["in"] + state[0] @ w["back"])
    ...     return h @ w["out"], (h,)
    >>> weights = {"in": np.ones((3, 5)), "back": np.eye(5), "out": np.ones((5, 1))}
    >>> y, (h,) = nk.Recurrent(step, weights, 3, state_sizes=(5,))(np.ones((7, 2, 3)))
    >>> y.shape, h.shape
    ((7, 2, 1), (2, 5))

    Parameters
    ----------
    step : callable
        ``step(x, state, w)`` returns the output and the next state. Each of their arrays has
        an axis for the batch, B, and then the shape of a row. The output is one array, a dict of
        them, or None. It runs only now: on stand-ins for the arrays, and then on made-up rows as
        a check. :doc:`/steps` lists what it may do.
    weights : mapping
        The arrays that `step` gets as `w`, which may nest. `state_dict` and the gradients have
        their keys joined by dots.
    input_size : int, tuple of int, or dict of those
        The shape of a row of `x`, such as 3, ``(4, 4)`` or ``()``. With a dict, `x` is a dict too.
    state_sizes : tuple or dict
        The same for each array of the state, which is then a tuple or a dict.
    batch_first, reverse, dtype, engine
        As for `LSTM`.

    Raises
    ------
    TypeError
        If `step` does what cannot be compiled, such as drawing noise.
    ValueError
        If its shapes do not fit, it has over 20,000 operations, or a value is too large.

    Notes
    -----
    The state has no axis for layers. A bad index in a lookup is an `IndexError` from the call.
    The layer pickles if `step` does.
    Unpickling is a `ValueError` if `step`, or a constant that it reads, has changed since.
    """

    __module__ = "numbakit"
    _options_type = _StepOptions

    def __init__(
        self,
        step: StepFunction,
        weights: Mapping[Any, Any],
        input_size: Any,
        state_sizes: Any = (),
        *,
        batch_first: bool = False,
        reverse: bool = False,
        dtype: DTypeLike = np.float32,
        engine: str = "auto",
    ) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function of (x, state, w), not {step!r:.80}")
        flat, tree = flattened(weights)
        arrays = {key: as_reals(backend_of(w), w, key) for key, w in flat.items()}
        shapes = {key: w.shape for key, w in arrays.items()}
        masks = tuple(key for key, w in arrays.items() if w.dtype.kind == "b")
        given: tuple[Any, ...] = input_size, state_sizes, batch_first, reverse, dtype, engine
        options = replace(_StepOptions(step, tree, shapes, *given), masks=masks)
        _ = options.steps  # a step is refused before its weights are copied
        self._set_up(backend_of(*flat.values()), options, flat)
        faithfulness.check_step(
            options.name, options.step_on, lambda: options.traced()[0], self._probes()
        )

    def _probes(self) -> Probes:
        options, stack = self._options, self._stack
        weights = {key: stack.backend.to_host(w) for key, w in stack.state_dict().items()}
        shapes = [*options.inputs.shapes, *options.state.shapes]
        return Probes(options.steps[0], shapes, weights, options.dtype)

    @property
    def _options(self) -> _StepOptions:
        return cast(_StepOptions, self._stack.options)

    def state_dict(self) -> dict[str, Array]:
        """Copies of the weights, on the layer's device, by flat keys. Booleans stay booleans."""
        stack, masks = self._stack, self._options.masks
        with stack.backend.serving() as backend:
            return {
                key: backend.result(
                    backend.from_host(backend.to_host(w) != 0) if key in masks else w
                )
                for key, w in stack.state_dict().items()
            }

    def load_state_dict(self, weights: Mapping[str, Any]) -> None:
        """Replace the weights with copies of these, flat or nested. An error changes nothing."""
        flat = flattened(weights)[0]
        for key in filter(flat.__contains__, self._options.masks):
            mask = on_host(flat[key], key)
            if len(others := mask[(mask != 0) & (mask != 1)]):
                raise ValueError(f"{key} was given as booleans, so it cannot hold {others[0]}")
        super().load_state_dict(flat)

    def _weights_to_round(self) -> dict[str, Array]:
        return {key: narrowed(on_host(w, key)) for key, w in super().state_dict().items()}

    def _step(self, x: Any, state: Any, w: Mapping[str, Any]) -> Any:
        return self._options.step(x, state, flattened(w)[0])

    def save(self, path: Any) -> NoReturn:
        """Always a `TypeError`, since a weight file holds no code."""
        raise TypeError(
            "a Recurrent layer cannot be saved, since a file holds no code: keep its state_dict() "
            "beside the code of its step, as with np.savez(path, **layer.state_dict())"
        )

    def __deepcopy__(self, memo: Any) -> Self:
        return self.__copy__()  # tracing again might find other constants

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"answers": faithfulness.answers(self._probes())}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        super().__setstate__(pickled)
        if "answers" in pickled and not faithfulness.gives(pickled["answers"], self._probes()):
            error = ValueError(
                f"the step {self._options.name!r} no longer computes what it did when the layer "
                "was pickled: its code has changed, or a constant that it reads, such as an "
                "unseeded random matrix. Restore that, or make a new layer from this error's "
                "`weights`. An array that is among the weights is pickled with them."
            )
            error.weights = self.state_dict()  # type: ignore[attr-defined]
            raise error

    def _arguments(self) -> list[str]:
        options = self._changed_options(first=4, last=-2)
        return [self._options.name, "...", str(self.input_size), *options]


def trusted(
    step: StepFunction,
    weights: Mapping[str, Any],
    input_size: Any,
    state_sizes: Any,
    batch_first: bool,
    dtype: np.dtype,
) -> Recurrent:
    """A layer from a step of our own, which need not be tried on made-up rows."""
    tree, shapes = {key: key for key in weights}, {key: w.shape for key, w in weights.items()}
    options = _StepOptions(step, tree, shapes, input_size, state_sizes, batch_first, dtype=dtype)
    return Recurrent.__new__(Recurrent)._set_up(cpu, options, weights)
