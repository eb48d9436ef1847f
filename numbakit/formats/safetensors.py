"""State dicts in safetensors files, and our own format: one with the options in its metadata."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from numbakit.core.extras import require
from numbakit.formats.reading import LAYERS, Build, Found, Loaded, decoding, not_floats
from numbakit.formats.state_dicts import check_not_a_shard, is_layer_key, layers_among
from numbakit.rnn.quantizing import as_weight_dtype
from numbakit.rnn.saving import (
    CHECKSUM_KEY,
    FLOAT_VERSION,
    OPTIONS_KEY,
    QUANTIZED_VERSION,
    SCALES,
    VERSION_KEY,
    WEIGHT_DTYPE_KEY,
    checksum_of,
)

# The tensors decide these. The metadata's claims are only compared, so they allocate nothing.
_IMPLIED = (
    "input_size",
    "hidden_size",
    "num_layers",
    "proj_size",
    "bias",
    "bidirectional",
    "peepholes",
    "dtype",
)


@contextlib.contextmanager
def layers_in(path: Path) -> Iterator[Found]:
    library = require("safetensors", extra="safetensors")
    with decoding():
        opened = library.safe_open(path, framework="numpy")
    with opened as file:
        metadata, keys = file.metadata() or {}, file.keys()
        read = functools.partial(_read, file)
        if VERSION_KEY not in metadata and OPTIONS_KEY not in metadata:
            check_not_a_shard(path)
            stored = _stored_keys(keys, metadata)
            yield layers_among(stored, lambda key: read(stored[key]))
            return
        small, recorded = _weight_dtype(metadata), _recorded_options(metadata)
        tensors = {key: _read(file, key, takes_bytes=small == "int8") for key in keys}
        is_intact = metadata.get(CHECKSUM_KEY) in (None, checksum_of(tensors))
        weights = _widened(tensors) if small else tensors
        options = {name: value for name, value in recorded.items() if name not in _IMPLIED}
        yield [
            (name, functools.partial(_build_as_recorded, build, recorded, is_intact, small))
            for name, build in layers_among(weights, weights.__getitem__, **options)
        ]


def _widened(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A quantised layer's weights as float32."""
    scaled = [key for key, array in tensors.items() if array.dtype == np.int8]
    weights = {key: array.astype(np.float32) for key, array in tensors.items()}
    for key in scaled:
        scales, shape = weights.pop(key + SCALES, np.empty(0)), tensors[key].shape
        if len(shape) != 2 or scales.shape not in ((shape[0], 1), (1, shape[1])):
            raise ValueError(
                f"{key} is int8, but {key + SCALES} has no scale for each of its units"
            )
        weights[key] = weights[key] * scales
    return weights


def _stored_keys(keys: list[str], metadata: dict[str, str]) -> dict[str, str]:
    """Where each tensor lies. `save_model` stores tied ones once, and notes the other keys."""
    tied = {dropped: kept for dropped, kept in metadata.items() if is_layer_key(dropped)}
    return dict(sorted((tied | {key: key for key in keys}).items()))


def _read(file: Any, key: str, takes_bytes: bool = False) -> np.ndarray:
    with decoding(key):
        dtype = file.get_slice(key).get_dtype()
    if dtype not in ("F16", "BF16", "F32", "F64") and not (takes_bytes and dtype == "I8"):
        raise not_floats(key, dtype)
    if dtype == "BF16":
        require("ml_dtypes", extra="safetensors")  # importing it teaches NumPy the type
    with decoding(key):
        return file.get_tensor(key)


def _weight_dtype(metadata: dict[str, str]) -> str | None:
    """That of a quantised layer."""
    with decoding("the metadata"):
        version = int(metadata[VERSION_KEY])
        small = metadata[WEIGHT_DTYPE_KEY] if version == QUANTIZED_VERSION else None
    if version not in (FLOAT_VERSION, QUANTIZED_VERSION):
        hint = "; upgrade numbakit" if version > QUANTIZED_VERSION else ""
        raise ValueError(
            f"it has format version {version}, but this numbakit reads versions 1 and 2{hint}"
        )
    if small is None and WEIGHT_DTYPE_KEY in metadata:
        raise ValueError(f"it is damaged: format version {version} has no {WEIGHT_DTYPE_KEY}")
    return small and as_weight_dtype(small).name


def _recorded_options(metadata: dict[str, str]) -> dict[str, Any]:
    with decoding("the metadata"):
        recorded = {**json.loads(metadata[OPTIONS_KEY])}
    fields = (field for kind in LAYERS.values() for field in dataclasses.fields(kind._options_type))
    if unknown := sorted(recorded.keys() - {field.name for field in fields}):
        raise ValueError(f"this numbakit has no option {unknown[0]!r}; upgrade numbakit")
    return recorded


def _build_as_recorded(
    build: Build, recorded: dict[str, Any], is_intact: bool, small: str | None
) -> Loaded:
    layer = build()
    for name, value in layer.__getstate__()["options"].items():
        if recorded.get(name, value) != value:
            raise ValueError(
                f"the metadata has {name} = {recorded[name]!r}, but the tensors have {value!r}"
            )
    if not is_intact:  # last, since the other errors say more
        raise ValueError(
            "it is damaged: its tensors do not match their checksum; if they were changed "
            f"on purpose, drop {CHECKSUM_KEY} from the metadata"
        )
    return layer if small is None else layer.quantize(small)
