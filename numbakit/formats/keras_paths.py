"""Weights that lie under a path of attributes and class names: `.keras` and `.weights.h5`."""

import re
from collections import defaultdict
from pathlib import PurePosixPath
from typing import Any

from numbakit.formats.keras_config import Place
from numbakit.formats.keras_weights import Weights, attribute, datasets_among, nodes_in


def weights_in(h5py: Any, file: Any) -> Weights:
    nodes = {_as_in_keras_3(path): node for path, node in nodes_in(file).items()}
    groups: dict[str, str | None] = {}
    for path, node in nodes.items():
        group, _, last = path.rpartition("/")
        if last == "vars":
            name = attribute(node, "name")  # Keras 2 and early versions of 3 record none
            groups[group] = name and str(name)
    datasets = datasets_among(h5py, nodes)
    around = {str(parent): None for path in datasets for parent in PurePosixPath(path).parents}
    ordered = {path: datasets[path] for path in sorted(datasets, key=_by_numbers)}
    return Weights(ordered, around | groups, is_ordered=False)


def _as_in_keras_3(path: str) -> str:
    return path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")


def _by_numbers(path: str) -> list[Any]:
    """So that 10 follows 9."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", path))]


def renumber_as_in_keras_2(model: Place, weights: Weights) -> None:
    """Its versions number a class's layers in several ways, but all in the model's order."""
    met, repeats = [], set()
    for place in model.walk():
        if place.entry["config"] in met:
            repeats.add(place)
        met.append(place.entry["config"])
    for outer in model.walk():
        by_class = defaultdict(list)
        for place in outer.inner if outer.unwrapped is outer else ():
            by_class[re.sub(r"_\d+$", "", place.path)].append(place)
        for path, places in by_class.items():
            start = f"{outer.group}/".lstrip("/")
            pattern = re.compile(re.escape(start + path) + r"(_\d+)?")
            saved = sorted(filter(pattern.fullmatch, weights.groups), key=_by_numbers)
            owners = (
                places if len(saved) == len(places) else [p for p in places if p not in repeats]
            )
            paths = dict(zip(owners, saved, strict=True)) if len(saved) == len(owners) else {}
            for place in places:
                place.path = paths.get(place, "not saved here").removeprefix(start)
