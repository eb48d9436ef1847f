"""Published recurrences in which a row of the batch has only a few numbers."""

from typing import Any

import numpy as np

from .recurrences import NUMPY, Library, Recurrence, Rng, uniform
from .workloads import Weights

_GARCH = {
    "var": (1, 1),
    "omega": (0.02, 0.1),
    "alpha": (0.02, 0.08),
    "gamma": (0, 0.08),
    "beta": (0.8, 0.87),
}
_SMOOTHING = {"alpha": (0.1, 0.5), "beta": (0.01, 0.05), "gamma": (0.05, 0.2), "phi": (0.8, 0.98)}
_BASIN = {
    "BETA": (1, 6),
    "FC": (50, 1000),
    "K0": (0.05, 0.9),
    "K1": (0.01, 0.5),
    "K2": (0.001, 0.2),
    "LP": (0.2, 1),
    "PERC": (0, 10),
    "UZL": (0, 100),
    "TT": (-2.5, 2.5),
    "CFMAX": (0.5, 10),
    "CFR": (0, 0.1),
    "CWH": (0, 0.2),
    "snow": (0.1, 1),
    "water": (0.1, 1),
    "soil": (20, 40),
    "upper": (0.1, 1),
    "lower": (0.1, 1),
}


def garch() -> Recurrence:
    """The likelihood of GJR-GARCH(1,1), with parameters for each series."""

    def garch(r: Any, s: Any, w: Any, xp: Library = NUMPY) -> Any:
        loss = 0.5 * (xp.log(s["var"]) + r**2 / s["var"])
        var = s["omega"] + (s["alpha"] + s["gamma"] * (r < 0)) * r**2 + s["beta"] * s["var"]
        return loss, s | {"var": var}

    def adjust(rng: Rng, x: Any, state: Any, w: Weights) -> None:
        uniform(rng, state, _GARCH)

    return Recurrence(garch, (), dict.fromkeys(_GARCH, ()), {}, adjust, "float64")


def holt_winters(period: int = 12) -> Recurrence:
    """The errors of Holt-Winters smoothing with a damped trend and an additive season."""

    def holt_winters(x: Any, s: Any, w: Any, xp: Library = NUMPY) -> Any:
        base = s["level"] + s["phi"] * s["trend"]
        error = x - base - s["season"][:, 0]
        newest = s["season"][:, 0] + s["gamma"] * error
        return error, s | {
            "level": base + s["alpha"] * error,
            "trend": s["phi"] * s["trend"] + s["beta"] * error,
            "season": xp.concatenate([s["season"][:, 1:], newest[:, None]], axis=1),
        }

    def adjust(rng: Rng, x: Any, state: Any, w: Weights) -> None:
        uniform(rng, state, _SMOOTHING)

    sizes = dict.fromkeys([*_SMOOTHING, "level", "trend"], ()) | {"season": (period,)}
    return Recurrence(holt_winters, (), sizes, {}, adjust, "float64")


def hbv() -> Recurrence:
    """The HBV model of rainfall and runoff, with parameters for each basin."""

    def hbv(x: Any, s: Any, w: Any, xp: Library = NUMPY) -> Any:
        rain = x["rain"] * (x["temp"] >= s["TT"])
        snow = s["snow"] + x["rain"] * (x["temp"] < s["TT"])
        melt = xp.minimum(xp.maximum(s["CFMAX"] * (x["temp"] - s["TT"]), 0), snow)
        water, snow = s["water"] + melt, snow - melt
        frozen = xp.minimum(xp.maximum(s["CFR"] * s["CFMAX"] * (s["TT"] - x["temp"]), 0), water)
        snow, water = snow + frozen, water - frozen
        to_soil = xp.maximum(water - s["CWH"] * snow, 0)

        recharge = (rain + to_soil) * xp.minimum((s["soil"] / s["FC"]) ** s["BETA"], 1)
        soil = s["soil"] + rain + to_soil - recharge
        excess = xp.maximum(soil - s["FC"], 0)
        soil = soil - excess
        evaporated = xp.minimum(soil, x["pet"] * xp.minimum(soil / (s["LP"] * s["FC"]), 1))
        soil = xp.maximum(soil - evaporated, 1e-5)

        upper = s["upper"] + recharge + excess
        percolated = xp.minimum(upper, s["PERC"])
        upper, lower = upper - percolated, s["lower"] + percolated
        fast = s["K0"] * xp.maximum(upper - s["UZL"], 0)
        middle, slow = s["K1"] * (upper - fast), s["K2"] * lower
        return {"flow": fast + middle + slow, "soil": soil}, s | {
            "snow": snow,
            "water": water - to_soil,
            "soil": soil,
            "upper": upper - fast - middle,
            "lower": lower - slow,
        }

    def adjust(rng: Rng, x: Any, state: Any, w: Weights) -> None:
        uniform(rng, state, _BASIN)
        shape = x["rain"].shape
        season = np.sin(np.arange(shape[0]) * 2 * np.pi / 365)[:, None]
        x["rain"] = rng.exponential(8, shape) * (rng.random(shape) < 0.4)
        x["temp"] = 6 + 12 * season + 4 * x["temp"]
        x["pet"][...] = 2 + 1.5 * season

    weather = dict.fromkeys(["rain", "temp", "pet"], ())
    return Recurrence(hbv, weather, dict.fromkeys(_BASIN, ()), {}, adjust)


def compressor(channels: int = 1) -> Recurrence:
    """A feed-forward audio compressor, after `compexp_gain` of DiffAPF/torchcomp."""
    knobs = {"threshold": -20.0, "ratio": 4.0, "attack": 0.05, "release": 0.002}

    def compressor(x: Any, state: Any, w: Any, xp: Library = NUMPY) -> Any:
        (gain,) = state
        decibels = 20 * xp.log10(xp.abs(x) + 1e-6)
        target = 10 ** (xp.minimum((1 - 1 / w["ratio"]) * (w["threshold"] - decibels), 0) / 20)
        rate = xp.where(target < gain, w["attack"], w["release"])
        gain = (1 - rate) * gain + rate * target
        return gain * x, (gain,)

    def adjust(rng: Rng, x: Any, state: Any, w: Any) -> None:
        x *= 0.3
        state[0][...] = 1
        w.update(knobs)

    return Recurrence(compressor, (channels,), ((channels,),), dict.fromkeys(knobs, ()), adjust)


def allpole(order: int = 6) -> Recurrence:
    """An all-pole filter, after DiffAPF/torchlpc. x has a sample and then its coefficients."""

    def allpole(x: Any, state: Any, w: Any, xp: Library = NUMPY) -> Any:
        (past,) = state
        y = x[:, :1] - (x[:, 1:] * past).sum(axis=-1, keepdims=True)
        return y, (xp.concatenate([y, past[:, :-1]], axis=-1),)

    def adjust(rng: Rng, x: Any, state: Any, w: Weights) -> None:
        x[..., 1:] *= 0.1

    return Recurrence(allpole, (1 + order,), ((order,),), {}, adjust)


def rk4(hidden: int = 16) -> Recurrence:
    """Lotka-Volterra plus a small network, after Rackauckas et al. 2020. x is the time step."""

    def rk4(dt: Any, state: Any, w: Any, xp: Library = NUMPY) -> Any:
        def slope(u: Any) -> Any:
            a, b, c, d = w["rate"]
            prey, hunters = u[:, 0], u[:, 1]
            known = [a * prey - b * prey * hunters, c * prey * hunters - d * hunters]
            learned = xp.tanh(u @ w["W1"] + w["b1"]) @ w["W2"]
            return xp.stack(known, axis=-1) + learned - 0.05 * u * u

        (u,) = state
        k1 = slope(u)
        k2 = slope(u + dt / 2 * k1)
        k3 = slope(u + dt / 2 * k2)
        k4 = slope(u + dt * k3)
        u = u + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return u, (u,)

    def adjust(rng: Rng, x: Any, state: Any, w: Weights) -> None:
        x[...] = 0.02
        state[0][...] = rng.uniform(0.5, 2, state[0].shape)
        w["rate"] = np.array([1.3, 0.9, 0.8, 1.8])
        w["W2"] *= 0.02

    shapes = {"rate": (4,), "W1": (2, hidden), "b1": (hidden,), "W2": (hidden, 2)}
    return Recurrence(rk4, (1,), ((2,),), shapes, adjust)


def kalman(states: int = 4, observed: int = 2) -> Recurrence:
    """A Kalman filter's likelihood, as dynamax's `lgssm_filter`. x ends with 0 if it is missing."""

    def kalman(x: Any, state: Any, w: Any, xp: Library = NUMPY) -> Any:
        mean, P = state
        F, H, seen = w["F"], w["H"], x[:, observed:]
        mean = mean @ F.T
        P = F @ P @ F.T + xp.diag(xp.exp(w["q"]))
        error = x[:, :observed] - mean @ H.T
        S = H @ P @ H.T + xp.diag(xp.exp(w["r"]))
        gain = xp.linalg.solve(S, H @ P)
        scaled = xp.linalg.solve(S, error[..., None])[..., 0]
        loss = 0.5 * (xp.linalg.slogdet(S)[1] + (error * scaled).sum(-1))
        mean = mean + seen * xp.einsum("bi,bij->bj", error, gain)
        P = P - seen[..., None] * (P @ H.T @ gain)
        return seen[:, 0] * loss, (mean, (P + xp.swapaxes(P, 1, 2)) / 2)

    def adjust(rng: Rng, x: Any, state: Any, w: Weights) -> None:
        x[..., -1] = rng.random(x.shape[:2]) < 0.9
        w["F"] = 0.8 * np.eye(states) + 0.1 * w["F"]
        state[1][...] = np.eye(states)

    shapes = {"F": (states, states), "H": (observed, states), "q": (states,), "r": (observed,)}
    sizes = (states,), (states, states)
    return Recurrence(kalman, (observed + 1,), sizes, shapes, adjust, "float64")


def hmm(states: int = 8) -> Recurrence:
    """The forward algorithm of a Gaussian hidden Markov model, in logarithms; Rabiner 1989."""

    def hmm(x: Any, state: Any, w: Any, xp: Library = NUMPY) -> Any:
        moves = w["trans"] - xp.logsumexp(w["trans"], 1)[:, None]
        emitted = -0.5 * ((x - w["mu"]) * xp.exp(-w["log_sd"])) ** 2 - w["log_sd"]
        alpha = xp.logsumexp(state[0][:, :, None] + moves, 1) + emitted
        likelihood = xp.logsumexp(alpha, -1)
        return likelihood, (alpha - likelihood[:, None],)

    def adjust(rng: Rng, x: Any, state: Any, w: Weights) -> None:
        state[0][...] = -np.log(states)

    shapes = {"trans": (states, states), "mu": (states,), "log_sd": (states,)}
    return Recurrence(hmm, (1,), ((states,),), shapes, adjust)
