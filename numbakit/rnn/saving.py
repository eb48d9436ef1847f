"""Writing our own format: a safetensors file with the options in its metadata."""

import hashlib
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import numpy as np

FilePath = str | os.PathLike[str]

FLOAT_VERSION, QUANTIZED_VERSION = 1, 2
VERSION_KEY, OPTIONS_KEY = "numbakit.format_version", "numbakit.options"
CHECKSUM_KEY, WEIGHT_DTYPE_KEY = "numbakit.checksum", "numbakit.weight_dtype"
SCALES = ".scales"  # what follows an int8 matrix's key in that of its scales
NOTICE = "numbakit.needs."  # what begins the key of a tensor that only makes other readers refuse
_AS_IN_TORCH = {"reverse": False, "cell_clip": None, "reset_after": True}
_TORCH_ACTIVATIONS = {"activation": "tanh", "gate_activation": "sigmoid"}


def save(pickled: dict[str, Any], path: FilePath) -> None:
    """Write what a layer's `__getstate__` gives."""
    import safetensors.numpy

    if (file := as_path(path)).suffix.lower() != ".safetensors":
        raise ValueError(f"path = {str(file)!r} must end in .safetensors")
    weights, small = _as_tensors(pickled["weights"]), pickled.get("weight_dtype")
    metadata = {VERSION_KEY: str(FLOAT_VERSION), OPTIONS_KEY: json.dumps(pickled["options"])}
    if small:
        metadata |= {VERSION_KEY: str(QUANTIZED_VERSION), WEIGHT_DTYPE_KEY: small}
    weights |= _notices(pickled["options"])
    metadata[CHECKSUM_KEY] = checksum_of(weights)
    _write_atomically(file, safetensors.numpy.save(weights, metadata))


def _as_tensors(weights: dict[str, Any]) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    for key, weight in weights.items():
        parts = weight if isinstance(weight, tuple) else (weight,)
        tensors.update(zip((key, key + SCALES), map(np.ascontiguousarray, parts), strict=False))
    return tensors


def _notices(options: dict[str, Any]) -> dict[str, np.ndarray]:
    """A key for each option that `torch.nn` lacks: it reads no metadata, but refuses such keys."""
    is_relu_rnn = "gate_activation" not in options and options["activation"] == "relu"
    usual = _AS_IN_TORCH if is_relu_rnn else _AS_IN_TORCH | _TORCH_ACTIVATIONS
    return {
        f"{NOTICE}{name}={options[name]}": np.zeros(1, np.float32)
        for name, value in usual.items()
        if options.get(name, value) != value
    }


def as_path(path: FilePath) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a string or a path, not {path!r}")
    return Path(os.fsdecode(path))


def checksum_of(tensors: dict[str, np.ndarray]) -> str:
    """Saved files hold this, so it can never change."""
    layout = {key: (array.dtype.name, array.shape) for key, array in tensors.items()}
    digest = hashlib.sha256(json.dumps(layout, sort_keys=True).encode())
    for _, array in sorted(tensors.items()):
        digest.update(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
    return f"sha256:{digest.hexdigest()}"


def _write_atomically(path: Path, data: bytes) -> None:
    """A reader, or a crash, sees the old file or the new one."""
    target = Path(os.path.realpath(path))  # a link stays a link
    if target.exists() and not target.is_file():
        raise FileExistsError(f"path = {str(path)!r} exists, and is not a regular file")
    # `tempfile` would make it private to its owner, whatever the umask says.
    draft = target.with_name(f".numbakit-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        error.filename = str(path)  # the caller has never heard of the draft
        raise
    finally:
        if draft.exists():
            draft.unlink()
