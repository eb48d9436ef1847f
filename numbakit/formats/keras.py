"""Keras 3's archives: the layers' options in JSON, and their weights in HDF5."""

import contextlib
import functools
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numbakit.formats.reading import (
    LAYERS,
    OUR_GATES,
    Found,
    Loaded,
    as_weight,
    check_stored,
    decoding,
    reordered,
    require,
    unsupported,
)

Entry = dict[str, Any]  # a layer in config.json: its "module", "class_name" and "config"
Datasets = dict[str, Any]  # by their paths in the HDF5 file

_GATES = {"LSTM": "ifco", "GRU": "zrn"}
_ACTIVATIONS = {"activation": "tanh", "recurrent_activation": "sigmoid"}
_RECURRENT_KERNEL = re.compile(r"(?P<layer>.*?)(/(for|back)ward_layer)?/cell/(cells/\w+/)?vars/1")


class _Cell(NamedTuple):
    """What a direction's config says."""

    kind: str
    units: int
    use_bias: bool
    reset_after: bool


@contextlib.contextmanager
def layers_in(path: Path) -> Iterator[Found]:
    h5py = require("h5py", extra="keras")
    with decoding(), zipfile.ZipFile(path) as archive:
        version = str(json.loads(archive.read("metadata.json"))["keras_version"])
        entries = dict(_entries(json.loads(archive.read("config.json")), ""))
        weights = h5py.File(io.BytesIO(archive.read("model.weights.h5")))
    with weights:
        if not version.startswith("3."):
            raise ValueError(f"it is from Keras {version}; load and save it with Keras 3")
        with decoding():
            paths: list[str] = []
            weights.visit(paths.append)  # which follows no link to another file
            datasets = {at: weights[at] for at in paths if isinstance(weights[at], h5py.Dataset)}
            groups = dict.fromkeys(filter(None, (_layer_of(*each) for each in datasets.items())))
            names = {at: str(entries[at]["config"]["name"]) for at in entries if at in groups}
        if not groups:
            raise ValueError("it has no LSTM or GRU layer with weights")
        yield [
            (names.get(at, at), functools.partial(_build, entries.get(at), at, datasets))
            for at in names | groups
        ]


def _entries(entry: Entry, group: str) -> Iterator[tuple[str, Entry]]:
    """Each layer under the path of its weights, which Keras names by class, not by `name`."""
    yield group, entry
    config, seen = entry["config"], Counter[str]()
    if entry["class_name"] == "TimeDistributed":
        yield from _entries(config["layer"], f"{group}/layer")
    layers = config.get("layers") if isinstance(config, dict) else None
    for layer in layers if isinstance(layers, list) else ():
        if isinstance(layer, dict) and "class_name" in layer:
            name = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", layer["class_name"])
            name, count = name.lower(), seen[name.lower()]
            seen[name] += 1
            path = f"{group}/layers/{name}" + (f"_{count}" if count else "")
            yield from _entries(layer, path.lstrip("/"))


def _layer_of(path: str, dataset: Any) -> str | None:
    """The layer's path, if this is the recurrent kernel of a cell with three or four gates."""
    match, shape = _RECURRENT_KERNEL.fullmatch(path), dataset.shape
    is_gated = len(shape) == 2 and shape[1] in (3 * shape[0], 4 * shape[0])
    return match["layer"] if match and is_gated else None


def _build(entry: Entry | None, group: str, datasets: Datasets) -> Loaded:
    if entry is None:
        raise ValueError(
            "the file does not record its activations and other options, since it is inside a "
            "subclassed model or layer; save it in a Sequential or Functional model"
        )
    try:
        sides = _directions(entry, group)
        cell, *others = [_cell(side) for side in sides.values()]
        backwards = [side["config"]["go_backwards"] for side in sides.values()]
    except KeyError as error:
        raise ValueError(f"its config does not record {error}") from None
    if others and others != [cell]:
        raise ValueError(f"its directions differ: {cell} and {others[0]}")
    if others and backwards != [False, True]:
        raise unsupported("go_backwards", backwards, "a forward layer, then a backward one")
    weights = {
        name + end: array
        for end, at in zip(("_l0", "_l0_reverse"), sides, strict=False)
        for name, array in _weights(cell, f"{at}/cell/vars", datasets).items()
    }
    options = {"batch_first": True, "reverse": backwards[0]}
    if cell.kind == "GRU":
        options["reset_after"] = cell.reset_after
    return LAYERS[cell.kind].from_state_dict(weights, **options)


def _class_of(entry: Entry) -> str:
    """A user's class keeps its module, so that it is never taken for one of Keras's."""
    module, name = str(entry["module"]), str(entry["class_name"])
    return name if module.partition(".")[0] == "keras" else f"{module}.{name}"


def _directions(entry: Entry, group: str) -> dict[str, Entry]:
    config = entry["config"]
    if _class_of(entry) != "Bidirectional":
        return {group: entry}
    if config["merge_mode"] not in ("concat", None):
        raise unsupported("merge_mode", config["merge_mode"], "'concat'")
    return {
        f"{group}/forward_layer": config["layer"],
        f"{group}/backward_layer": config["backward_layer"],
    }


def _cell(entry: Entry) -> _Cell:
    entry = entry["config"]["cell"] if _class_of(entry) == "RNN" else entry
    kind, config = _class_of(entry).removesuffix("Cell"), entry["config"]
    if kind not in LAYERS:
        raise unsupported("class", _class_of(entry), "Keras's own LSTM and GRU")
    for name, usual in _ACTIVATIONS.items():
        if config[name] != usual:
            raise unsupported(name, config[name], repr(usual))
    return _Cell(kind, config["units"], config["use_bias"], kind == "GRU" and config["reset_after"])


def _weights(cell: _Cell, group: str, datasets: Datasets) -> dict[str, np.ndarray]:
    paths = [path for path in datasets if path.rpartition("/")[0] == group]
    expected = [f"{group}/{n}" for n in range(3 if cell.use_bias else 2)]
    if paths != expected:
        raise ValueError(f"use_bias = {cell.use_bias} calls for {expected}, but it has {paths}")
    kernel, recurrent, *bias = (_read(datasets[path], path) for path in paths)
    if not isinstance(cell.units, int) or cell.units != len(recurrent):
        raise ValueError(f"units = {cell.units!r}, but its weights have {len(recurrent)}")
    columns = len(_GATES[cell.kind]) * cell.units
    named = {
        "weight_ih": as_weight(kernel, "kernel", (*kernel.shape[:1], columns)).T,
        "weight_hh": as_weight(recurrent, "recurrent_kernel", (cell.units, columns)).T,
    }
    if bias and cell.reset_after:
        named["bias_ih"], named["bias_hh"] = as_weight(bias[0], "bias", (2, columns))
    elif bias:
        named["bias_ih"] = as_weight(bias[0], "bias", (columns,))
        named["bias_hh"] = np.zeros_like(bias[0])
    orders = _GATES[cell.kind], OUR_GATES[cell.kind]
    return {name: reordered(array, *orders) for name, array in named.items()}


def _read(dataset: Any, path: str) -> np.ndarray:
    stored = 0 if dataset.external else dataset.id.get_storage_size()
    check_stored(path, dataset.shape, dataset.dtype.itemsize, stored)
    with decoding(path):
        array = np.asarray(dataset)
        if dataset.attrs.get("dtype") == "bfloat16":  # opaque to HDF5: a float32's upper half
            return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return array
