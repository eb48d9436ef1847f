"""Whole models. A format's reader gives a `Source`, which a `Model` traces and compiles."""

from collections.abc import Callable
from pathlib import Path

from numbakit.formats import readable
from numbakit.models import keras, onnx_file
from numbakit.models.model import Model
from numbakit.models.source import Source
from numbakit.rnn.saving import FilePath

__all__ = ["Model", "load_model"]

READERS: dict[str, Callable[[Path], Source]] = {
    ".onnx": onnx_file.read,
    **dict.fromkeys([".keras", ".h5", ".hdf5"], keras.KerasSource),
}


def load_model(path: FilePath) -> Model:
    """Read a whole model from an ONNX or Keras file, for inference on the CPU.

    >>> import numbakit as nk
    >>> model = nk.load_model("silero_vad.onnx")                          # doctest: +SKIP
    >>> speech, state = model(input=frame, state=state, sr=16000)         # doctest: +SKIP

    Parameters
    ----------
    path : str or path-like
        It ends in ``.onnx``, ``.keras``, ``.h5`` or ``.hdf5``. Nothing in it is run as code.

    Returns
    -------
    numbakit.models.Model

    Raises
    ------
    ValueError
        If the file is damaged, or has operators or layers that are not :doc:`supported </models>`.
        The message lists them all.
    ImportError
        If the format's library is missing. The message names the extra that installs it.
    """
    with readable(path, READERS) as file:
        return Model(READERS[file.suffix.lower()](file))
