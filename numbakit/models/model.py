"""A whole model, as users call it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from numbakit.models.arguments import as_input, check_shape, in_order
from numbakit.models.plans import Plan
from numbakit.models.source import Arrays, Source, Tensor
from numbakit.models.stepping import layer_of
from numbakit.models.tracing import traced
from numbakit.rnn.recurrent import Recurrent

MOST_PLANS = 64


class Model:
    """What `numbakit.load_model` gives. It pickles, and may be called from many threads."""

    __module__ = "numbakit.models"

    def __init__(self, source: Source) -> None:
        self._source = source
        self._known = frozenset[int]()  # the inputs whose values decide a shape or a branch
        self._plans: dict[tuple[Any, ...], Plan] = {}

    @property
    def inputs(self) -> dict[str, Tensor]:
        """``{name: (shape, dtype)}`` in the file's order, with None for a free size."""
        return dict(self._source.inputs)

    @property
    def outputs(self) -> dict[str, Tensor]:
        """As `inputs`."""
        return dict(self._source.outputs)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Run the model. The first call with new shapes compiles it for them.

        Parameters
        ----------
        *inputs, **named : array_like
            By position or by name. Each is cast to the file's dtype by the ``same_kind`` rule.

        Returns
        -------
        ndarray or tuple of ndarray
            In the file's order, with its shapes and dtypes.
        """
        wanted, first, key = self._source.inputs, self._source.is_batched, []
        arrays = in_order(wanted, inputs, named)
        for n, (name, (_, dtype)) in enumerate(wanted.items()):
            array = arrays[n]
            if (
                type(array) is not np.ndarray
                or array.dtype != dtype
                or not array.flags.c_contiguous
            ):
                array = arrays[n] = as_input(array, name, dtype)
            key.append((array.shape, array.tobytes()) if n in self._known else array.shape[first:])
        plan = self._plans.get(tuple(key))
        if not plan or (
            first and any(a.shape[:1] != arrays[0].shape[:1] or not a.ndim for a in arrays)
        ):
            plan = self._new_plan(arrays)
        results = plan(arrays)
        return results[0] if len(results) == 1 else tuple(results)

    def _new_plan(self, arrays: Arrays) -> Plan:
        source, first = self._source, self._source.is_batched
        for (name, (shape, _)), array in zip(source.inputs.items(), arrays, strict=True):
            if first and shape:
                shape = *(arrays[0].shape[:1] or [None]), *shape[1:]
            check_shape(name, array.shape, shape)
        if first:
            arrays = [np.zeros((1, *each.shape[1:]), each.dtype) for each in arrays]
        found = traced(source, arrays, self._known)
        plan, known = Plan(source, found, self._plans.values()), found.known
        key = [
            (a.shape, a.tobytes()) if n in known else a.shape[first:] for n, a in enumerate(arrays)
        ]
        # Replaced and never changed, so that other threads need no lock.
        recent = dict(list(self._plans.items())[1 - MOST_PLANS :])
        self._plans, self._known = recent | {tuple(key): plan}, known
        return plan

    def recurrent(
        self, state: Mapping[str, str] | None = None, like: Mapping[str, Any] | None = None
    ) -> Recurrent:
        """The model as a layer, for streams, `@njit`, `quantize` and `vjp`.

        A Keras model takes no arguments, and runs along its time axis.

        Parameters
        ----------
        state : dict
            For each input that is a state, the name of the output that gives its next value.
        like : dict, optional
            Example inputs, where the file leaves a size open. An integer that decides a shape or
            a branch keeps its value here, and is no input of the layer.

        Returns
        -------
        Recurrent
            Its arrays have the file's shapes behind B. Its state is a dict, and so are its inputs
            and its outputs if there are several.
        """
        return layer_of(self._source, self._source.stepping(state, like))

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._source,)

    def __repr__(self) -> str:
        return f"<numbakit model from {self.inputs} to {self.outputs}>"
