"""Finding the layers among tensors that have PyTorch's keys, whatever file they are in."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

from numbakit.formats import reading
from numbakit.formats.reading import OUR_GATES, Arrays, Contents, Found, Loaded, Options

Keys = dict[str, str]  # a layer's keys in the file, by their names in the layer

_KEY = re.compile(
    r"(?P<prefix>.*?)(parametrizations\.)?"
    r"(?P<name>(weight|bias)_(ih|hh|hr|ch)(_l\d+(_reverse)?)?)"
    r"(_orig|_raw|_[gv]|\.original\d*)?"  # what pruning, weight drop and weight norms store
)
# The names that variants of a layer give to their extra parts.
_EXTRA_PART = re.compile(
    r"(weight|bias)_|_l\d|norm|peep|lora|mask|scale|init|zoneout|parametrizations|^numbakit$"
    r"|(^|_)(ih|hh|ln\w*|[hc]_?0|alpha|beta|gamma)($|_)",
    re.IGNORECASE,
)
_SHARD = re.compile(r"\d[-_]?of[-_]?(?!0*1(?!\d))\d|shard[-_.]?\d", re.IGNORECASE)
_KEYS_SHOWN = 5


def contents_of(arrays: Arrays, path: Path) -> Contents:
    def layers() -> list[Found]:
        # Only its name tells: what is left of a layer that was cut is a valid, smaller layer.
        if _SHARD.search(path.name) or _SHARD.search(path.resolve().name):
            raise ValueError(
                "it is named as one shard of several, and may hold only part of a layer; load "
                "their index, such as model.safetensors.index.json, or rename it if it is whole"
            )
        return layers_among(arrays)

    return Contents(layers, lambda: arrays)


def with_tied(arrays: Arrays, metadata: dict[str, Any]) -> Arrays:
    """Tied tensors are stored once, and the metadata has the kept key under each dropped one."""
    tied = {
        dropped: arrays.get(str(kept), functools.partial(_refuse_missing, dropped, kept))
        for dropped, kept in metadata.items()
        if _KEY.fullmatch(dropped) or str(kept) in arrays
    }
    return dict(sorted((tied | arrays).items()))


def _refuse_missing(dropped: str, kept: Any) -> Any:
    raise ValueError(f"{kept} is truncated or missing, and {dropped} is tied to it")


def layers_among(arrays: Arrays) -> list[Found]:
    """The rest of the model is not read."""
    modules = _modules(arrays)
    if not modules:
        raise reading.no_layer(
            "LSTM or GRU, nor a plain RNN: no key ends in 'weight_ih_l0' or 'weight_ih' "
            f"(the first of its {len(arrays)} keys are {list(arrays)[:_KEYS_SHOWN]})"
        )
    return [
        Found(
            name=prefix.removesuffix("."),
            build=functools.partial(_build, prefix, modules, arrays),
            is_plain=_is_plain_rnn(names, arrays),
        )
        for prefix, names in modules.items()
    ]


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


def _is_plain_rnn(names: Keys, arrays: Arrays) -> bool:
    """`torch.nn.RNN` has the same keys, but one gate."""
    key = names.get("weight_hh_l0", names.get("weight_hh"))
    try:
        shape = arrays[key]().shape if key else ()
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
    unknown = [key for key in rest if not _KEY.fullmatch(key)]
    if not prefix.endswith(".") and "weight_ih" not in names:
        # With no module of its own, the layer lies among the rest of the model.
        unknown = [key for key in unknown if _EXTRA_PART.search(key[len(prefix) :].split(".")[0])]
    if unknown:
        raise ValueError(
            f"it also has {unknown[:_KEYS_SHOWN]}, which no standard layer has; if they do not "
            "change what it computes, pass its other tensors from nk.load_arrays to "
            "from_state_dict"
        )


def _build(prefix: str, modules: dict[str, Keys], arrays: Arrays, stated: Options) -> Loaded:
    _check_understood(prefix, modules, arrays)
    weights = {name: reading.as_weight(arrays[key](), key) for name, key in modules[prefix].items()}
    end = "" if "weight_hh" in weights or "weight_ih" in weights else "_l0"
    if missing := [name + end for name in ("weight_ih", "weight_hh") if name + end not in weights]:
        raise ValueError(f"it lacks {missing}")
    shape = weights[f"weight_hh{end}"].shape
    cells = weights.get(f"weight_hr{end}", weights[f"weight_hh{end}"]).shape[1:]
    for kind, gates in OUR_GATES.items():
        if len(cells) == 1 and shape[:1] == (len(gates) * cells[0],):
            if kind == "RNN" and "activation" not in stated:
                raise ValueError(
                    "a state dict does not say whether a plain RNN used tanh or relu; state it, as "
                    f"in nk.load(path, {prefix.removesuffix('.')!r}, activation='tanh')"
                )
            return reading.layer_of(kind, weights, stated)
    raise ValueError(f"weight_hh{end} has shape {shape}, which fits neither an LSTM nor a GRU")
