"""What checkpoints keep beside their tensors, and PyTorch's safe unpickler does not know.

The file gets stand-ins under these names. NumPy's own functions would trust what it says of a
dtype's size and fields.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np


class _Ignored:
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Dtype:
    def __init__(self, code: str, *flags: bool) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]

    @property
    def is_plain(self) -> bool:
        return self.code[0] in "biufcU"

    def items_in(self, data: bytes | str) -> np.ndarray:
        """Python 2's bytes arrive as text."""
        raw = data.encode("latin-1") if isinstance(data, str) else data
        return np.frombuffer(raw, self.byte_order + self.code)


class PickledArray(_Ignored):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, self.shape, self.dtype, self.is_fortran, self.data = state

    def read(self) -> np.ndarray:
        order: Any = "F" if self.is_fortran else "C"
        return self.dtype.items_in(self.data).reshape(self.shape, order=order)


def _scalar(dtype: _Dtype, data: Any) -> Any:
    """It may be a key on the way to a tensor."""
    return dtype.items_in(data)[0] if dtype.is_plain and data else _Ignored()


def _defaultdict(*factory: Any) -> dict[Any, Any]:
    return {}


def _no_bytes() -> bytes:
    return b""


_IGNORED = (
    *("argparse.Namespace", "types.SimpleNamespace", "torch.torch_version.TorchVersion"),
    *("pathlib.PosixPath", "pathlib.WindowsPath"),
    *("pathlib._local.PosixPath", "pathlib._local.WindowsPath"),  # in Python 3.13
    *("datetime.date", "datetime.datetime", "datetime.timedelta", "datetime.timezone"),
    *("builtins.dict", "builtins.list", "builtins.int", "builtins.float"),  # as factories
)
_STAND_INS = {
    **dict.fromkeys(_IGNORED, _Ignored),
    "builtins.bytes": _no_bytes,  # only empty ones are pickled so
    "collections.defaultdict": _defaultdict,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": PickledArray,
    **{f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray._reconstruct": PickledArray for core in ("core", "_core")},
}
_is_reading = contextvars.ContextVar("is_reading", default=False)


@functools.cache
def _add_for_readers(unpickler: Any) -> None:
    """PyTorch's public list is one for the whole process, so other threads would get ours too."""
    callers = unpickler._get_user_allowed_globals
    unpickler._get_user_allowed_globals = lambda: (
        callers() | _STAND_INS if _is_reading.get() else callers()
    )


@contextlib.contextmanager
def allowed_in(unpickler: Any) -> Iterator[None]:
    """On this thread alone. The caller's own safe globals hold too, but for these names."""
    _add_for_readers(unpickler)
    token = _is_reading.set(True)
    try:
        yield
    finally:
        _is_reading.reset(token)
