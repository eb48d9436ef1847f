"""What `torch.save` wrote: a state dict, or a checkpoint with state dicts anywhere inside."""

import contextlib
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from numbakit.core.extras import require
from numbakit.formats.reading import Found, check_stored, decoding, not_floats
from numbakit.formats.state_dicts import check_not_a_shard, layers_among


@contextlib.contextmanager
def layers_in(path: Path) -> Iterator[Found]:
    torch = require("torch", extra="torch")
    check_not_a_shard(path)
    try:
        with decoding():
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
            tensors = {key: value for key, value in _leaves(checkpoint) if torch.is_tensor(value)}
    except ValueError as error:
        if not isinstance(refusal := error.__cause__, pickle.UnpicklingError):
            raise
        raise ValueError(
            "it is damaged, or holds objects that could run code, such as a whole module in place "
            f"of its state_dict() ({refusal.__context__ or refusal})"
        ) from None
    _check_crcs(path)
    yield layers_among(tensors, lambda key: _as_array(torch, tensors[key], key))


def _check_crcs(path: Path) -> None:
    """`torch.load` does not."""
    with path.open("rb") as file, decoding():
        if file.read(2) != b"PK":  # the legacy format has none
            return
        archive = zipfile.ZipFile(file)
        has_crcs = any(member.CRC for member in archive.infolist())  # PyTorch can leave them zero
        damaged = has_crcs and archive.testzip()
    if damaged:
        raise ValueError(f"it is damaged: {damaged} does not match its CRC")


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
    if not tensor.is_floating_point() or tensor.itemsize < 2:
        raise not_floats(key, tensor.dtype)
    check_stored(key, tensor.shape, tensor.itemsize, tensor.untyped_storage().nbytes())
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).numpy(force=True)
