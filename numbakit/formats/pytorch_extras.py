"""What checkpoints keep beside their tensors, and PyTorch's safe unpickler does not know.

The file gets stand-ins under these names. NumPy's own functions would trust what it says of a
dtype's size and fields.
"""

import contextlib
import os
import threading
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
_one_at_a_time = threading.Lock()  # PyTorch has one list for the whole process


def _unlock_in_child() -> None:
    global _one_at_a_time
    _one_at_a_time = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)


@contextlib.contextmanager
def allowed_in(serialization: Any) -> Iterator[None]:
    """The caller's own safe globals hold too, but for these names: the two kinds do not mix."""
    with _one_at_a_time:
        before = serialization.get_safe_globals()
        others = [entry for entry in before if _name_of(entry) not in _STAND_INS]
        try:
            serialization.clear_safe_globals()
            ours = [(stand_in, name) for name, stand_in in _STAND_INS.items()]
            serialization.add_safe_globals([*others, *ours])
            yield
        finally:
            serialization.clear_safe_globals()
            serialization.add_safe_globals(before)


def _name_of(entry: Any) -> str:
    return entry[1] if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"
