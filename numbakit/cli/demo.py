"""`demo`: train the language model on a text, then test it and let it write."""

import sys
import time
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tqdm import trange

import numbakit as nk
from numbakit.cli.language_model import Adam, LanguageModel, surprise

WIDTH, HIDDEN, BATCH, WINDOW, RATE = 32, 128, 32, 64, 5e-3
SHORTEST_TEXT, SAMPLE_LENGTH, TEMPERATURE = 1000, 400, 0.7


def run(path: Path | None, steps: int) -> None:
    text = "\n".join(topics.values()) if path is None else read_text(path)
    alphabet = sorted(set(text))
    numbers = {character: number for number, character in enumerate(alphabet)}
    tokens = np.fromiter(map(numbers.get, text), np.int32, len(text))
    training, held_out = np.split(tokens, [len(tokens) * 9 // 10])
    print(f"Text: {len(text):,} characters, {len(alphabet)} distinct; the last 10% is held out.")

    rng = np.random.default_rng(0)
    model = LanguageModel(len(alphabet), WIDTH, HIDDEN, rng)
    print("Loading the kernels, which the first run compiles...", flush=True)
    model.loss_and_gradients(*draw_batch(training, rng))
    start = time.perf_counter()
    train(model, training, steps, rng)
    seconds = time.perf_counter() - start
    print(f"Speed: {steps * BATCH * WINDOW / seconds:,.0f} characters per second in training")
    print(f"Held-out loss: {mean_loss(model, held_out):.3f} nats per character")
    sample = generate(model, held_out[:WINDOW], rng)
    print("Sample:\n\n" + "".join(alphabet[token] for token in sample))


def read_text(path: Path) -> str:
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path} is not UTF-8 text ({error.reason}); save it as UTF-8")
    if "\0" in text:
        sys.exit(f"error: {path} is not UTF-8 text (it holds NUL bytes); save it as UTF-8")
    if len(text) < SHORTEST_TEXT:
        sys.exit(f"error: {path} is too short: {len(text)} characters, of {SHORTEST_TEXT} needed")
    return text


def draw_batch(tokens: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Random windows of the text, and the same windows one character later."""
    starts = rng.integers(len(tokens) - WINDOW, size=BATCH)
    windows = nk.gather(tokens, np.arange(WINDOW + 1)[:, None] + starts)
    return windows[:-1], windows[1:]


def train(model: LanguageModel, tokens: np.ndarray, steps: int, rng: np.random.Generator) -> None:
    optimiser = Adam(model.weights)
    progress = trange(steps, desc="Training", unit="step")
    for step in progress:
        loss, gradients = model.loss_and_gradients(*draw_batch(tokens, rng))
        rate = RATE * min(1, 4 * (1 - step / steps))  # eased off over the last quarter
        model.load(optimiser.update(model.weights, gradients, rate))
        progress.set_postfix(loss=f"{loss:.2f}", refresh=False)


def mean_loss(model: LanguageModel, tokens: np.ndarray) -> float:
    """The loss over a whole text, read in pieces with the state carried along."""
    total, state = 0.0, None
    for start in range(0, len(tokens) - 1, BATCH * WINDOW):
        piece = tokens[start : start + BATCH * WINDOW + 1, None]
        predicted, state = model.predict(piece[:-1], state)
        total += surprise(predicted, piece[1:])
    return total / (len(tokens) - 1)


def generate(model: LanguageModel, prompt: np.ndarray, rng: np.random.Generator) -> list[int]:
    sample, stream = [], model.layer.stream()
    predicted = stream(prompt)[-1]
    for _ in range(SAMPLE_LENGTH):
        odds = np.exp(predicted.astype(np.float64) / TEMPERATURE)
        sample.append(int(rng.choice(len(odds), p=odds / odds.sum())))
        predicted = stream.step(sample[-1])
    return sample
