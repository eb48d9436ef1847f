"""State dicts in safetensors files, and our own format: one with the options in its metadata."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from numbakit.formats.atomic import write_atomically
from numbakit.formats.reading import LAYERS, Build, Found, Loaded, decoding, not_floats, require
from numbakit.formats.state_dicts import layers_among
from numbakit.rnn.layer import Layer

VERSION = 1
_VERSION_KEY, _OPTIONS_KEY = "numbakit.format_version", "numbakit.options"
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


def save(layer: Layer, path: Path) -> None:
    library, state = require("safetensors.numpy", extra="safetensors"), layer.__getstate__()
    weights = {key: np.ascontiguousarray(array) for key, array in state["weights"].items()}
    metadata = {_VERSION_KEY: str(VERSION), _OPTIONS_KEY: json.dumps(state["options"])}
    write_atomically(path, library.save(weights, metadata))


@contextlib.contextmanager
def layers_in(path: Path) -> Iterator[Found]:
    library = require("safetensors", extra="safetensors")
    with decoding():
        opened = library.safe_open(path, framework="numpy")
    with opened as file:
        metadata, read = file.metadata() or {}, functools.partial(_read, file)
        if _VERSION_KEY not in metadata and _OPTIONS_KEY not in metadata:
            yield layers_among(file.keys(), read)
            return
        recorded = _recorded_options(metadata)
        options = {name: value for name, value in recorded.items() if name not in _IMPLIED}
        yield [
            (name, functools.partial(_build_as_recorded, build, recorded))
            for name, build in layers_among(file.keys(), read, **options)
        ]


def _read(file: Any, key: str) -> np.ndarray:
    dtype = file.get_slice(key).get_dtype()
    if dtype not in ("F16", "BF16", "F32", "F64"):
        raise not_floats(key, dtype)
    if dtype == "BF16":
        require("ml_dtypes", extra="safetensors")  # importing it teaches NumPy the type
    with decoding(key):
        return file.get_tensor(key)


def _recorded_options(metadata: dict[str, str]) -> dict[str, Any]:
    with decoding("the metadata"):
        version = int(metadata[_VERSION_KEY])
    if version != VERSION:
        hint = "; upgrade numbakit" if version > VERSION else ""
        raise ValueError(
            f"it has format version {version}, but this numbakit reads version {VERSION}{hint}"
        )
    with decoding("the metadata"):
        recorded = {**json.loads(metadata[_OPTIONS_KEY])}
    if unknown := sorted(recorded.keys() - _defaults().keys()):
        raise ValueError(f"this numbakit has no option {unknown[0]!r}; upgrade numbakit")
    return recorded


def _defaults() -> dict[str, Any]:
    """What an option is in a file from before it existed."""
    return {
        field.name: field.default
        for kind in LAYERS.values()
        for field in dataclasses.fields(kind._options_type)
    }


def _build_as_recorded(build: Build, recorded: dict[str, Any]) -> Loaded:
    layer = build()
    for name, value in layer.__getstate__()["options"].items():
        if recorded.get(name, value) != value:
            raise ValueError(
                f"the metadata has {name} = {recorded[name]!r}, but the tensors have {value!r}"
            )
    return layer
