"""Keras's files: a model's config in JSON, if they have one, and its weights in HDF5."""

import contextlib
import functools
import io
import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from numbakit.core.extras import require
from numbakit.formats import keras_cells, keras_lists, keras_paths, reading, unread
from numbakit.formats.keras_calls import check_calls
from numbakit.formats.keras_cells import GATES, WHOLE, cell_entry
from numbakit.formats.keras_config import Entry, Place, class_of, kind_of, snake_case
from numbakit.formats.keras_lists import text_of
from numbakit.formats.keras_weights import Weights, attribute, gates_of, read
from numbakit.formats.reading import Contents, Found, Loaded, Options, decoding

_DROPOUTS = "dropout", "recurrent_dropout"


class File(NamedTuple):
    model: Place | None  # a file of weights alone has none
    release: tuple[int, ...]  # of the Keras that wrote it
    weights: Weights
    backend: str = ""  # which only an .h5 file records

    @property
    def version(self) -> int:
        return self.release[0]


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Contents]:
    with file_at(path) as file:
        yield Contents(lambda: _layers(file), lambda: _arrays(file))


@contextlib.contextmanager
def file_at(path: Path) -> Iterator[File]:
    unread.check_not_keras_shard(path)
    h5py = require("h5py", extra="keras")
    with path.open("rb") as stream, contextlib.ExitStack() as stack:
        with decoding():
            # The suffix does not tell: Keras 2 wrote HDF5 under the name .keras too.
            is_archive = stream.read(2) == b"PK"
            hdf5, config, version = (_unzipped if is_archive else _with_attributes)(h5py, stream)
            stack.enter_context(hdf5)
        yield _file_of(h5py, hdf5, config, version)


def _unzipped(h5py: Any, stream: Any) -> tuple[Any, Any, str]:
    archive = zipfile.ZipFile(stream)
    version = str(json.loads(archive.read("metadata.json"))["keras_version"])
    config = json.loads(archive.read("config.json"))
    return h5py.File(io.BytesIO(archive.read("model.weights.h5"))), config, version


def _with_attributes(h5py: Any, stream: Any) -> tuple[Any, Any, str]:
    hdf5 = h5py.File(stream)
    config = json.loads(attribute(hdf5, "model_config", "null"))
    return hdf5, config, text_of(attribute(hdf5, "keras_version", "1" if config else "3"))


def _file_of(h5py: Any, hdf5: Any, config: Any, version: str) -> File:
    if (major := version.partition(".")[0]) not in ("2", "3"):
        way = "load it in Keras 2.2 and save it again" if major == "1" else "upgrade numbakit"
        raise ValueError(f"it is from Keras {version}, not from Keras 2 or 3; {way}")
    with decoding():
        model = Place(config) if config else None
        release = tuple(map(int, re.findall(r"\d+", version)[:3]))
        root = hdf5.get("model_weights", hdf5)
        if any(name.startswith("layer_names") for name in root.attrs):
            backend = text_of(attribute(root, "backend", ""))
            return File(model, release, keras_lists.weights_in(h5py, root, model), backend)
        weights = keras_paths.weights_in(h5py, hdf5)
        if model and major == "2":
            keras_paths.renumber_as_in_keras_2(model, weights)
        return File(model, release, weights)


def _arrays(file: File) -> reading.Arrays:
    with decoding():
        datasets = file.weights.by_key(file.model)
    if not datasets:
        raise ValueError("it has no weights in a layout of Keras's")
    return {key: functools.partial(read, dataset) for key, dataset in datasets.items()}


def _layers(file: File) -> list[Found]:
    with decoding():
        found = list(_found(file))
    if not found:
        whole = f"; {WHOLE}" if file.model else ""
        raise reading.no_layer(f"LSTM or GRU layer with weights, nor a SimpleRNN{whole}")
    return found


def _found(file: File) -> Iterator[Found]:
    """Keras saves a shared layer or cell only at the first place where it meets it."""
    weights, cells = file.weights, defaultdict[str, list[str]](list)
    for match in weights.kernels:
        cells[match["layer"]].append(match["cell"])
    places = file.model.walk() if file.model and weights.datasets else ()
    layers = [place for place in places if place.group in cells or kind_of(place.entry)]
    saved = {place.name for place in layers if place.group in weights.groups}
    repeats = [each for each in layers if each.group not in weights.groups and each.name in saved]
    for place in layers:
        if place not in repeats:
            uses = [place, *(each for each in repeats if each.name == place.name)]
            own = cells.pop(place.group, None)
            is_plain = _are_plain(own, weights) if own else kind_of(place.entry) == "RNN"
            yield Found(place.name, functools.partial(_build_described, uses, file), is_plain)
    for group, own in cells.items():
        build = functools.partial(_build_as_stated, own, weights)
        yield Found(weights.groups.get(group) or group, build, _are_plain(own, weights))


def _are_plain(cells: list[str], weights: Weights) -> bool:
    return all(gates_of(weights.datasets[f"{cell}/vars/1"]) == 1 for cell in cells)


def _build_described(places: list[Place], file: File, stated: Options) -> Loaded:
    first, weights = places[0], file.weights
    try:
        if len(sides := keras_cells.sides_of(first.entry)) > 1:
            keras_cells.check_bidirectional(first.entry, file.version)
        cells = [keras_cells.described_cell(side, file.version) for side in sides.values()]
        reverse = next(iter(sides.values()))["config"]["go_backwards"]
        groups = [
            cell_group(side, first.group + path, cell.kind, cell.units, weights)
            for (path, side), cell in zip(sides.items(), cells, strict=True)
        ]
    except KeyError as error:
        raise ValueError(f"its config does not record {error}") from None
    configs = [cell_entry(side)["config"] for side in sides.values()]
    has_dropout = any(config.get(name) for config in configs for name in _DROPOUTS)
    for place in places:
        check_calls(place, set(weights.by_group), has_dropout)
    datasets = [weights.by_group.get(group, []) for group in groups]
    return keras_cells.layer_of(cells, datasets, stated | {"reverse": reverse})


def cell_group(side: Entry, group: str, kind: str, units: int, weights: Weights) -> str:
    """Where a direction's weights lie. If it shares them, only names and shapes lead there."""
    if f"{group}/cell" in weights.groups:
        return f"{group}/cell"
    if class_of(side).startswith("CuDNN") and group in weights.by_group:  # which has no cell
        return group
    if weights.is_ordered:
        raise ValueError(
            "none of its nested model's weights is named after it; save the model as .keras"
        )
    shape = units, len(GATES[kind]) * units
    fitting = [each["cell"] for each in weights.kernels if weights.datasets[each[0]].shape == shape]
    if group in weights.groups:  # the layer is its own, so the cell is what it shares
        built_in = f"{snake_case(class_of(side))}_cell"
        name = cell_entry(side)["config"]["name"] if class_of(side) == "RNN" else built_in
        owners = [at for at in fitting if weights.may_be_named(at, name)]
    else:
        name = side["config"]["name"]
        owners = [at for at in fitting if weights.may_be_named(at.removesuffix("/cell"), name)]
    if len(owners) != 1:
        raise ValueError(
            f"it has no weights of its own, and the file has {len(owners)} named {name!r} that it "
            "could share; save the model as .h5, which stores shared weights in each layer"
        )
    return str(owners[0])


def _build_as_stated(groups: list[str], weights: Weights, stated: Options) -> Loaded:
    if any("/cells/" in group for group in groups):
        raise reading.unsupported("class", "StackedRNNCells", "one cell to a layer")
    forward_first = sorted(groups, reverse=True)
    datasets = [weights.by_group[group] for group in forward_first]
    cells = [keras_cells.stated_cell(own, stated) for own in datasets]
    return keras_cells.layer_of(cells, datasets, stated)
