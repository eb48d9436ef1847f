"""Weight files. Each format has a module, whose `opened` gives a file's `Contents`."""

import contextlib
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from numbakit.formats import keras, npz, onnx, pytorch, safetensors, shards, unread
from numbakit.formats.reading import OPTIONS, Contents, Found, Loaded, Options, blaming, numbered
from numbakit.rnn.options import as_option
from numbakit.rnn.saving import FilePath, as_path

_FORMATS = {
    ".safetensors": safetensors,
    ".npz": npz,
    **dict.fromkeys([".pt", ".pth", ".ckpt", ".tar", ".bin"], pytorch),
    ".json": shards,
    ".onnx": onnx,
    **dict.fromkeys([".keras", ".h5", ".hdf5"], keras),
}
_LFS_POINTER = b"version https://git-lfs"


def load(path: FilePath, name: str | None = None, **options: Any) -> Loaded:
    """Read one recurrent layer from a file of ours, PyTorch's, ONNX's or Keras's.

    >>> import numbakit as nk, numpy as np
    >>> np.savez("model.npz", **nk.GRU(3, 5, bidirectional=True).state_dict())
    >>> nk.load("model.npz", batch_first=True)
    GRU(3, 5, batch_first=True, bidirectional=True)

    Parameters
    ----------
    path : str or path-like
        Its suffix chooses one of the :doc:`formats </weight-files>`. Nothing in it is run as code.
    name : str, optional
        Which layer: its keys' prefix without the dot, or the name of its ONNX node or Keras layer.
        The default is the file's only layer, or its only LSTM or GRU.
    **options
        Those of the layer's constructor, for what the file does not record. A plain RNN in a state
        dict needs ``activation="tanh"`` or ``"relu"``.

    Returns
    -------
    LSTM, GRU or RNN
        In its framework's layout: `batch_first` from Keras, time-major from a state dict.

    Raises
    ------
    ValueError
        If the file is damaged, an option contradicts it, or the layer would not compute what it
        did in its framework.
    ImportError
        If the format's library is missing, or is a PyTorch before 2.10. The message names the
        extra that installs it.
    """
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string or None, not {name!r}")
    if unknown := [option for option in options if option not in OPTIONS]:
        raise TypeError(f"no layer has the option {unknown[0]!r}; they have {list(OPTIONS)}")
    stated = {option: as_option(OPTIONS[option], value) for option, value in options.items()}
    with _opened(path) as contents:
        layers = _by_name(contents.layers())
        if name is None:
            name = _only_name(layers, stated)
        if name not in layers:
            raise ValueError(f"name = {name!r} is not one of its layers, {list(layers)}")
        return _built(layers[name], stated)


def load_all(path: FilePath) -> dict[str, Loaded]:
    """Read every recurrent layer in a file, by name. `load` has the formats and the errors.

    Beside an LSTM or GRU, a plain RNN that cannot be loaded is left out, with a warning.

    >>> import numbakit as nk, numpy as np
    >>> weights = nk.GRU(3, 5).state_dict()
    >>> np.savez("model.npz", **{f"encoder.{key}": w for key, w in weights.items()})
    >>> nk.load_all("model.npz")
    {'encoder': GRU(3, 5)}
    """
    with _opened(path) as contents:
        layers, loaded = _by_name(contents.layers()), {}
        has_gated = not all(found.is_plain for found in layers.values())
        for name, found in layers.items():
            try:
                loaded[name] = _built(found, {})
            except ValueError as error:
                if not (found.is_plain and has_gated):
                    raise
                warnings.warn(f"left out of {as_path(path)}: {error}", stacklevel=2)
        return loaded


def load_arrays(path: FilePath) -> dict[str, np.ndarray]:
    """Read every array in a model's file, such as the embeddings and dense layers around a GRU.

    >>> import numbakit as nk, numpy as np
    >>> nk.GRU(3, 5).save("gru.safetensors")
    >>> nk.load_arrays("gru.safetensors")["weight_ih_l0"].shape
    (15, 3)

    Parameters
    ----------
    path : str or path-like
        As for `load`. The file need not have a recurrent layer.

    Returns
    -------
    dict of ndarray
        By state-dict key, by the ONNX initializer's name, or for Keras by the layer's name and the
        position in its ``get_weights()``, as in ``"head.0"``. Each has its framework's layout and
        its dtype, except that bfloat16 becomes float32.
    """
    with _opened(path) as contents:
        return {name: _as_own(read()) for name, read in contents.arrays().items()}


@contextlib.contextmanager
def _opened(path: FilePath) -> Iterator[Contents]:
    with readable(path, _FORMATS) as file, _FORMATS[file.suffix.lower()].opened(file) as contents:
        yield contents


@contextlib.contextmanager
def readable(path: FilePath, suffixes: Collection[str]) -> Iterator[Path]:
    """The path, once checked. Errors in the block then name it."""
    file = as_path(path)
    with blaming(f"cannot load {file}"):
        unread.check_path(file)
    if file.suffix.lower() not in suffixes:
        raise ValueError(f"path = {str(file)!r} must end in one of {', '.join(suffixes)}")
    with file.open("rb") as stream:  # one that cannot be opened gets the usual OSError
        start = stream.read(len(_LFS_POINTER))
    with blaming(f"cannot load {file}"):
        if start == _LFS_POINTER:
            raise ValueError("it is only a Git LFS pointer; fetch the file with `git lfs pull`")
        yield file


def _by_name(layers: list[Found]) -> dict[str, Found]:
    """In the file's order. A plain RNN never takes a name from an LSTM or GRU."""
    gated_first = sorted(layers, key=lambda found: found.is_plain)
    names = dict(zip(gated_first, numbered(found.name for found in gated_first), strict=True))
    return {names[found]: found._replace(name=names[found]) for found in layers}


def _only_name(layers: dict[str, Found], stated: Options) -> str:
    gated = [name for name, found in layers.items() if not found.is_plain]
    # An activation may be meant for a plain RNN, and would spoil the LSTM beside it.
    candidates = gated if gated and "activation" not in stated else list(layers)
    if len(candidates) > 1:
        raise ValueError(f"it has several layers; choose a name from {list(layers)}")
    return candidates[0]


def _built(found: Found, stated: Options) -> Loaded:
    with blaming(f"layer {found.name!r}" if found.name else "its layer"):
        layer = found.build(stated)
        for option, value in stated.items():
            if not hasattr(layer, option):
                raise ValueError(f"{option} = {value!r} is no option of {layer!r}")
            if (recorded := getattr(layer, option)) != value:
                raise ValueError(
                    f"{option} = {value!r} contradicts the file, which has {recorded!r}"
                )
        return layer


def _as_own(array: np.ndarray) -> np.ndarray:
    dtype = np.float32 if array.dtype.name == "bfloat16" else None
    return np.require(array, dtype, ["WRITEABLE"])
