"""A layer made from a user's step function."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self, cast

import numpy as np
from numpy.typing import DTypeLike

from numbakit.backends.choice import backend_of
from numbakit.cells.program import Form
from numbakit.cells.recurrence import Step
from numbakit.cells.scheduling import program_of
from numbakit.cells.tracing import StepFunction, trace_step
from numbakit.core.lazy import lazy
from numbakit.rnn.inputs import as_reals
from numbakit.rnn.layer import Layer
from numbakit.rnn.options import Options, Shapes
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
    input_size: int
    state_sizes: tuple[int, ...] = ()
    batch_first: bool = False
    reverse: bool = False
    dtype: Any = np.float32
    engine: str = "auto"

    num_layers, dropout, bidirectional, state_names = 1, 0.0, False, ()

    def in_float32(self) -> Self:
        other = super().in_float32()
        vars(other)["steps"] = self.steps  # tracing again might find other constants
        return other

    def step(self, x: Any, state: tuple[Any, ...], flat: Mapping[str, Any]) -> Any:
        return self.function(x, state, nested(self.tree, flat))

    @lazy
    def shapes(self) -> dict[str, Shapes]:
        return {"": self.weight_shapes}

    @lazy
    def steps(self) -> list[Step]:
        sizes = self.input_size, self.state_sizes
        step = trace_step(self.step, self.weight_shapes, *sizes, self.dtype)
        program_of(step.recurrence, Form())  # refuses a graph that is too large
        return [step]

    @lazy
    def output_size(self) -> int:
        return self.steps[0].y.width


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
        ``step(x, state, w)`` returns the output and the next state. `x` and the output are (B, n),
        and the state is a tuple of such arrays. It runs once, now, on stand-ins for the arrays:
        :doc:`/steps` lists what it may do with them.
    weights : mapping
        The arrays that `step` gets as `w`, which may nest. `state_dict` and the gradients have
        their keys joined by dots.
    input_size : int
        The width of `x`.
    state_sizes : tuple of int
        The width of each array of the state.
    batch_first, reverse, dtype, engine
        As for `LSTM`.

    Raises
    ------
    TypeError
        If `step` does what cannot be compiled.
    ValueError
        If its shapes do not fit, or it has over 1,000 operations.

    Notes
    -----
    The state is always a tuple, and has no axis for layers. The layer pickles if `step` does.
    """

    __module__ = "numbakit"
    _options_type = _StepOptions

    def __init__(
        self,
        step: StepFunction,
        weights: Mapping[Any, Any],
        input_size: int,
        state_sizes: Sequence[int] = (),
        *,
        batch_first: bool = False,
        reverse: bool = False,
        dtype: DTypeLike = np.float32,
        engine: str = "auto",
    ) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function of (x, state, w), not {step!r:.80}")
        flat, tree = flattened(weights)
        shapes = {key: as_reals(backend_of(w), w, key).shape for key, w in flat.items()}
        given: tuple[Any, ...] = input_size, state_sizes, batch_first, reverse, dtype, engine
        self._set_up(backend_of(*flat.values()), _StepOptions(step, tree, shapes, *given), flat)

    @property
    def _options(self) -> _StepOptions:
        return cast(_StepOptions, self._stack.options)

    def load_state_dict(self, weights: Mapping[str, Any]) -> None:
        """Replace the weights with copies of these, flat or nested. An error changes nothing."""
        super().load_state_dict(flattened(weights)[0])

    def _step(self, x: Any, state: tuple[Any, ...], w: Mapping[str, Any]) -> Any:
        return self._options.step(x, state, flattened(w)[0])

    def save(self, path: Any) -> NoReturn:
        """Always a `TypeError`, since a weight file holds no code."""
        raise TypeError(
            "a Recurrent layer cannot be saved, since a file holds no code: keep its state_dict() "
            "beside the code of its step, as with np.savez(path, **layer.state_dict())"
        )

    def __deepcopy__(self, memo: Any) -> Self:
        return self.__copy__()  # tracing again might find other constants

    def _arguments(self) -> list[str]:
        function = self._options.function
        name = getattr(function, "__name__", repr(function))
        return [name, "...", str(self.input_size), *self._changed_options(first=4)]
