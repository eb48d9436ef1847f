"""A recurrent node's activations, under our names."""

import math
from collections.abc import Iterator
from typing import Any

from numbakit.formats.reading import Options, unsupported

# Which option each of a direction's functions is. An LSTM's last two are one option here.
_ROLES = {
    "RNN": ["activation"],
    "GRU": ["gate_activation", "activation"],
    "LSTM": ["gate_activation", "activation", "activation"],
}
_DEFAULTS = {"activation": "tanh", "gate_activation": "sigmoid"}
_WITHOUT_PARAMETERS = "tanh", "sigmoid", "relu", "softsign"
_DEFAULT_PARAMETERS = {"hardsigmoid": (0.2, 0.5), "affine": (1, 0)}
_BY_PARAMETERS = {
    "legacy_hard_sigmoid": ("hardsigmoid", 0.2, 0.5),
    "hard_sigmoid": ("hardsigmoid", 1 / 6, 0.5),
    "linear": ("affine", 1, 0),
}


def activations_of(kind: str, attributes: dict[str, Any], directions: int) -> Options:
    roles = _ROLES[kind]
    given = attributes.get("activations", [_DEFAULTS[role] for role in roles])
    if len(given) not in (len(roles), 2 * len(roles)):
        raise ValueError(f"activations = {given!r}, but a direction has {len(roles)}")
    # Only the functions that have parameters take them from these lists.
    alphas = iter(attributes.get("activation_alpha", ()))
    betas = iter(attributes.get("activation_beta", ()))
    options: Options = {}
    for role, function in zip(roles * directions, given, strict=False):
        name = _our_name(str(function), alphas, betas)
        if options.setdefault(role, name) != name:
            raise unsupported("activations", given, "one for all gates and one for the rest")
    return options


def _our_name(function: str, alphas: Iterator[float], betas: Iterator[float]) -> str:
    if (lower := function.lower()) in _WITHOUT_PARAMETERS:
        return lower
    if lower in _DEFAULT_PARAMETERS:
        alpha, beta = map(next, (alphas, betas), _DEFAULT_PARAMETERS[lower])
        for name, (theirs, slope, offset) in _BY_PARAMETERS.items():
            if (theirs, offset) == (lower, beta) and math.isclose(alpha, slope, rel_tol=3e-6):
                return name
        function = f"{function}({alpha:g}, {beta:g})"
    raise unsupported(
        "activations",
        function,
        "Tanh, Sigmoid, Relu, Softsign, Affine(1, 0) and HardSigmoid(0.2 or 1/6, 0.5)",
    )
