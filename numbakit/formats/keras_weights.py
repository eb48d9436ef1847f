"""A Keras file's weights, under the paths that Keras 3 gives them, whichever Keras wrote it."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbakit.core.lazy import lazy
from numbakit.formats import reading
from numbakit.formats.keras_config import Place
from numbakit.formats.reading import decoding

Datasets = dict[str, Any]  # by paths like "layers/gru/cell/vars/0"

_CELL = r"(/(for|back)ward_layer)?/cell(/cells/\w+)?"
_RECURRENT_KERNEL = re.compile(rf"(?P<cell>(?P<layer>.*?){_CELL})/vars/1")
_WEIGHT = re.compile(rf"(?P<layer>.*?)({_CELL})?(^|/)vars/[^/]+")
_OF_TRAINING = re.compile(r"(^|/)_?(optimizer|\w*metrics|compiled?_loss|loss_tracker)/")
# The order of get_weights(), which the paths' alphabetical one is not.
_SUBLAYERS = (
    *("forward_layer", "backward_layer"),
    *("query_dense", "key_dense", "value_dense", "output_dense"),
)
_MOST_DEFLATION = 1032  # gzip's best ratio


@dataclass
class Weights:
    datasets: Datasets
    groups: dict[str, str | None]  # of every saved layer or cell, with its name if that is recorded
    is_ordered: bool  # whether each layer's datasets are in the order of its get_weights()

    @lazy
    def kernels(self) -> list[re.Match[str]]:
        """The paths of the recurrent kernels."""
        return [
            match
            for path, dataset in self.datasets.items()
            if (match := _RECURRENT_KERNEL.fullmatch(path)) and gates_of(dataset) in (1, 3, 4)
        ]

    @lazy
    def by_group(self) -> dict[str, list[Any]]:
        """The datasets that lie directly in each layer or cell."""
        groups = defaultdict(list)
        for path, dataset in self.datasets.items():
            groups[path.rpartition("vars/")[0].rstrip("/")].append(dataset)
        return dict(groups)

    def may_be_named(self, group: str, name: str) -> bool:
        return self.groups.get(group) in (None, name)

    def by_key(self, model: Place | None) -> Datasets:
        """By their layers' names and their positions, as in "head.0"."""
        described = {place.group: place.name for place in model.leaves()} if model else {}
        layers = defaultdict[str, Datasets](dict)
        for path, dataset in self.datasets.items():
            if (match := _WEIGHT.fullmatch(path)) and not _OF_TRAINING.search(path):
                around = (group for group in described if path.startswith(f"{group}/"))
                group = next(around, match["layer"])
                layers[group][path[len(group) :].lstrip("/")] = dataset
        groups = [group for group in described | dict(layers) if group in layers]
        names = (described.get(group) or self.groups.get(group) or group for group in groups)
        return {
            f"{name}.{position}": dataset
            for group, name in zip(groups, reading.numbered(names), strict=True)
            for position, dataset in self._by_position(layers[group]).items()
        }

    def _by_position(self, datasets: Datasets) -> dict[Any, Any]:
        """Where the file does not show the order of a layer's sublayers, their paths stand in."""
        if self.is_ordered:
            return dict(enumerate(datasets.values()))
        parts = {path.rpartition("vars/")[0] for path in datasets} - {""}
        if len(parts) > 1 and len({_rank(part) for part in parts} - {len(_SUBLAYERS)}) < len(parts):
            return {path.replace("vars/", "").replace("/", "."): d for path, d in datasets.items()}
        return dict(enumerate(datasets[path] for path in sorted(datasets, key=_rank)))


def _rank(path: str) -> int:
    """A layer's own weights come first."""
    if path.startswith("vars/"):
        return -1
    return next((n for n, name in enumerate(_SUBLAYERS) if name in path), len(_SUBLAYERS))


def gates_of(kernel: Any) -> float:
    """Of a recurrent kernel, or 0 if it cannot be one."""
    shape: Any = kernel.shape or ()
    return float(shape[1] / shape[0]) if len(shape) == 2 and shape[0] else 0


def nodes_in(file: Any) -> dict[str, Any]:
    """The groups and datasets, by their paths."""
    nodes: dict[str, Any] = {}
    file.visititems(nodes.__setitem__)  # which follows no link to another file
    return nodes


def datasets_among(h5py: Any, nodes: dict[str, Any]) -> Datasets:
    return {path: node for path, node in nodes.items() if isinstance(node, h5py.Dataset)}


def attribute(node: Any, name: str, default: Any = None) -> Any:
    if name not in node.attrs:
        return default
    _check_readable(node.attrs.get_id(name).dtype)
    return node.attrs[name]


def _check_readable(dtype: Any) -> None:
    """h5py can crash on what a damaged type of text turns into."""
    if dtype.hasobject and (dtype.metadata or {}).get("vlen") not in (str, bytes):
        raise ValueError("its items are neither numbers nor text")


def read(dataset: Any) -> np.ndarray:
    with decoding("a dataset"):
        _check_readable(dataset.dtype)
        path, shape, itemsize = dataset.name, tuple(dataset.shape), dataset.dtype.itemsize
        stored = 0 if dataset.external else dataset.id.get_storage_size()
        stored = min(stored, dataset.file.id.get_filesize())
        stored *= _MOST_DEFLATION if dataset.compression else 1
    reading.check_stored(path, shape, itemsize, stored)
    with decoding(path):
        array = np.asarray(dataset)
        if attribute(dataset, "dtype") == "bfloat16":  # opaque to HDF5: a float32's upper half
            return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return array
