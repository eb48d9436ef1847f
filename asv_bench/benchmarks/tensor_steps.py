"""Published recurrences with matrices for states, attention, delay lines or lookups."""

from typing import Any

import numpy as np

from .recurrences import NUMPY, Library, Recurrence, Rng, uniform
from .workloads import Weights


def mamba(width: int = 128, modes: int = 16, rank: int = 4) -> Recurrence:
    """Mamba's selective scan, after johnma2006/mamba-minimal."""

    def mamba(x: Any, state: Any, w: Any, xp: Library = NUMPY) -> Any:
        dt, b, c = xp.split(x @ w["x_proj"], [rank, rank + modes], axis=-1)
        dt = xp.logaddexp(dt @ w["dt_proj"] + w["dt_bias"], 0)
        decay = xp.exp(dt[:, :, None] * -xp.exp(w["A_log"]))
        h = decay * state[0] + (dt * x)[:, :, None] * b[:, None, :]
        return xp.einsum("bdn,bn->bd", h, c) + x * w["D"], (h,)

    def adjust(rng: Rng, x: Any, state: Any, w: Weights) -> None:
        w["A_log"] = np.log(np.arange(1, modes + 1)) + 0.1 * w["A_log"]
        w["dt_bias"] -= 4

    shapes = {
        "x_proj": (width, rank + 2 * modes),
        "dt_proj": (rank, width),
        "dt_bias": (width,),
        "A_log": (width, modes),
        "D": (width,),
    }
    return Recurrence(mamba, (width,), ((width, modes),), shapes, adjust)


def deltanet(inputs: int = 64, head: int = 32) -> Recurrence:
    """One head of the delta rule, after fla-org/flash-linear-attention."""

    def deltanet(x: Any, state: Any, w: Any, xp: Library = NUMPY) -> Any:
        (memory,) = state
        q, k, v = xp.split(x @ w["qkv"], 3, axis=-1)
        k = k / xp.linalg.norm(k, axis=-1, keepdims=True)
        v = (v - (memory * k[..., None]).sum(-2)) * xp.sigmoid(x @ w["beta"])
        memory = memory + k[:, :, None] * v[:, None, :]
        return xp.einsum("bd,bdm->bm", q, memory), (memory,)

    shapes = {"qkv": (inputs, 3 * head), "beta": (inputs, 1)}
    return Recurrence(deltanet, (inputs,), ((head, head),), shapes)


def ltc(inputs: int = 8, units: int = 32) -> Recurrence:
    """A liquid time-constant cell with six unfolds and a linear input, after mlech26l/ncps."""

    def ltc(x: Any, state: Any, w: Any, xp: Library = NUMPY) -> Any:
        (v,) = state
        drive, cm = x @ w["inp"] + w["gleak"] * w["vleak"], 6 * w["cm"]
        for _ in range(6):
            active = w["w"] * xp.sigmoid(w["sigma"] * (v[:, :, None] - w["mu"]))
            charge = cm * v + drive + (active * w["erev"]).sum(axis=1)
            v = charge / (cm + w["gleak"] + active.sum(axis=1))
        return v, (v,)

    def adjust(rng: Rng, x: Any, state: Any, w: Weights) -> None:
        uniform(rng, w, {"w": (0.001, 1), "sigma": (3, 8), "mu": (0.3, 0.8)})
        uniform(rng, w, {"gleak": (0.001, 1), "cm": (0.4, 0.6)})
        w["erev"] = np.sign(w["erev"])

    shapes = {
        "inp": (inputs, units),
        **dict.fromkeys(["w", "sigma", "mu", "erev"], (units, units)),
        **dict.fromkeys(["gleak", "vleak", "cm"], (units,)),
    }
    return Recurrence(ltc, (inputs,), ((units,),), shapes, adjust)


def tcn(channels: int = 16, layers: int = 8) -> Recurrence:
    """WaveNet (van den Oord et al. 2016), with the delay lines of Paine et al. 2016."""

    def tcn(x: Any, state: Any, w: Any, xp: Library = NUMPY) -> Any:
        h, lines = x @ w["inp"], []
        for n, line in enumerate(state):
            lines.append(xp.concatenate([line[:, 1:], h[:, None]], axis=1))
            taps = xp.concatenate([line[:, 0], h], axis=-1)
            h = h + xp.tanh(taps @ w["conv"][n]) @ w["mix"][n]
        return h @ w["out"], tuple(lines)

    shapes = {
        "inp": (1, channels),
        "conv": (layers, 2 * channels, channels),
        "mix": (layers, channels, channels),
        "out": (channels, 1),
    }
    return Recurrence(tcn, (1,), tuple((2**n, channels) for n in range(layers)), shapes)


def attention(inputs: int = 32, hidden: int = 64, positions: int = 40) -> Recurrence:
    """A decoder with dot attention over an encoder's outputs, which a state holds unchanged."""

    def attention(x: Any, s: Any, w: Any, xp: Library = NUMPY) -> Any:
        h = xp.tanh(xp.concatenate([x, s["h"], s["fed"]], axis=-1) @ w["W"])
        scores = xp.einsum("bsd,bd->bs", s["memory"], h) / hidden**0.5
        shares = xp.exp(scores - xp.logsumexp(scores, -1)[:, None])
        context = xp.einsum("bs,bsd->bd", shares, s["memory"])
        fed = xp.tanh(xp.concatenate([context, h], axis=-1) @ w["C"])
        return fed, s | {"h": h, "fed": fed}

    def adjust(rng: Rng, x: Any, state: Any, w: Weights) -> None:
        uniform(rng, state, {"memory": (-1, 1)})

    sizes = {"h": (hidden,), "fed": (hidden,), "memory": (positions, hidden)}
    shapes = {"W": (inputs + 2 * hidden, hidden), "C": (2 * hidden, hidden)}
    return Recurrence(attention, (inputs,), sizes, shapes, adjust)


def sampler(tokens: int = 256, hidden: int = 128) -> Recurrence:
    """Karpathy's min-char-rnn, drawing its next token. x is Gumbel noise."""

    def sampler(x: Any, state: Any, w: Any, xp: Library = NUMPY) -> Any:
        h, token = state
        h = xp.tanh(w["emb"][token.astype(int)] + h @ w["W"])
        token = xp.argmax(h @ w["out"] + x, axis=-1).astype(x.dtype)
        return token, (h, token)

    def adjust(rng: Rng, x: Any, state: Any, w: Weights) -> None:
        x[...] = rng.gumbel(size=x.shape)

    shapes = {"emb": (tokens, hidden), "W": (hidden, hidden), "out": (hidden, tokens)}
    return Recurrence(sampler, (tokens,), ((hidden,), ()), shapes, adjust, has_gradient=False)


def lif(inputs: int = 64, units: int = 128, outputs: int = 10) -> Recurrence:
    """snnTorch's `RLeaky` neurons, with a fast sigmoid for a surrogate and a detached reset."""

    def lif(x: Any, state: Any, w: Any, xp: Library = NUMPY) -> Any:
        voltage, spikes = state
        kept = xp.sigmoid(w["beta"] + 2) * voltage
        voltage = kept + x @ w["inp"] + spikes @ w["rec"] - xp.stop_gradient(spikes)
        over = voltage - 1
        soft = over / (1 + 25 * xp.abs(over))
        spikes = (over > 0).astype(x.dtype) + (soft - xp.stop_gradient(soft))
        return spikes @ w["out"], (voltage, spikes)

    def adjust(rng: Rng, x: Any, state: Any, w: Weights) -> None:
        x[...] = rng.random(x.shape) < 0.1
        w["rec"] *= 0.3

    shapes = {
        "inp": (inputs, units),
        "rec": (units, units),
        "beta": (units,),
        "out": (units, outputs),
    }
    return Recurrence(lif, (inputs,), ((units,), (units,)), shapes, adjust)


def cfc(inputs: int = 8, units: int = 32, backbone: int = 64) -> Recurrence:
    """A closed-form continuous-time cell, after mlech26l/ncps. x ends with the time elapsed."""

    def cfc(x: Any, state: Any, w: Any, xp: Library = NUMPY) -> Any:
        z = xp.concatenate([x[:, :-1], state[0]], axis=1) @ w["back"] + w["back_b"]
        heads = 1.7159 * xp.tanh(0.666 * z) @ w["heads"] + w["heads_b"]
        early, late, a, b = xp.split(heads, 4, axis=1)
        share = xp.sigmoid(a * x[:, -1:] + b)
        h = xp.tanh(early) * (1 - share) + share * xp.tanh(late)
        return h, (h,)

    def adjust(rng: Rng, x: Any, state: Any, w: Weights) -> None:
        x[..., -1] = rng.uniform(0.5, 2, x.shape[:2])

    shapes = {
        "back": (inputs + units, backbone),
        "back_b": (backbone,),
        "heads": (backbone, 4 * units),
        "heads_b": (4 * units,),
    }
    return Recurrence(cfc, (inputs + 1,), ((units,),), shapes, adjust)
