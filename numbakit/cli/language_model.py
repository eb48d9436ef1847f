"""A character-level language model, whose one step has an embedding, an LSTM and its head."""

from typing import Any

import numpy as np

import numbakit as nk

Weights = dict[str, np.ndarray]


class LanguageModel:
    """Predicts each next token. Tokens come as (steps, batch) arrays of numbers below `symbols`."""

    def __init__(self, symbols: int, width: int, hidden: int, rng: np.random.Generator) -> None:
        lstm = nk.LSTM(width, hidden, rng=rng)

        def step(token: Any, state: Any, w: Any) -> Any:
            h, state = lstm.step(w["embedding"][token.astype(int)], state, w["lstm"])
            logits = h @ w["readout"].T + w["readout_bias"]
            shifted = logits - nk.stop_gradient(logits.max(axis=-1, keepdims=True))
            return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)), state

        embedding = rng.standard_normal((symbols, width), np.float32)
        readout = rng.standard_normal((symbols, hidden), np.float32) / hidden**0.5
        weights = {"lstm": lstm.state_dict(), "readout": readout, "readout_bias": np.zeros(symbols)}
        self.layer = nk.Recurrent(step, {"embedding": embedding, **weights}, (), lstm.state_sizes)
        self.weights = self.layer.state_dict()

    def load(self, weights: Weights) -> None:
        self.weights = weights
        self.layer.load_state_dict(weights)

    def predict(self, tokens: np.ndarray, state: Any = None) -> tuple[np.ndarray, Any]:
        """For each token, the log-probabilities of the next; and the state to go on from."""
        return self.layer(tokens, state)

    def loss_and_gradients(self, tokens: np.ndarray, targets: np.ndarray) -> tuple[float, Weights]:
        (y, _), pullback = self.layer.vjp(tokens)
        dy = nk.scatter_add(np.zeros_like(y), targets, -1 / tokens.size, batch_dims=2)
        return surprise(y, targets) / tokens.size, pullback(dy)[2]


def surprise(log_probabilities: np.ndarray, targets: np.ndarray) -> float:
    """The summed cross-entropy, in nats."""
    return -float(nk.gather(log_probabilities, targets, batch_dims=2).sum())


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
