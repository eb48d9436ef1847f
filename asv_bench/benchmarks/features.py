"""Every public operation and layer: its time, its peak memory and its first call."""

import tempfile
import textwrap
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from .workloads import exists

# Statements, since a first call is timed in a new process. `put` moves an array to the device.
_ARRAYS = """
import numpy as np, numbakit as nk
rng = np.random.default_rng(0)
def floats(*shape): return put(rng.standard_normal(shape, np.float32))
"""
_MATRIX = "x = floats(n, n); at = put(rng.integers(n, size=n))"
_SEQUENCE = "x = floats(n // 32, 32, 128); layer = move(nk.{}(128, 128, rng=0))"
_STEP_FUNCTION = """
def step(x, state, w):
    h = np.tanh(x @ w["in"] + state[0] @ w["back"])
    return h - h.mean(axis=-1, keepdims=True), (h,)
weights = {key: rng.standard_normal((128, 128)) / 16 for key in ("in", "back")}
x, layer = floats(n // 32, 32, 128), move(nk.Recurrent(step, weights, 128, (128,)))
"""
_LSTM_BLOCK = """
x = floats({}32, 128); h, peep = floats(32, 128), floats(128)
given = x, h, h, floats(256, 512), peep, peep, peep, floats(512)
"""
_CELL, _STEPS = _LSTM_BLOCK.format(""), _LSTM_BLOCK.format("n // 32, ")
_GRU_BLOCK = """
x = floats(32, 128); given = x, x, floats(256, 256), floats(256, 128), floats(256), floats(128)
"""
_TUTORIALS_MODEL = Path(__file__).parents[2] / "notebooks" / "data" / "counter.keras"
_MODEL = (
    f"model = nk.load_model({str(_TUTORIALS_MODEL)!r}); x = rng.integers(9, size=(32, n // 32))"
)

# By name: what prepares the call, and the call. A commit without that name skips it.
FEATURES = {
    "gather": (_MATRIX, "nk.gather(x, at)"),
    "gather_grad": (_MATRIX, "nk.gather_grad(x, at, x.shape)"),
    "scatter_add": (_MATRIX + "; y = floats(n, n)", "nk.scatter_add(y, at, x)"),
    "scatter": (_MATRIX + "; y = floats(n, n)", "nk.scatter(y, at, x, reduce='max')"),
    "gather_reduce": (_MATRIX, "nk.gather_reduce(x, at.reshape(-1, 8))"),
    "gather_reduce_grad": (_MATRIX, "nk.gather_reduce_grad(x[: n // 8], x, at.reshape(-1, 8))"),
    "strided_slice": (_MATRIX, "nk.strided_slice(x, np.s_[::-1, ::2])"),
    "strided_slice_grad": (_MATRIX, "nk.strided_slice_grad(x, np.s_[1:-1], (n + 2, n))"),
    "strided_slice_assign": (_MATRIX, "nk.strided_slice_assign(x, np.s_[::2], 1)"),
    "tile": (_MATRIX, "nk.tile(x, (2, 2))"),
    "tile_grad": (_MATRIX, "nk.tile_grad(x, (2, 2), (n // 2, n // 2))"),
    "split": (_MATRIX, "nk.split(x, 4, 1)"),
    "concat": (_MATRIX, "nk.concat([x, x], 1)"),
    "gemm": (_MATRIX, "nk.gemm(x[:256], x)"),
    **{cell: (_SEQUENCE.format(cell), "layer(x)") for cell in ("LSTM", "GRU")},
    **{f"{cell}.vjp": (_SEQUENCE.format(cell), "layer.vjp(x)[1](x)") for cell in ("LSTM", "GRU")},
    **{
        f"{cell}.stream": (_SEQUENCE.format(cell), "layer.stream(32).step(x[0])")
        for cell in ("LSTM", "GRU")
    },
    "RNN": (_SEQUENCE.format("RNN"), "layer(x)"),
    "Recurrent": (_STEP_FUNCTION, "layer(x)"),
    "Recurrent.vjp": (_STEP_FUNCTION, "layer.vjp(x)[1](x)"),
    "load_model": (_MODEL, "model(x)"),
    "rnn.lstm_block_cell": (_CELL, "nk.rnn.lstm_block_cell(*given)"),
    "rnn.lstm_block_cell_grad": (_CELL, "nk.rnn.lstm_block_cell_grad(*given, *[x] * 8, True)"),
    "rnn.gru_block_cell": (_GRU_BLOCK, "nk.rnn.gru_block_cell(*given)"),
    "rnn.gru_block_cell_grad": (_GRU_BLOCK, "nk.rnn.gru_block_cell_grad(*given, *[x] * 4)"),
    **{
        f"rnn.block_lstm{end}": (_STEPS, f"nk.rnn.block_lstm{end}(len(x), *given)")
        for end in ("", "_v2")
    },
    **{
        f"rnn.block_lstm{end}": (_STEPS, f"nk.rnn.block_lstm{end}(len(x), *given, *[x] * 9, True)")
        for end in ("_grad", "_grad_v2")
    },
}
_ON_THE_CPU = "put = move = lambda value: value"
_ON_THE_GPU = """
from numba import cuda
put, move = cuda.to_device, lambda layer: layer.to("cuda")
"""


def skip_unless(can_run: bool) -> None:
    if not can_run:
        raise NotImplementedError  # how a setup tells asv to skip


def _can_run(name: str) -> bool:
    return exists(name) and (name != "load_model" or bool(find_spec("h5py")))


def preparation(name: str, size: int, device: str = _ON_THE_CPU) -> str:
    return "\n".join([f"n = {size}", device, _ARRAYS, FEATURES[name][0]])


class _ByFeature:
    params: ClassVar = [list(FEATURES)]
    param_names: ClassVar = ["feature"]
    timeout = 300

    def _warm(self, name: str, device: str) -> None:
        skip_unless(_can_run(name))
        self.names: dict[str, Any] = {}
        exec(preparation(name, 2048, device), self.names)
        self.call = eval(f"lambda: {FEATURES[name][1]}", self.names)
        self.call()


class Warm(_ByFeature):
    def setup(self, name: str) -> None:
        self._warm(name, _ON_THE_CPU)

    def time_call(self, name: str) -> None:
        self.call()

    def peakmem_call(self, name: str) -> None:
        self.call()


class Gpu(_ByFeature):
    def setup(self, name: str) -> None:
        skip_unless(exists("backends.cuda") or exists("cuda"))
        skip_unless(name != "load_model")  # which runs on the CPU
        from numba import cuda

        skip_unless(cuda.is_available())
        self._warm(name, _ON_THE_GPU)
        self.wait = cuda.synchronize
        self.wait()

    def time_call(self, name: str) -> None:
        self.call()
        self.wait()


class ColdStart(_ByFeature):
    """The first call of a process that has no compiled kernel on disk."""

    number = repeat = rounds = 1
    warmup_time = 0

    def setup(self, name: str) -> None:
        self.cache = tempfile.TemporaryDirectory()  # first, since a skip is torn down too
        skip_unless(_can_run(name))

    def teardown(self, name: str) -> None:
        self.cache.cleanup()

    def timeraw_first_call(self, name: str) -> tuple[str, str]:
        empty_cache = f"""
            import os, tempfile
            os.environ["NUMBA_CACHE_DIR"] = tempfile.mkdtemp(dir={self.cache.name!r})
        """
        return FEATURES[name][1], textwrap.dedent(empty_cache) + preparation(name, 1024)
