"""Keras 3's archives: the layers' options in JSON, and their weights in HDF5."""

import contextlib
import functools
import io
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from numbakit.core.extras import require
from numbakit.formats import reading
from numbakit.formats.keras_calls import Entry, Place, check_calls, class_of
from numbakit.formats.reading import LAYERS, OUR_GATES, Found, Loaded, decoding

Datasets = dict[str, Any]  # by their paths in the HDF5 file

_GATES = {"LSTM": "ifco", "GRU": "zrn"}
_ACTIVATIONS = {"activation": "tanh", "recurrent_activation": "sigmoid"}
_RECURRENT_KERNEL = re.compile(
    r"(?P<cell>(?P<layer>.*?)(/(for|back)ward_layer)?/cell(/cells/\w+)?)/vars/1"
)
_DROPOUTS = "dropout", "recurrent_dropout"
_KNOWN_OPTION = re.compile(
    # Those that are read here,
    r"units|use_bias|reset_after|go_backwards|(recurrent_)?(activation|dropout)"
    r"|cell|layer|backward_layer|merge_mode"
    # those that choose what a call returns or how it is run,
    r"|name|dtype|return_(sequences|state)|stateful|zero_output_for_mask|unroll|use_cudnn"
    r"|implementation|autocast|input_(shape|dim|length)|batch_input_shape"
    # and those that act only in training.
    r"|trainable|seed|unit_forget_bias|\w+_(initializer|regularizer|constraint)"
)


class _Cell(NamedTuple):
    """What a direction's config says."""

    kind: str
    units: int
    use_bias: bool
    reset_after: bool


class _File:
    """The HDF5 file."""

    def __init__(self, h5py: Any, file: Any) -> None:
        paths: list[str] = []
        file.visit(paths.append)  # which follows no link to another file
        self.groups = {at: file[at] for at in paths if isinstance(file[at], h5py.Group)}
        self.datasets = {at: file[at] for at in paths if isinstance(file[at], h5py.Dataset)}
        self.weighted = {at.rpartition("/vars/")[0] for at in self.datasets}
        self.kernels = [
            match
            for at, dataset in self.datasets.items()
            if (match := _RECURRENT_KERNEL.fullmatch(at)) and _is_gated(dataset.shape)
        ]

    def may_be_named(self, group: str, name: str) -> bool:
        """Early versions of Keras 3 record no names here."""
        return bool(self.groups[f"{group}/vars"].attrs.get("name", name) == name)


@contextlib.contextmanager
def layers_in(path: Path) -> Iterator[Found]:
    h5py = require("h5py", extra="keras")
    with decoding(), zipfile.ZipFile(path) as archive:
        version = str(json.loads(archive.read("metadata.json"))["keras_version"])
        places = list(Place(json.loads(archive.read("config.json")), "").walk())
        weights = h5py.File(io.BytesIO(archive.read("model.weights.h5")))
    with weights:
        if not version.startswith("3."):
            raise ValueError(f"it is from Keras {version}; load and save it with Keras 3")
        with decoding():
            found = _layers(places, _File(h5py, weights))
        if not found:
            raise ValueError("it has no LSTM or GRU layer with weights")
        yield found


def _is_gated(shape: tuple[int, ...]) -> bool:
    """Whether a recurrent kernel has three or four gates."""
    return len(shape) == 2 and shape[1] in (3 * shape[0], 4 * shape[0])


def _layers(places: list[Place], file: _File) -> Found:
    """Keras saves a shared layer or cell only at the first place where it meets it."""
    groups = dict.fromkeys(match["layer"] for match in file.kernels)
    layers = [each for each in places if each.group in groups or (groups and _is_ours(each.entry))]
    saved = {place.name for place in layers if place.group in file.groups}
    repeats = [each for each in layers if each.group not in file.groups and each.name in saved]
    found: Found = []
    for place in layers:
        if place not in repeats:
            uses = [place, *(each for each in repeats if each.name == place.name)]
            found.append((place.name, functools.partial(_build, uses, file)))
        groups.pop(place.group, None)
    return found + [(group, _refuse_unrecorded) for group in groups]


def _is_ours(entry: Entry) -> bool:
    if entry["class_name"] in ("Bidirectional", "RNN"):
        inner = entry["config"].get("layer") or entry["config"].get("cell")
        return isinstance(inner, dict) and "class_name" in inner and _is_ours(inner)
    return entry["class_name"].removesuffix("Cell") in LAYERS


def _refuse_unrecorded() -> NoReturn:
    raise ValueError(
        "the file does not record its activations and other options, since it is inside a "
        "subclassed model or layer; save it in a Sequential or Functional model"
    )


def _build(places: list[Place], file: _File) -> Loaded:
    try:
        sides = _directions(places[0].entry, places[0].group)
        cell, *others = [_cell(side) for side in sides.values()]
        backwards = [side["config"]["go_backwards"] for side in sides.values()]
        groups = [_cell_group(side, group, cell, file) for group, side in sides.items()]
    except KeyError as error:
        raise ValueError(f"its config does not record {error}") from None
    if others and others != [cell]:
        raise ValueError(f"its directions differ: {cell} and {others[0]}")
    if others and backwards != [False, True]:
        raise reading.unsupported("go_backwards", backwards, "a forward layer, then a backward one")
    configs = [_cell_entry(side)["config"] for side in sides.values()]
    has_dropout = any(config.get(name) for config in configs for name in _DROPOUTS)
    for place in places:
        check_calls(place, file.weighted, has_dropout)
    weights = {
        name + end: array
        for end, at in zip(("_l0", "_l0_reverse"), groups, strict=False)
        for name, array in _weights(cell, f"{at}/vars", file.datasets).items()
    }
    options = {"batch_first": True, "reverse": backwards[0]}
    if cell.kind == "GRU":
        options["reset_after"] = cell.reset_after
    return LAYERS[cell.kind].from_state_dict(weights, **options)


def _cell_group(side: Entry, group: str, cell: _Cell, file: _File) -> str:
    """Where a direction's weights lie. If it shares them, only names and shapes lead there."""
    if f"{group}/cell" in file.groups:
        return f"{group}/cell"
    shape = cell.units, len(_GATES[cell.kind]) * cell.units
    fitting = [match["cell"] for match in file.kernels if file.datasets[match[0]].shape == shape]
    if group in file.groups:  # the layer is its own, so the cell is what it shares
        built_in = f"{cell.kind.lower()}_cell"
        name = _cell_entry(side)["config"]["name"] if class_of(side) == "RNN" else built_in
        owners = [at for at in fitting if file.may_be_named(at, name)]
    else:
        name = side["config"]["name"]
        owners = [at for at in fitting if file.may_be_named(at.removesuffix("/cell"), name)]
    if len(owners) != 1:
        raise ValueError(
            f"it has no weights of its own, and the file has {len(owners)} named {name!r} that it "
            "could share; give the shared cell or layer a name of its own"
        )
    return str(owners[0])


def _check_known(entry: Entry) -> None:
    for name, value in entry["config"].items():
        is_off = value is None or (name == "time_major" and not value)
        if not is_off and not _KNOWN_OPTION.fullmatch(name):
            raise ValueError(f"its config has {name} = {value!r}, which numbakit does not know")


def _directions(entry: Entry, group: str) -> dict[str, Entry]:
    config = entry["config"]
    if class_of(entry) != "Bidirectional":
        return {group: entry}
    _check_known(entry)
    if config["merge_mode"] not in ("concat", None):
        raise reading.unsupported("merge_mode", config["merge_mode"], "'concat'")
    return {
        f"{group}/forward_layer": config["layer"],
        f"{group}/backward_layer": config["backward_layer"],
    }


def _cell_entry(side: Entry) -> Entry:
    return side["config"]["cell"] if class_of(side) == "RNN" else side


def _cell(side: Entry) -> _Cell:
    entry = _cell_entry(side)
    kind, config = class_of(entry).removesuffix("Cell"), entry["config"]
    if kind not in LAYERS:
        raise reading.unsupported("class", class_of(entry), "Keras's own LSTM and GRU")
    for name, usual in _ACTIVATIONS.items():
        if config[name] != usual:
            raise reading.unsupported(name, config[name], repr(usual))
    cell = _Cell(kind, config["units"], config["use_bias"], kind == "GRU" and config["reset_after"])
    _check_known(side)
    _check_known(entry)
    return cell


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
        "weight_ih": reading.as_weight(kernel, "kernel", (*kernel.shape[:1], columns)).T,
        "weight_hh": reading.as_weight(recurrent, "recurrent_kernel", (cell.units, columns)).T,
    }
    if bias and cell.reset_after:
        named["bias_ih"], named["bias_hh"] = reading.as_weight(bias[0], "bias", (2, columns))
    elif bias:
        named["bias_ih"] = reading.as_weight(bias[0], "bias", (columns,))
        named["bias_hh"] = np.zeros_like(bias[0])
    orders = _GATES[cell.kind], OUR_GATES[cell.kind]
    return {name: reading.reordered(array, *orders) for name, array in named.items()}


def _read(dataset: Any, path: str) -> np.ndarray:
    stored = 0 if dataset.external else dataset.id.get_storage_size()
    reading.check_stored(path, dataset.shape, dataset.dtype.itemsize, stored)
    with decoding(path):
        array = np.asarray(dataset)
        if dataset.attrs.get("dtype") == "bfloat16":  # opaque to HDF5: a float32's upper half
            return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return array
