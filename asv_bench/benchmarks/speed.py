"""asv's view of the workloads, and of the costs that no workload shows."""

from typing import Any, ClassVar

import numpy as np

import numbakit as nk

from .features import skip_unless
from .suites import SUITES
from .workloads import exists, random_floats

_BY_NAME = {workload.name: workload for suite in SUITES.values() for workload in suite}


class Workloads:
    params: ClassVar = [list(_BY_NAME)]
    param_names: ClassVar = ["workload"]
    timeout = 600

    def setup(self, name: str) -> None:
        workload = _BY_NAME[name]
        skip_unless(workload.can_run())
        self.call = workload.ours(workload.data())
        self.call()

    def time_call(self, name: str) -> None:
        self.call()


class Overhead:
    def setup(self) -> None:
        skip_unless(exists("gather"))
        self.table, self.indices = np.ones((1000, 64), np.float32), np.arange(8)
        nk.gather(self.table, self.indices)

    def time_gather_8_rows(self) -> None:
        nk.gather(self.table, self.indices)


class LongSequences:
    """Time should be linear in the steps, whether or not the gradients decay to nothing."""

    params: ClassVar = [[1000, 2000, 10000], [False, True]]
    param_names: ClassVar = ["steps", "decaying"]

    def setup(self, steps: int, decaying: bool) -> None:
        skip_unless(exists("LSTM"))
        self.layer, rng = nk.LSTM(64, 64, rng=0), np.random.default_rng(0)
        self.x, self.dy = rng.standard_normal((2, steps, 4, 64), np.float32)
        if decaying:
            self.dy[:-1] = 0
        self.time_training(steps, decaying)

    def time_training(self, steps: int, decaying: bool) -> None:
        self.layer.vjp(self.x)[1](self.dy)


def echo(x: Any, state: Any, w: Any) -> Any:
    (line,) = state
    y = x + 0.5 * line[:, :1]
    return y, (np.concatenate([line[:, 1:], y], axis=1),)


class DelayLine:
    """An echo's time should not depend on its delay."""

    params: ClassVar = [[3, 3000]]
    param_names: ClassVar = ["delay"]

    def setup(self, delay: int) -> None:
        skip_unless(exists("stop_gradient"))  # which came with steps of any shape
        self.layer, self.x = nk.Recurrent(echo, {}, 1, (delay,)), random_floats(64 * 256, 1, 1)
        self.stream, self.chunks = self.layer.stream(1), np.split(self.x, 256)
        self.time_call(delay)
        self.time_stream_in_chunks_of_64(delay)

    def time_call(self, delay: int) -> None:
        self.layer(self.x)

    def time_stream_in_chunks_of_64(self, delay: int) -> None:
        for chunk in self.chunks:
            self.stream(chunk)


def timeraw_import() -> str:
    return "import numbakit"
