"""Finding the layers among tensors that have PyTorch's keys, whatever file they are in."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from numbakit.formats.reading import LAYERS, OUR_GATES, Found, Loaded, as_weight

Read = Callable[[str], np.ndarray]

_KEY = re.compile(
    r"(?P<prefix>.*?)(parametrizations\.)?"
    r"(?P<name>(weight|bias)_(ih|hh|hr|ch)(_l\d+(_reverse)?)?)"
    r"(_orig|_raw|_[gv]|\.original\d*)?"  # what pruning and weight norms store in a weight's place
)
_ANCHORS = {"weight_ih", "weight_hh", "weight_ih_l0", "weight_hh_l0"}
_KEYS_SHOWN = 5


def layers_among(keys: Collection[str], read: Read, **options: Any) -> Found:
    """`read` gives a key's tensor. It is not asked for the rest of the model."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        if match := _KEY.fullmatch(key):
            prefix, name = match["prefix"], match["name"]
            if key == prefix + name or name not in modules[prefix]:
                modules[prefix][name] = key
    modules = {prefix: names for prefix, names in modules.items() if names.keys() & _ANCHORS}
    found: Found = [
        (prefix.removesuffix("."), functools.partial(_build, prefix, names, read, options))
        for prefix, names in modules.items()
        if not _is_plain_rnn(names, read)
    ]
    if modules and not found:
        raise ValueError(f"it has no LSTM or GRU, only plain RNNs under {list(modules)}")
    if not found:
        raise ValueError(
            "it has no LSTM or GRU: no key ends in 'weight_ih_l0' or 'weight_ih' "
            f"(the first of its {len(keys)} keys are {list(keys)[:_KEYS_SHOWN]})"
        )
    return found


def _is_plain_rnn(names: dict[str, str], read: Read) -> bool:
    """`torch.nn.RNN` has the same keys, but one gate."""
    key = names.get("weight_hh_l0", names.get("weight_hh"))
    try:
        shape = read(key).shape if key else ()
    except ValueError:  # it is reported if this layer is the one asked for
        return False
    return len(shape) == 2 and shape[0] == shape[1]


def _build(prefix: str, names: dict[str, str], read: Read, options: dict[str, Any]) -> Loaded:
    for name, key in names.items():
        if key != prefix + name:
            raise ValueError(
                f"{name} is pruned or reparametrised, as {key}; make that permanent before saving"
            )
    arrays = {name: as_weight(read(key), key) for name, key in names.items()}
    end = "" if "weight_hh" in arrays or "weight_ih" in arrays else "_l0"
    if missing := [name + end for name in ("weight_ih", "weight_hh") if name + end not in arrays]:
        raise ValueError(f"it lacks {missing}")
    shape = arrays[f"weight_hh{end}"].shape
    cells = arrays.get(f"weight_hr{end}", arrays[f"weight_hh{end}"]).shape[1:]
    for kind, gates in OUR_GATES.items():
        if len(cells) == 1 and shape[:1] == (len(gates) * cells[0],):
            return LAYERS[kind].from_state_dict(arrays, **options)
    raise ValueError(f"weight_hh{end} has shape {shape}, which fits neither an LSTM nor a GRU")
