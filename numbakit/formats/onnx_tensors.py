"""The tensors that an ONNX model stores, in its own file or in others beside it."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from numbakit.formats.reading import decoding


def array_of(onnx: Any, tensor: Any, model: Path) -> np.ndarray:
    what = f"the data of {tensor.name!r}"
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        with decoding(what):
            where = onnx.external_data_helper.ExternalDataInfo(tensor)
        file = _data_file(where.location, model)
        with decoding(what):
            data = _bytes_in(file, where.offset or 0, where.length)
        tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
    with decoding(what):
        return np.asarray(onnx.numpy_helper.to_array(tensor))


def _data_file(location: str, model: Path) -> Path:
    """onnx follows no link, but in a model cache both files are links into one folder."""
    file = model.parent / location
    real = Path(os.path.realpath(file))
    if Path(location).anchor or ".." in Path(location).parts:
        raise ValueError(f"its data file {location!r} is not named inside the model's folder")
    if not real.is_file():
        raise ValueError(f"its data file {file} is missing; put it there")
    if not any(map(real.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise ValueError(
            f"its data file {location!r} is a link to {real}, outside the model's folder; if you "
            "trust it, put a copy in the link's place"
        )
    return real


def _bytes_in(file: Path, offset: int, length: int | None) -> bytes:
    if (end := offset + (length or 0)) > (size := file.stat().st_size):
        raise ValueError(f"it ends at byte {end} of {file.name}, which has {size}")
    with file.open("rb") as stream:
        stream.seek(offset)
        return stream.read(length)
