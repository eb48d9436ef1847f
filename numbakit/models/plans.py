"""A model that is compiled for inputs of some shapes."""

from collections.abc import Iterable

import numpy as np

from numbakit.backends import cpu
from numbakit.backends.cpu.rnn.packed import PackedEngine
from numbakit.backends.engine import Run
from numbakit.cells.passes import inference_of
from numbakit.cells.standins import Value
from numbakit.models.source import Arrays, Source
from numbakit.models.tracing import Traced
from numbakit.rnn.derived import Derived


class Plan:
    def __init__(self, source: Source, traced: Traced, others: Iterable["Plan"]) -> None:
        self._step, _, self._fed, outputs = traced
        self._dtype, self._is_batched = source.dtype, source.is_batched
        self._recurrence = inference_of(self._step)
        known = dict(zip(self._step.weights, source.weights.values(), strict=True))
        self._engine = PackedEngine(Derived(cpu, source.dtype, known))
        self._outputs = [
            (y.shape, spec.dtype, None if isinstance(y, Value) else y)
            for y, spec in zip(outputs, source.outputs.values(), strict=True)
        ]

    def __call__(self, arrays: Arrays) -> Arrays:
        rows, dtype, step = len(arrays[0]) if self._is_batched else 1, self._dtype, self._step
        xs = [np.asarray(arrays[n], dtype, "C") for n in self._fed] or [np.zeros(1, dtype)]
        ys = [np.empty((1, rows, node.size), dtype) for node in step.outputs]
        state = np.zeros((rows, step.state_width), dtype)
        if rows and ys:
            self._engine.run(
                self._recurrence, Run([x.reshape(1, rows, -1) for x in xs] + ys, state, 1)
            )
        if step.faults:
            for number, value in state[state[:, 0] != 0, :2][:1]:
                error, message = step.faults[int(number) - 1]
                raise error(message.format(f"{value:.15g}"))
        found = iter(ys)
        return [
            (
                next(found)
                .reshape((rows, *shape[1:]) if self._is_batched else shape)
                .astype(own, copy=False)
                if y is None
                else np.array(y, own)
            )
            for shape, own, y in self._outputs
        ]
