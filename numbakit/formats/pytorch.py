"""What `torch.save` wrote: a state dict, or a checkpoint with state dicts anywhere inside."""

import contextlib
import functools
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from numbakit.core.extras import require
from numbakit.formats import pytorch_extras
from numbakit.formats.reading import Arrays, Contents, check_stored, decoding, no_such_dtype
from numbakit.formats.state_dicts import contents_of

_REFUSED_OBJECT = re.compile(r"GLOBAL ([\w.]+)|(?:Can only|unrecognized function) .*")
_OTHER_PICKLE = re.compile(r"Unsupported operand (66|67|84|149)\b")  # bytes, or a frame
_IF_TRUSTED = (
    "if you trust it, open it with torch.load(path, weights_only=False), and torch.save only the "
    "state dict"
)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Contents]:
    torch = require("torch", extra="torch")
    if torch.torch_version.TorchVersion(torch.__version__) < "2.10":
        raise ImportError(
            f"reading a checkpoint needs PyTorch 2.10, not {torch.__version__}, which a crafted "
            "file can make run code (CVE-2026-24747); upgrade the extra numbakit[torch]",
            name="torch",
        )
    is_intact = _passes_crcs(path)
    try:
        with pytorch_extras.allowed_in(torch._weights_only_unpickler), decoding():
            checkpoint = torch.load(path, "cpu", weights_only=True, **_for_python_2(path))
    except ValueError as error:
        raise ValueError(_true_cause(path, error.__cause__, is_intact)) from None
    arrays: Arrays = {}
    with decoding():
        for key, value in _leaves(checkpoint):
            if torch.is_tensor(value):
                arrays[key] = functools.partial(_as_array, torch, value, key)
            elif isinstance(value, pytorch_extras.PickledArray) and value.dtype.is_plain:
                arrays[key] = decoding(key)(value.read)
    yield contents_of(arrays, path)


def _for_python_2(path: Path) -> dict[str, str]:
    """It pickled bytes as text, in the legacy format."""
    if zipfile.is_zipfile(path):
        return {}
    # PyTorch warns that the encoding won't act, but it does. `catch_warnings` is not thread-safe.
    warnings.filterwarnings("ignore", "pickle_load_args", module="torch.serialization")
    return {"encoding": "latin-1"}


def _passes_crcs(path: Path) -> bool:
    """False without any. `torch.load` does not check them."""
    with path.open("rb") as file, decoding():
        if file.read(2) != b"PK":  # the legacy format
            return False
        archive = zipfile.ZipFile(file)
        is_script = any(name.endswith("/constants.pkl") for name in archive.namelist())
        has_crcs = any(member.CRC for member in archive.infolist())  # PyTorch can leave them zero
        damaged = has_crcs and archive.testzip()
    if damaged:
        raise ValueError(f"it is damaged: {damaged} does not match its CRC")
    if is_script:
        raise ValueError(
            "it is TorchScript, which is code; if you trust it, save "
            "torch.jit.load(path).state_dict() with torch.save"
        )
    return has_crcs


def _true_cause(path: Path, error: Any, is_intact: bool) -> str:
    """PyTorch gives one message for all that its unpickler refuses."""
    import tarfile  # only here, to spare start-up

    refusal = str(error.__context__ or error)
    it = "it" if is_intact else "it is damaged, or"
    if found := _REFUSED_OBJECT.search(refusal):
        return (
            f"{it} holds objects that could run code, such as a whole module in place of its "
            f"state_dict() ({found[1] or found[0]}); {_IF_TRUSTED}"
        )
    if tarfile.is_tarfile(path):
        return "it is a tar archive, not what torch.save writes; load a file from inside it"
    if _OTHER_PICKLE.search(refusal):
        return f"{it} has a pickle protocol that PyTorch cannot read safely; {_IF_TRUSTED}"
    return f"it is truncated, damaged or not what torch.save writes ({refusal})"


def _leaves(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Everything in nested containers, under its keys joined by dots."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, (*keys, str(key)))
    else:
        yield ".".join(keys), value


def _as_array(torch: Any, tensor: Any, key: str) -> np.ndarray:
    if tensor.is_meta or tensor.layout != torch.strided:
        kind = "a meta tensor, without values" if tensor.is_meta else tensor.layout
        raise ValueError(f"{key} must be a dense tensor, but is {kind}")
    check_stored(key, tensor.shape, tensor.itemsize, tensor.untyped_storage().nbytes())
    try:
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    except TypeError:
        raise no_such_dtype(key, tensor.dtype) from None
