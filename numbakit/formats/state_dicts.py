"""Finding the layers among tensors that have PyTorch's keys, whatever file they are in."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np

from numbakit.formats.reading import LAYERS, OUR_GATES, Found, Loaded, as_weight

Read = Callable[[str], np.ndarray]
Keys = dict[str, str]  # a layer's keys in the file, by their names in the layer

_KEY = re.compile(
    r"(?P<prefix>.*?)(parametrizations\.)?"
    r"(?P<name>(weight|bias)_(ih|hh|hr|ch)(_l\d+(_reverse)?)?)"
    r"(_orig|_raw|_[gv]|\.original\d*)?"  # what pruning, weight drop and weight norms store
)
# The names that variants of a layer give to their extra parts.
_EXTRA_PART = re.compile(
    r"(weight|bias)_|_l\d|norm|peep|lora|mask|scale|init|zoneout|parametrizations"
    r"|(^|_)(ih|hh|ln\w*|[hc]_?0|alpha|beta|gamma)($|_)",
    re.IGNORECASE,
)
_SHARD = re.compile(r"\d[-_]?of[-_]?(?!0*1(?!\d))\d|shard[-_.]?\d", re.IGNORECASE)
_KEYS_SHOWN = 5


def check_not_a_shard(path: Path) -> None:
    """Only its name tells: what is left of a layer that was cut is a valid, smaller layer."""
    if _SHARD.search(path.name) or _SHARD.search(path.resolve().name):
        raise ValueError(
            "it is named as one shard of several, and may hold only part of a layer; merge the "
            "shards' tensors into one file, or rename it if it is whole"
        )


def is_layer_key(key: str) -> bool:
    return bool(_KEY.fullmatch(key))


def layers_among(keys: Collection[str], read: Read, **options: Any) -> Found:
    """`read` gives a key's tensor. It is not asked for the rest of the model."""
    modules = _modules(keys)
    found: Found = [
        (prefix.removesuffix("."), functools.partial(_build, prefix, modules, keys, read, options))
        for prefix, names in modules.items()
        if "activation" in options or not _is_plain_rnn(names, read)  # which its keys do not tell
    ]
    if modules and not found:
        raise ValueError(f"it has no LSTM or GRU, only plain RNNs under {list(modules)}")
    if not found:
        raise ValueError(
            "it has no LSTM or GRU: no key ends in 'weight_ih_l0' or 'weight_ih' "
            f"(the first of its {len(keys)} keys are {list(keys)[:_KEYS_SHOWN]})"
        )
    return found


def _modules(keys: Collection[str]) -> dict[str, Keys]:
    """By their prefixes."""
    modules: dict[str, Keys] = defaultdict(dict)
    for key in keys:
        if match := _KEY.fullmatch(key):
            prefix, name = match["prefix"], match["name"]
            # Beside a key with a suffix, the plain one is a leftover of the last training step.
            if key != prefix + name or name not in modules[prefix]:
                modules[prefix][name] = key
    for prefix, names in list(modules.items()):
        if all(key.endswith("_raw") for key in names.values()):
            _hand_down(prefix, modules)
    return {
        prefix: names
        for prefix, names in modules.items()
        if any(name.startswith(("weight_ih", "weight_hh")) for name in names)
    }


def _hand_down(wrapper: str, modules: dict[str, Keys]) -> None:
    """fastai's weight drop keeps the raw weights in a module that wraps the layer."""
    inside = [at for at in modules if re.fullmatch(rf"{re.escape(wrapper)}[^.]+\.", at)]
    if len(inside) > 1:
        raise ValueError(f"{list(modules[wrapper].values())} could belong to any of {inside}")
    if inside:
        modules[inside[0]] |= modules.pop(wrapper)


def _is_plain_rnn(names: Keys, read: Read) -> bool:
    """`torch.nn.RNN` has the same keys, but one gate."""
    key = names.get("weight_hh_l0", names.get("weight_hh"))
    try:
        shape = read(key).shape if key else ()
    except ValueError:  # it is reported if this layer is the one asked for
        return False
    return len(shape) == 2 and shape[0] == shape[1]


def _check_understood(prefix: str, modules: dict[str, Keys], keys: Collection[str]) -> None:
    names = modules[prefix]
    for name, key in names.items():
        if key != prefix + name and not key.endswith("_raw"):
            raise ValueError(
                f"{name} is pruned or reparametrised, as {key}; make that permanent before saving"
            )
    inner = tuple(at for at in modules if at.startswith(prefix) and at != prefix)
    rest = [key for key in keys if key.startswith(prefix) and not key.startswith(inner)]
    unknown = [key for key in rest if not is_layer_key(key)]
    if not prefix.endswith(".") and "weight_ih" not in names:
        # With no module of its own, the layer lies among the rest of the model.
        unknown = [key for key in unknown if _EXTRA_PART.search(key[len(prefix) :].split(".")[0])]
    if unknown:
        raise ValueError(
            f"it also has {unknown[:_KEYS_SHOWN]}, which no standard layer has; if they do not "
            "change what it computes, pass its other tensors to from_state_dict"
        )


def _build(
    prefix: str,
    modules: dict[str, Keys],
    keys: Collection[str],
    read: Read,
    options: dict[str, Any],
) -> Loaded:
    _check_understood(prefix, modules, keys)
    arrays = {name: as_weight(read(key), key) for name, key in modules[prefix].items()}
    end = "" if "weight_hh" in arrays or "weight_ih" in arrays else "_l0"
    if missing := [name + end for name in ("weight_ih", "weight_hh") if name + end not in arrays]:
        raise ValueError(f"it lacks {missing}")
    shape = arrays[f"weight_hh{end}"].shape
    cells = arrays.get(f"weight_hr{end}", arrays[f"weight_hh{end}"]).shape[1:]
    for kind in map(LAYERS.__getitem__, LAYERS if "activation" in options else OUR_GATES):
        if len(cells) == 1 and shape[:1] == (kind._options_type.gates * cells[0],):
            return kind.from_state_dict(arrays, **options)
    raise ValueError(f"weight_hh{end} has shape {shape}, which fits neither an LSTM nor a GRU")
