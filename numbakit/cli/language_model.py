"""A character-level language model, trained by hand: gather, LSTM, gemm and their gradients."""

from typing import Any

import numpy as np

import numbakit as nk

Weights = dict[str, np.ndarray]


class LanguageModel:
    """Predicts each next token. Tokens come as (steps, batch) arrays of numbers below `symbols`."""

    def __init__(self, symbols: int, width: int, hidden: int, rng: np.random.Generator) -> None:
        self.lstm = nk.LSTM(width, hidden, rng=rng)
        self.weights = {
            "embedding": rng.standard_normal((symbols, width), np.float32),
            "readout": rng.standard_normal((symbols, hidden), np.float32) / hidden**0.5,
            "readout_bias": np.zeros(symbols, np.float32),
            **self.lstm.state_dict(),
        }

    def load(self, weights: Weights) -> None:
        self.weights = weights
        self.lstm.load_state_dict({key: weights[key] for key in weights if key.endswith("_l0")})

    def predict(self, tokens: np.ndarray, state: Any = None) -> tuple[np.ndarray, Any]:
        """For each token in turn, the probabilities of the next; and the state to go on from."""
        y, state = self.lstm(nk.gather(self.weights["embedding"], tokens), state)
        return self._read_out(y.reshape(tokens.size, -1)), state

    def loss_and_gradients(self, tokens: np.ndarray, targets: np.ndarray) -> tuple[float, Weights]:
        embedding, readout = self.weights["embedding"], self.weights["readout"]
        (y, _), pullback = self.lstm.vjp(nk.gather(embedding, tokens))
        features = y.reshape(tokens.size, -1)
        probabilities = self._read_out(features)
        loss = surprise(probabilities, targets) / tokens.size

        d_logits = nk.scatter_add(probabilities, targets.ravel(), -1, batch_dims=1)
        d_logits /= tokens.size
        dx, _, gradients = pullback(nk.gemm(d_logits, readout).reshape(y.shape))
        return loss, {
            "embedding": nk.gather_grad(dx, tokens, embedding.shape),
            "readout": nk.gemm(d_logits, features, trans_a=True),
            "readout_bias": d_logits.sum(axis=0),
            **gradients,
        }

    def _read_out(self, features: np.ndarray) -> np.ndarray:
        logits = nk.gemm(features, self.weights["readout"], trans_b=True)
        logits += self.weights["readout_bias"]
        logits -= logits.max(axis=1, keepdims=True)
        odds = np.exp(logits, out=logits)
        odds /= odds.sum(axis=1, keepdims=True)
        return odds


def surprise(probabilities: np.ndarray, targets: np.ndarray) -> float:
    """The summed cross-entropy, in nats."""
    of_targets = nk.gather(probabilities, targets.ravel(), batch_dims=1)
    return -float(np.log(np.maximum(of_targets, np.finfo(np.float32).tiny)).sum())


class Adam:
    def __init__(self, weights: Weights) -> None:
        self.steps = 0
        self.means = {key: np.zeros_like(weight) for key, weight in weights.items()}
        self.squares = {key: np.zeros_like(weight) for key, weight in weights.items()}

    def update(self, weights: Weights, gradients: Weights, rate: float) -> Weights:
        self.steps += 1
        rate *= (1 - 0.999**self.steps) ** 0.5 / (1 - 0.9**self.steps)
        updated = {}
        for key, gradient in gradients.items():
            mean, square = self.means[key], self.squares[key]
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient * gradient - square)
            updated[key] = weights[key] - rate * mean / (np.sqrt(square) + 1e-8)
        return updated
