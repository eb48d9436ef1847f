"""Weight files. Each format has a module, whose `layers_in` opens a file and lists its layers."""

import contextlib
from collections.abc import Iterator

from numbakit.formats import keras, npz, onnx, pytorch, safetensors
from numbakit.formats.reading import Build, Loaded
from numbakit.rnn.saving import FilePath, as_path

_READERS = {
    ".safetensors": safetensors.layers_in,
    ".npz": npz.layers_in,
    ".pt": pytorch.layers_in,
    ".pth": pytorch.layers_in,
    ".onnx": onnx.layers_in,
    ".keras": keras.layers_in,
}


def load(path: FilePath, name: str | None = None) -> Loaded:
    """Read one LSTM or GRU from a file of ours, PyTorch's, ONNX's or Keras's.

    >>> import numbakit as nk, numpy as np
    >>> np.savez("model.npz", **nk.GRU(3, 5, bidirectional=True).state_dict())
    >>> nk.load("model.npz")
    GRU(3, 5, bidirectional=True)

    Parameters
    ----------
    path : str or path-like
        Ends in .safetensors, .npz, .pt, .pth, .onnx or .keras. Nothing in the file is run as code.
    name : str, optional
        Which layer, if the file has several: its keys' prefix without the dot, or the name of its
        ONNX node or Keras layer.

    Returns
    -------
    LSTM or GRU
        In its framework's layout: `batch_first` from Keras, time-major from a state dict.

    Raises
    ------
    ValueError
        If the file is damaged, or the layer would not compute what it did in its framework.
    ImportError
        If the format's library is missing. The message names the extra that installs it.
    """
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string or None, not {name!r}")
    with _opened(path) as layers:
        if name is None and len(layers) > 1:
            raise ValueError(f"it has several layers; choose a name from {list(layers)}")
        if name is not None and name not in layers:
            raise ValueError(f"name = {name!r} is not one of its layers, {list(layers)}")
        return _built(layers, next(iter(layers)) if name is None else name)


def load_all(path: FilePath) -> dict[str, Loaded]:
    """Read every LSTM and GRU in a file, by name. `load` has the formats and the errors.

    >>> import numbakit as nk, numpy as np
    >>> weights = nk.GRU(3, 5).state_dict()
    >>> np.savez("model.npz", **{f"encoder.{key}": w for key, w in weights.items()})
    >>> nk.load_all("model.npz")
    {'encoder': GRU(3, 5)}
    """
    with _opened(path) as layers:
        return {name: _built(layers, name) for name in layers}


@contextlib.contextmanager
def _opened(path: FilePath) -> Iterator[dict[str, Build]]:
    """The file's layers, not yet built, so that one that we refuse does not block the others."""
    file = as_path(path)
    if (suffix := file.suffix.lower()) not in _READERS:
        hint = "; a Keras model must be saved whole, as .keras" if suffix == ".h5" else ""
        raise ValueError(f"path = {str(file)!r} must end in one of {', '.join(_READERS)}{hint}")
    file.open("rb").close()  # a file that cannot be opened gets the usual OSError in every format
    with _blaming(f"cannot load {file}"), _READERS[suffix](file) as found:
        layers: dict[str, Build] = {}
        for name, build in found:
            unique, count = name, 1
            while unique in layers:
                count += 1
                unique = f"{name}#{count}"
            layers[unique] = build
        yield layers


def _built(layers: dict[str, Build], name: str) -> Loaded:
    with _blaming(f"layer {name!r}" if name else "its layer"):
        return layers[name]()


@contextlib.contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:  # a wrong type in a file is a wrong value of `path`
        raise ValueError(f"{subject}: {error}") from error.__cause__
