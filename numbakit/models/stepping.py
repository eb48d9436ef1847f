"""A model as the step of a `Recurrent`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbakit.cells.evaluating import evaluated
from numbakit.cells.standins import Value
from numbakit.models.source import Arrays, Source, Stepping, Weights
from numbakit.models.tracing import each_row, step_of
from numbakit.rnn.recurrent import Recurrent, trusted


@dataclass
class ModelStep:
    """Pickles name this class."""

    stepping: Stepping

    def __repr__(self) -> str:
        return "model"

    def __call__(self, x: Any, state: Mapping[str, Any], weights: Weights) -> Any:
        _, inputs, states, outputs, _ = self.stepping
        rows = [x[name] for name in inputs] if len(inputs) > 1 else [x]
        rows += [state[name] for name in states]
        run = self._on_stand_ins if isinstance(rows[0], Value) else self._on_arrays
        results = run(rows, weights)
        y = results[0] if len(outputs) == 1 else dict(zip(outputs, results, strict=False)) or None
        return y, dict(zip(states, results[len(outputs) :], strict=True))

    def _on_stand_ins(self, rows: Arrays, weights: Weights) -> Arrays:
        function, inputs, state, _, _ = self.stepping

        def on_one_row(values: Arrays) -> Arrays:
            outputs, after = function(values[: len(inputs)], values[len(inputs) :], weights)
            return [*outputs, *after]

        return each_row(on_one_row, rows, [t.dtype for t in (*inputs.values(), *state.values())])

    def _on_arrays(self, rows: Arrays, weights: Weights) -> Arrays:
        dtype = np.result_type(np.float32, *rows)
        step = step_of(self._on_stand_ins, weights, [row.shape[1:] for row in rows], dtype)
        return evaluated(
            step, rows, [*weights.values()], lambda v: np.array(v, dtype), step.outputs
        )


def layer_of(source: Source, stepping: Stepping) -> Recurrent:
    inputs, state = ({name: t.shape for name, t in each.items()} for each in stepping[1:3])
    sizes = inputs if len(inputs) > 1 else next(iter(inputs.values()))
    step = ModelStep(stepping)
    return trusted(step, source.weights, sizes, state, stepping.batch_first, source.dtype)
