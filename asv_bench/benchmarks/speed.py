"""asv's view of the workloads, and of the costs that no workload shows."""

from typing import ClassVar

import numpy as np

import numbakit as nk

from .workloads import SUITES

_BY_NAME = {workload.name: workload for suite in SUITES.values() for workload in suite}


class Workloads:
    params: ClassVar = [list(_BY_NAME)]
    param_names: ClassVar = ["workload"]
    timeout = 600

    def setup(self, name: str) -> None:
        workload = _BY_NAME[name]
        self.call = workload.ours(workload.data())
        self.call()

    def time_call(self, name: str) -> None:
        self.call()


class Overhead:
    def setup(self) -> None:
        self.table, self.indices = np.ones((1000, 64), np.float32), np.arange(8)
        nk.gather(self.table, self.indices)

    def time_gather_8_rows(self) -> None:
        nk.gather(self.table, self.indices)


def timeraw_import() -> str:
    return "import numbakit"
