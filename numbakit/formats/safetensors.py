"""State dicts in safetensors files, and our own format: one with the options in its metadata."""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from numbakit.core.extras import require
from numbakit.formats import reading
from numbakit.formats.reading import OPTIONS, Arrays, Contents, Found, Loaded, decoding
from numbakit.formats.state_dicts import contents_of, layers_among, with_tied
from numbakit.rnn.quantizing import as_weight_dtype
from numbakit.rnn.saving import (
    CHECKSUM_KEY,
    FLOAT_VERSION,
    NOTICE,
    OPTIONS_KEY,
    QUANTIZED_VERSION,
    SCALES,
    VERSION_KEY,
    WEIGHT_DTYPE_KEY,
    checksum_of,
)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Contents]:
    from safetensors import safe_open

    with decoding():
        handle = safe_open(path, framework="numpy")
    with handle as file:
        metadata, keys = file.metadata() or {}, file.keys()
        arrays: Arrays = {key: functools.partial(_read, file, key) for key in keys}
        if VERSION_KEY in metadata or OPTIONS_KEY in metadata:
            saved = _SavedLayer(metadata, arrays)
            yield Contents(saved.layers, saved.arrays)
        else:
            yield contents_of(with_tied(arrays, metadata), path)


class _SavedLayer:
    """What `layer.save` wrote."""

    def __init__(self, metadata: dict[str, str], arrays: Arrays) -> None:
        self._small, self._recorded = _weight_dtype(metadata), _recorded_options(metadata)
        tensors = {key: read() for key, read in arrays.items()}
        self._is_intact = metadata.get(CHECKSUM_KEY) in (None, checksum_of(tensors))
        tensors = {key: array for key, array in tensors.items() if not key.startswith(NOTICE)}
        self._small_keys = [key for key, w in tensors.items() if w.dtype.name == self._small]
        weights = _widened(tensors, self._small) if self._small else tensors
        self._arrays: Arrays = {key: weight.view for key, weight in weights.items()}

    def arrays(self) -> Arrays:
        self._check_intact()
        return self._arrays

    def layers(self) -> list[Found]:
        return [
            found._replace(build=functools.partial(self._build, found))
            for found in layers_among(self._arrays)
        ]

    def _build(self, found: Found, stated: reading.Options) -> Loaded:
        """The file leaves nothing to be stated."""
        layer = found.build({name: v for name, v in self._recorded.items() if name != "dtype"})
        actual = layer.__getstate__()["options"]
        for name, value in self._recorded.items():
            if name not in actual:
                raise ValueError(f"the metadata has {name} = {value!r}, no option of {layer!r}")
            if actual[name] != value:
                raise ValueError(
                    f"the metadata has {name} = {value!r}, but the tensors have {actual[name]!r}"
                )
        self._check_intact()  # last, since the other errors say more
        return layer if self._small is None else layer._quantize(self._small, self._small_keys)

    def _check_intact(self) -> None:
        if not self._is_intact:
            raise ValueError(
                "it is damaged: its tensors do not match their checksum; if they were changed "
                f"on purpose, drop {CHECKSUM_KEY} from the metadata"
            )


def _widened(tensors: dict[str, np.ndarray], small: str) -> dict[str, np.ndarray]:
    """A quantised layer's weights as float32."""
    scaled = [key for key, array in tensors.items() if array.dtype.name == small == "int8"]
    weights = {
        key: (array if key in scaled else reading.as_weight(array, key)).astype(np.float32)
        for key, array in tensors.items()
    }
    for key in scaled:
        scales, shape = weights.pop(key + SCALES, np.empty(0)), tensors[key].shape
        if len(shape) != 2 or scales.shape not in ((shape[0], 1), (1, shape[1])):
            raise ValueError(
                f"{key} is int8, but {key + SCALES} has no scale for each of its units"
            )
        weights[key] = weights[key] * scales
    return weights


def _read(file: Any, key: str) -> np.ndarray:
    with decoding(key):
        dtype = file.get_slice(key).get_dtype()
    if dtype.startswith(("F4", "F6_", "F8_")):
        raise reading.no_such_dtype(key, dtype)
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
    if unknown := sorted(recorded.keys() - OPTIONS.keys()):
        raise ValueError(f"this numbakit has no option {unknown[0]!r}; upgrade numbakit")
    return recorded
