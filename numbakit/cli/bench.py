"""`bench`: a model's inputs and outputs, and its speed beside onnxruntime's."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import numbakit as nk
from numbakit.backends.cpu import threads
from numbakit.cli.examples import example_inputs

_ROUNDS, _SECONDS = 5, 0.1  # of each contender, in turn


def run(path: Path, given: Mapping[str, str]) -> None:
    try:
        model = nk.load_model(path)
        for title, tensors in ("Inputs", model.inputs), ("Outputs", model.outputs):
            print(
                title, *(f"  {name}: {t.shape}, {t.dtype}" for name, t in tensors.items()), sep="\n"
            )
        inputs = example_inputs(model, given)
        print("Timed on one thread, with", ", ".join(map(_described, inputs.items())))
        with threads.limited_to(1):
            _compare(lambda: model(**inputs), _rival(path, inputs))
    except (OSError, ValueError, ImportError, IndexError, OverflowError) as error:
        sys.exit(f"error: {error}")


def _described(named: tuple[str, np.ndarray]) -> str:
    name, array = named
    return f"{name} = {array}" if array.size == 1 else f"{name} of shape {array.shape}"


def _rival(path: Path, inputs: dict[str, np.ndarray]) -> Callable[[], Any] | None:
    with contextlib.suppress(ImportError):
        if path.suffix.lower() == ".onnx":
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 4
            try:
                session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
                session.run(None, inputs)
                return lambda: session.run(None, inputs)
            except Exception as error:  # its errors have no common class
                print(f"onnxruntime cannot run this: {error}")
    return None


def _compare(ours: Callable[[], Any], rival: Callable[[], Any] | None) -> None:
    start, results = time.perf_counter(), ours()
    print(f"  first call  {time.perf_counter() - start:10.2f} s, with its compiling")
    rounds = [[_median_us(call) for call in (ours, rival) if call] for _ in range(_ROUNDS)]
    own, *theirs = np.min(rounds, axis=0)
    print(f"  numbakit    {own:10,.1f} us")
    if rival:
        print(f"  onnxruntime {theirs[0]:10,.1f} us, {theirs[0] / own:.2f} times as long")
        pairs = list(zip(results if type(results) is tuple else [results], rival(), strict=True))
        gap = np.max([abs(np.subtract(*pair, dtype=float)).max(initial=0) for pair in pairs])
        size = np.max([abs(y.astype(float)).max(initial=0) for _, y in pairs])
        print(f"Largest difference: {gap:.1e}, in outputs of up to {size:.3g}")


def _median_us(call: Callable[[], Any]) -> float:
    times = [time.perf_counter()]
    while times[-1] < times[0] + _SECONDS:
        call()
        times.append(time.perf_counter())
    return 1e6 * statistics.median(np.diff(times))
