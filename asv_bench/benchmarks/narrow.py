"""Quantised layers beside our own float32. As a script it prints their speed-ups."""

import statistics
import timeit
from typing import ClassVar

import numbakit as nk

from .features import skip_unless
from .workloads import Call, Shape, exists, random_floats

WEIGHT_DTYPES = ["float32", "float16", "int8"]
# (T, B, I, H)
SIZES = [
    (100, 1, 64, 64),
    (100, 1, 256, 256),
    (100, 1, 512, 512),
    (100, 32, 128, 128),
    (50, 64, 512, 512),
    (20, 301, 24, 50),
]
_ROUNDS = 25


def _call(sizes: Shape, weight_dtype: str) -> Call:
    layer, x = nk.LSTM(*sizes[2:], rng=0), random_floats(*sizes[:3])
    layer = layer if weight_dtype == "float32" else layer.quantize(weight_dtype)
    layer(x)
    return lambda: layer(x)


class Narrow:
    params: ClassVar = [SIZES, WEIGHT_DTYPES]
    param_names: ClassVar = ["sizes", "weight_dtype"]

    def setup(self, sizes: Shape, weight_dtype: str) -> None:
        skip_unless(exists("LSTM.quantize"))
        self.call = _call(sizes, weight_dtype)

    def time_call(self, sizes: Shape, weight_dtype: str) -> None:
        self.call()


def main() -> None:
    print("| LSTM (T, B, I, H) | float32, us | float16 | int8 |\n|---|--:|--:|--:|")
    for sizes in SIZES:
        calls = [_call(sizes, each) for each in WEIGHT_DTYPES]
        rounds = [
            [min(timeit.repeat(c, number=1, repeat=3)) for c in calls] for _ in range(_ROUNDS)
        ]
        gains = (statistics.median(times[0] / times[n] for times in rounds) for n in (1, 2))
        plain = statistics.median(times[0] for times in rounds)
        print(f"| {sizes} | {plain * 1e6:,.0f} | {' | '.join(f'{gain:.2f}x' for gain in gains)} |")


if __name__ == "__main__":
    main()
