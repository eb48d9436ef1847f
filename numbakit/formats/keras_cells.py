"""A Keras layer's options and weights, as ours."""

import re
from typing import Any, NamedTuple

import numpy as np

from numbakit.cells.equations import ACTIVATIONS
from numbakit.formats import reading
from numbakit.formats.keras_config import INERT_OPTION, KINDS, Entry, class_of
from numbakit.formats.keras_weights import gates_of, read
from numbakit.formats.reading import OUR_GATES, Loaded, Options

GATES = {"LSTM": "ifco", "GRU": "zrn", "RNN": "h"}
_THEIR_ACTIVATIONS = [name for name in ACTIVATIONS if name != "legacy_hard_sigmoid"]
_FRAMEWORKS = "keras", "tf_keras", "tensorflow"
_CUDNN: Options = {"activation": "tanh", "recurrent_activation": "sigmoid"}
_CUDNN |= {"use_bias": True, "reset_after": True}
_KNOWN_OPTION = re.compile(
    # Those that are read here, and those that choose what a call returns.
    r"units|use_bias|reset_after|go_backwards|(recurrent_)?activation|cell|layer|backward_layer"
    r"|merge_mode|return_(sequences|state)|stateful|zero_output_for_mask|" + INERT_OPTION.pattern
)
WHOLE = "nk.load_model runs a whole model"


class Cell(NamedTuple):
    """One direction."""

    kind: str
    units: int
    use_bias: bool
    options: Options


def sides_of(entry: Entry) -> dict[str, Entry]:
    """A layer's directions, by their paths inside its group."""
    if class_of(entry) != "Bidirectional":
        return {"": entry}
    forward = entry["config"]["layer"]
    opposite = {"go_backwards": not forward["config"]["go_backwards"]}
    mirrored = forward | {"config": forward["config"] | opposite}
    backward = entry["config"].get("backward_layer") or mirrored  # Keras 2 may leave it implied
    return {"/forward_layer": forward, "/backward_layer": backward}


def check_bidirectional(entry: Entry, version: int) -> None:
    _check_known(entry, version)
    if (mode := entry["config"]["merge_mode"]) not in ("concat", None):
        raise ValueError(
            f"merge_mode = {mode!r} is not supported; save it with 'concat', and merge the two "
            f"halves of the output yourself; {WHOLE}, with every merge_mode"
        )
    flags = [side["config"]["go_backwards"] for side in sides_of(entry).values()]
    if flags != [False, True]:
        raise _only_whole("go_backwards", flags, "a forward layer, then a backward one")


def _only_whole(option: str, value: object, supported: object, which: str = "it") -> ValueError:
    return ValueError(f"{reading.unsupported(option, value, supported)}; {WHOLE}, with {which}")


def cell_entry(side: Entry) -> Entry:
    return side["config"]["cell"] if class_of(side) == "RNN" else side


def cell_config(entry: Entry, version: int) -> dict[str, Any]:
    """With the options that its class or its version implies."""
    name, config = class_of(entry).removesuffix("Cell"), entry["config"]
    if name not in KINDS:
        raise reading.unsupported("class", class_of(entry), "Keras's own LSTM, GRU and SimpleRNN")
    if name.startswith("CuDNN"):
        return dict(config | _CUDNN)
    return {"reset_after": False} | config if version == 2 else config  # as before Keras 2.1.5


def described_cell(side: Entry, version: int) -> Cell:
    config = cell_config(entry := cell_entry(side), version)
    kind = KINDS[class_of(entry).removesuffix("Cell")]
    options: Options = {"batch_first": not side["config"].get("time_major"), "cell_clip": None}
    options["activation"] = _activation(config, "activation", version)
    if kind != "RNN":
        options["gate_activation"] = _activation(config, "recurrent_activation", version)
    if kind == "GRU":
        options["reset_after"] = config["reset_after"]
    cell = Cell(kind, config["units"], config["use_bias"], options)
    _check_known(side, version)
    _check_known(entry, version)
    return cell


def activation_name(value: Any, version: int) -> Any:
    match value:  # a function that was given in place of its name
        case {"module": str(module), "class_name": "function", "config": str(function)}:
            # The others differ among frameworks.
            is_alike = function in ("relu", "tanh", "sigmoid", "softsign")
            if module.partition(".")[0] in _FRAMEWORKS + ("jax", "torch") * is_alike:
                value = function
    return "legacy_hard_sigmoid" if (value, version) == ("hard_sigmoid", 2) else value or "linear"


def _activation(config: dict[str, Any], option: str, version: int) -> str:
    if (name := activation_name(config[option], version)) not in list(ACTIVATIONS):
        raise _only_whole(option, name, _THEIR_ACTIVATIONS, "most of Keras's own")
    return str(name)


def _check_known(entry: Entry, version: int) -> None:
    for name, value in entry["config"].items():
        is_off = value is None or (name == "time_major" and (version == 2 or not value))
        if not is_off and not _KNOWN_OPTION.fullmatch(name):
            raise ValueError(f"its config has {name} = {value!r}, which numbakit does not know")


def stated_cell(datasets: list[Any], stated: Options) -> Cell:
    """Without a config, the shapes tell what they can, and the caller must state the rest."""
    kind = next(kind for kind, gates in GATES.items() if len(gates) == gates_of(datasets[1]))
    use_bias, options = len(datasets) > 2, {"batch_first": True} | stated
    needed: Options = {"activation": "tanh"}
    if kind != "RNN":
        needed["gate_activation"] = "sigmoid"
    if kind == "GRU" and use_bias:
        options["reset_after"] = datasets[2].size != datasets[1].shape[1]
    elif kind == "GRU":
        needed["reset_after"] = True
    if not needed.keys() <= stated.keys():
        example = ", ".join(f"{name}={value!r}" for name, value in needed.items())
        raise ValueError(
            "the file does not record its activations and other options, since it has weights "
            "alone, or the layer is inside a subclassed model or layer; state them, as in "
            f"nk.load(path, name, {example}), or load the model saved whole, as .keras. Those are "
            "Keras's defaults, but before 2.3 the gates' was 'legacy_hard_sigmoid'; for "
            "go_backwards, add reverse=True"
        )
    return Cell(kind, datasets[1].shape[0], use_bias, options)


def layer_of(cells: list[Cell], datasets: list[list[Any]], options: Options) -> Loaded:
    """From each direction's cell and weights. The cells' options come before the others."""
    cell, *others = cells
    if others and others != [cell]:
        raise _only_whole("its directions differ: cells", cells, "like ones", "them")
    weights = {
        name + end: array
        for end, own in zip(("_l0", "_l0_reverse"), datasets, strict=False)
        for name, array in _weights(cell, own).items()
    }
    return reading.layer_of(cell.kind, weights, options | cell.options)


def _weights(cell: Cell, datasets: list[Any]) -> dict[str, np.ndarray]:
    if len(datasets) != (count := 3 if cell.use_bias else 2):
        raise ValueError(
            f"use_bias = {cell.use_bias} calls for {count} weights, but it has {len(datasets)}"
        )
    kernel, recurrent, *biases = map(read, datasets)
    if not isinstance(cell.units, int) or cell.units != len(recurrent):
        raise ValueError(f"units = {cell.units!r}, but its weights have {len(recurrent)}")
    gates = len(GATES[cell.kind])
    columns = gates * cell.units
    named = {
        "weight_ih": reading.as_weight(kernel, "kernel", (*kernel.shape[:1], columns)).T,
        "weight_hh": reading.as_weight(recurrent, "recurrent_kernel", (cell.units, columns)).T,
    }
    resets_after = cell.options.get("reset_after", False)
    for bias in biases:
        if bias.shape == (2 * columns,) and (cell.kind == "LSTM" or resets_after):
            named = {name: from_cudnn(matrix.T, gates) for name, matrix in named.items()}
            pair = reading.as_weight(bias, "bias").reshape(2, columns)
        elif resets_after:
            pair = reading.as_weight(bias, "bias", (2, columns))
        else:
            pair = np.stack([reading.as_weight(bias, "bias", (columns,)), np.zeros_like(bias)])
        named["bias_ih"], named["bias_hh"] = pair
    orders = GATES[cell.kind], OUR_GATES[cell.kind]
    return {name: reading.reordered(array, *orders) for name, array in named.items()}


def from_cudnn(kernel: Any, gates: int) -> Any:
    """Each gate's block has Keras's shape, (I, H), but holds the elements of an (H, I) matrix."""
    return np.concatenate([block.reshape(-1, len(kernel)) for block in np.split(kernel, gates, 1)])
