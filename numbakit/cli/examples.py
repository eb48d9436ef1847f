"""Made-up inputs for a model, with what `--input` says of them."""

import argparse
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from numbakit.cells.standins import check_size

HELP = "a shape, as input=1x576, or a value, as sr=16000; a shape of one axis is 576x"


def setting(text: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not (name and re.fullmatch(r"(\d+x)+\d*|-?\d+(\.\d+)?", value)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name with {HELP}")
    return name, value


def example_inputs(model: Any, given: Mapping[str, str]) -> dict[str, np.ndarray]:
    """Floats are noise, and integers ones. A shape's only free size is 1."""
    if unknown := given.keys() - model.inputs.keys():
        raise ValueError(f"--input names {min(unknown)!r}, but the inputs are {list(model.inputs)}")
    rng, inputs = np.random.default_rng(0), {}
    for name, (shape, dtype) in model.inputs.items():
        text = given.get(name, "")
        if "x" in text:
            shape = [int(size) for size in text.split("x") if size]
        elif shape is None or shape.count(None) > 1:
            raise ValueError(f"{name} has the shape {shape}; give one, as in --input {name}=1x100")
        shape = [1 if size is None else size for size in shape]
        check_size(int(np.prod(shape, dtype=object)), False)
        if text and "x" not in text:
            inputs[name] = np.full(shape, float(text)).astype(dtype)
        else:
            inputs[name] = np.asarray(
                rng.random(shape) if dtype.kind == "f" else np.ones(shape), dtype
            )
    return inputs
