"""Formats that numbakit recognises but does not read, each with a way to its weights."""

import re
from pathlib import Path
from typing import Any

_TFLITE = (
    "a TensorFlow Lite (LiteRT) model",
    "load the Keras or PyTorch model that it was converted from, as .keras or .pt",
)
_SAVED_MODEL = (
    "a TensorFlow SavedModel or graph",
    "if Keras 2 saved it, run tf_keras.models.load_model(folder).save('model.keras') and load "
    "that; otherwise load the model that it was exported from, as .keras",
)
_KERAS_SHARDS = (
    "part of Keras's sharded weights (.weights.json)",
    "build the model, run model.load_weights on the .weights.json file and "
    "model.save('model.keras'), and load that",
)
_KERAS_CONFIG = (
    "a Keras model's config, without weights",
    "run keras.models.model_from_json on its text, model.load_weights and "
    "model.save('model.keras'), and load that",
)
_RTNEURAL = (
    "an RTNeural JSON model",
    'give each layer\'s "weights", as arrays, to set_weights of a Keras layer of that type, save '
    "that model as .keras, and load it",
)
_NAM = (
    "a NeuralAmpModeler JSON model",
    'an LSTM\'s "weights" hold a (4 * H, I + H) matrix w, a bias b, and the initial h and c, for '
    "each layer in turn: use nk.LSTM.from_block(w.T, b, gate_order='ifco', forget_bias=0)",
)
_JSON_STATE_DICT = (
    "a PyTorch state dict in JSON, as for RTNeural",
    'read it with json.load, take its "state_dict" if it has one, run '
    "np.savez('model.npz', **weights), and load that",
)
_BY_SUFFIX = {".tflite": _TFLITE, ".pb": _SAVED_MODEL, ".nam": _NAM, ".aidax": _RTNEURAL}
_KERAS_SHARD = re.compile(r"_\d{5}(?=\.weights\.h5$)")


def check_path(path: Path) -> None:
    if path.suffix.lower() in _BY_SUFFIX:
        raise _refusal(*_BY_SUFFIX[path.suffix.lower()])
    if any((path / name).exists() for name in ("saved_model.pb", "saved_model.pbtxt")):
        raise _refusal(*_SAVED_MODEL)


def check_not_keras_shard(path: Path) -> None:
    """A shard may end inside a layer, which would then seem to lack its bias or a direction."""
    whole, is_numbered = _KERAS_SHARD.subn("", path.name)
    if is_numbered and path.with_name(whole).with_suffix(".json").exists():
        raise _refusal(*_KERAS_SHARDS)


def check_json(content: Any) -> None:
    match content:
        case {"weight_map": dict(homes)}:
            if any(".weights.h5" in str(home) for home in homes.values()):
                raise _refusal(*_KERAS_SHARDS)
        case {"architecture": _, "weights": _}:
            raise _refusal(*_NAM)
        case {"in_shape": _, "layers": _}:
            raise _refusal(*_RTNEURAL)
        case {"class_name": _, "config": _}:
            raise _refusal(*_KERAS_CONFIG)
        case dict() if any(key == "state_dict" or "weight_ih" in key for key in content):
            raise _refusal(*_JSON_STATE_DICT)


def _refusal(name: str, way: str) -> ValueError:
    return ValueError(f"it is {name}, which numbakit does not read; {way}")
