"""Weights that each layer lists by name, as in `.h5` files, moved to the paths of Keras 3."""

import itertools
import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from numbakit.formats.keras_config import Place, kind_of
from numbakit.formats.keras_weights import (
    Datasets,
    Weights,
    attribute,
    datasets_among,
    nodes_in,
    read,
)

Listed = dict[str, Any]  # datasets by their weights' names, such as "gru/gru_cell/kernel:0"

# A graph makes a scope unique by a number: a layer "gru" that is built twice has "gru_1/kernel".
_NUMBERS = r"(_\d+)*"


def weights_in(h5py: Any, root: Any, model: Place | None) -> Weights:
    stored = datasets_among(h5py, nodes_in(root))
    names = [*_listed(root, "layer_names"), "top_level_model_weights"]
    places = {  # before Keras 2.2.3, only its position tells a nested Sequential's name
        place.entry["config"].get("name") or names[position]: place
        for position, place in enumerate(model.inner if model else ())
    }
    datasets: Datasets = {}
    leaves: dict[Place, Listed] = {}
    for name in filter(root.__contains__, names):
        listed = {each: stored[f"{name}/{each}"] for each in _listed(root[name], "weight_names")}
        if (place := places.get(name)) is None:
            datasets |= _by_scope(listed, name, group=name)
        elif place.unwrapped.inner:
            owned, rest = _shared_out(listed, list(place.leaves()))
            leaves |= owned
            datasets |= _by_scope(rest, name, group=name)
        else:
            leaves[place] = listed
    for n, (place, listed) in enumerate(leaves.items()):
        if not any(_is_same(place, other, leaves) for other in itertools.islice(leaves, n)):
            datasets |= _by_position(listed, place)
    groups = {path[: at.start()] for path in datasets for at in re.finditer("/", path)}
    return Weights(datasets, dict.fromkeys(groups), is_ordered=True)


def text_of(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _listed(group: Any, name: str) -> list[str]:
    """A long list is cut into the attributes name0, name1 and so on."""
    numbered = (f"{name}{n}" for n in itertools.count())
    parts = (
        [name] if name in group.attrs else itertools.takewhile(group.attrs.__contains__, numbered)
    )
    return [text_of(item) for part in parts for item in attribute(group, part)]


def _shared_out(listed: Listed, leaves: list[Place]) -> tuple[dict[Place, Listed], Listed]:
    """A nested model has one list, with its trainable weights first. Their scopes tell whose."""
    leaves = sorted(leaves, key=lambda place: not place.entry["config"].get("trainable", True))
    attempts = [_owners(listed, leaves, numbers) for numbers in ("", _NUMBERS)]
    owners = max(attempts, key=len)
    owned = defaultdict[Place, Listed](dict)
    for name, place in owners.items():
        owned[place][name] = listed[name]
    return owned, {name: dataset for name, dataset in listed.items() if name not in owners}


def _owners(listed: Listed, leaves: list[Place], numbers: str) -> dict[str, Place]:
    """Each scope goes to the first layer that it is named after, and that has no other."""
    scopes: dict[Place, str] = {}
    owners = {}
    for name in listed:
        for place in leaves:
            scope = re.match(rf"(.*?/)??{re.escape(place.name)}{numbers}/", name)
            if place.unwrapped.entry["class_name"] == "Normalization":  # `adapt` gives no scope
                scope = scope or re.match(r"(?=(mean|variance|count)(:0)?$)", name)
            if scope and scopes.setdefault(place, scope[0]) == scope[0]:
                owners[name] = place
                break
    return owners


def _is_same(place: Place, other: Place, leaves: dict[Place, Listed]) -> bool:
    """A layer that several models share is stored in each."""
    ours, theirs = leaves[place], leaves[other]
    if place.entry["config"] != other.entry["config"] or ours.keys() != theirs.keys():
        return False
    return all(np.array_equal(read(ours[name]), read(theirs[name])) for name in ours)


def _by_position(listed: Listed, place: Place) -> Datasets:
    """As Keras itself reads a recurrent layer, whatever its weights are called."""
    layer = place.unwrapped
    if not kind_of(layer.entry):
        return _by_scope(listed, place.name, layer.group)
    is_bidirectional = layer.entry["class_name"] == "Bidirectional"
    sides = ["/forward_layer", "/backward_layer"] if is_bidirectional else [""]
    datasets, count = list(listed.values()), -(-len(listed) // len(sides))
    return {
        f"{layer.group}{sides[n // count]}/cell/vars/{n % count}": dataset
        for n, dataset in enumerate(datasets)
    }


def _by_scope(listed: Listed, layer: str, group: str) -> Datasets:
    """For a layer whose config does not say what it holds."""
    parts = {}
    for name in listed:
        scope = "/" + name.rpartition("/")[0]
        scope = re.sub(rf"^.*?/{re.escape(layer)}{_NUMBERS}(?=/|$)", "", scope)
        scope = re.sub(rf"(/\w*cells?{_NUMBERS})+$", "", scope)
        parts[name] = re.sub(r"/(for|back)ward_[^/]*$", r"/\1ward_layer", scope).rstrip("/")
    cells = {parts[name] for name in listed if "recurrent_kernel" in name.rpartition("/")[2]}
    datasets, counts = {}, Counter[str]()
    for name, part in parts.items():
        datasets[f"{group}{part}{'/cell' * (part in cells)}/vars/{counts[part]}"] = listed[name]
        counts[part] += 1
    return datasets
