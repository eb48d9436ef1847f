"""A whole model, as users call it."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from numbakit.compiler.jit import collector_paused
from numbakit.models.arguments import checked, in_order
from numbakit.models.plans import Call, Plan
from numbakit.models.source import Arrays, Source, Tensor
from numbakit.models.stepping import layer_of
from numbakit.models.tracing import traced
from numbakit.rnn.recurrent import Recurrent

MOST_PLANS = 64


class Model:
    """What `numbakit.load_model` gives. It pickles, and may be called from many threads."""

    __module__ = "numbakit.models"

    def __init__(self, source: Source) -> None:
        self._source, self._names = source, tuple(source.inputs)
        self._idle: deque[Any] = deque(maxlen=1)  # the last `Call`, unless a thread has it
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
        if named or len(inputs) != len(self._names):
            inputs = in_order(self._names, inputs, named)
        try:
            call = self._idle.pop()
        except IndexError:
            call = None
        if not (results := call and call.repeated(inputs)):
            arrays = checked(self._source, inputs)
            call = Call(self._plan_for(arrays), inputs, arrays)
            results = call.results(arrays)
        self._idle.append(call)
        return results[0] if len(results) == 1 else tuple(results)

    def _plan_for(self, arrays: Arrays) -> Plan:
        source = self._source
        if source.is_batched:
            arrays = [np.broadcast_to(a.dtype.type(), (1, *a.shape[1:])) for a in arrays]
        arrays = [
            np.asarray(a, t.dtype) for a, t in zip(arrays, source.inputs.values(), strict=True)
        ]

        def key(known: frozenset[int]) -> tuple[Any, ...]:
            return tuple((a.shape, n in known and a.tobytes()) for n, a in enumerate(arrays))

        if not (plan := self._plans.get(key(self._known))):
            with collector_paused():
                plan = Plan(source, traced(source, arrays, self._known), self._plans.values())
            # Replaced and never changed, so that other threads need no lock.
            recent = dict(list(self._plans.items())[1 - MOST_PLANS :])
            self._plans, self._known = recent | {key(plan.known): plan}, plan.known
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
