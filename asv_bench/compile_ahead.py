"""Compile the CUDA race's kernels with no GPU: `python -m asv_bench.compile_ahead SM SUITE ...`."""

import sys
from types import SimpleNamespace

import numpy as np

from asv_bench.tracks import Cuda, Device


def main(gpu: str, *suites: str) -> None:
    from numbakit.backends.cuda import compiling_for
    from numbakit.backends.cuda.hosted import FakeCUDAArray

    track = Device()
    track.xp = SimpleNamespace(asarray=lambda array: FakeCUDAArray(np.array(array)))
    with compiling_for(gpu), np.errstate(all="ignore"):
        for suite in suites:
            for workload in Cuda.suites[suite]:
                print(f"{suite}: {workload.name}", flush=True)
                workload.ours(track.place(workload.data()))()


if __name__ == "__main__":
    main(*sys.argv[1:])
