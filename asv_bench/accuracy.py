"""What quantising costs two trained models: `python -m asv_bench.accuracy G2P_WHEEL SILERO_WHEEL`.

The wheels are those of g2p-en 2.1.0 and silero-vad 6.3. Only the recurrent layers are quantised.
"""

import argparse
import io
import re
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

import numbakit as nk
from asv_bench.peers import with_onnxruntime, with_torch

WORDS, SECONDS, RATE, FRAME = 1000, 300, 16000, 576
END_OF_WORD, START, STOP = 2, 2, 3

Run = Callable[..., Any]  # from x and a state to y and a state, as a layer is


def contenders(layer: Any) -> dict[str, Run]:
    module = with_torch.quantized(type(layer).__name__, layer.state_dict())

    def by_torch(x: np.ndarray, state: Any = None) -> Any:
        with torch.inference_mode():
            y, state = module(torch.from_numpy(x), state)
        return y.numpy(), state

    ours = {f"numbakit {each}": layer.quantize(each) for each in ("float16", "int8")}
    for name, small in ours.items():
        if small.kept_in_float32:
            raise RuntimeError(f"{name} is no fair contender: {small.kept_in_float32} are float32")
    return ours | {"PyTorch int8": by_torch}


def unchanged_words(wheel: Path) -> dict[str, float]:
    """The share of the commonest words in Python's help that keep their float32 pronunciation."""
    with zipfile.ZipFile(wheel) as files:
        model = dict(np.load(io.BytesIO(files.read("g2p_en/checkpoint20.npz"))))
    names = {"weight_ih": "w_ih", "weight_hh": "w_hh", "bias_ih": "b_ih", "bias_hh": "b_hh"}
    layers = [
        nk.GRU.from_state_dict({ours: model[f"{part}_{theirs}"] for ours, theirs in names.items()})
        for part in ("enc", "dec")
    ]
    counts = Counter(re.findall(r"\b[a-z]{4,}\b", " ".join(topics.values())))
    words = [word for word, _ in counts.most_common(WORDS)]

    def pronounced(word: str, encoder: Run, decoder: Run) -> list[int]:
        letters = [*(ord(letter) - ord("a") + 3 for letter in word), END_OF_WORD]
        (_, state), tokens = encoder(model["enc_emb"][letters][:, None]), [START]
        while tokens[-1] != STOP and len(tokens) < 25:
            y, state = decoder(model["dec_emb"][tokens[-1]][None, None], state)
            tokens.append((y.ravel() @ model["fc_w"].T + model["fc_b"]).argmax())
        return tokens

    expected, (encoders, decoders) = (
        [pronounced(w, *layers) for w in words],
        map(contenders, layers),
    )
    return {
        name: np.mean(
            [
                pronounced(w, encoders[name], decoders[name]) == e
                for w, e in zip(words, expected, strict=True)
            ]
        )
        for name in encoders
    }


def _voiced_bursts() -> np.ndarray:
    """Harmonics of a wandering pitch, in syllables and pauses, under noise."""
    rng, time = np.random.default_rng(0), np.arange(SECONDS * RATE // FRAME * FRAME) / RATE

    def wandering(low: float, high: float, per_second: int) -> np.ndarray:
        knots = rng.uniform(low, high, SECONDS * per_second)
        return np.interp(time * per_second, np.arange(len(knots)), knots)

    phase = 2 * np.pi * np.cumsum(wandering(90, 260, 3)) / RATE
    voice = sum(wandering(0, 1 / n, 8) * np.sin(n * phase) for n in range(1, 16))
    loudness = wandering(-0.1, 0.3, 5).clip(0) * (wandering(-1, 2, 1) > 0)
    audio = loudness * voice + 0.005 * rng.standard_normal(len(time))
    return audio.astype(np.float32).reshape(-1, FRAME)


def silero_errors(wheel: Path) -> dict[str, float]:
    """The norm of the error in the LSTM's output, over the norm of its float32 output."""
    with zipfile.ZipFile(wheel) as files, tempfile.TemporaryDirectory() as folder:
        path = files.extract("silero_vad/data/silero_vad_16k_sequence.onnx", folder)
        layer, model = nk.load(path), onnx.load(path)
    (node,) = (node for node in model.graph.node if node.op_type == "LSTM")
    model.graph.output.append(onnx.ValueInfoProto(name=node.input[0]))
    zeros = np.zeros((1, 1, layer.hidden_size), np.float32)
    feeds = {model.graph.input[0].name: _voiced_bursts(), "h": zeros, "c": zeros}
    (x,) = onnxruntime.InferenceSession(model.SerializeToString()).run([node.input[0]], feeds)
    outputs = {name: run(x)[0] for name, run in contenders(layer).items()}
    outputs["onnxruntime int8"] = with_onnxruntime.layer("LSTM", layer.state_dict(), x, bits=8)[0]()
    exact, norm = layer(x)[0], np.linalg.norm
    return {name: float(norm(y - exact) / norm(exact)) for name, y in outputs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("g2p_wheel", type=Path)
    parser.add_argument("silero_wheel", type=Path)
    args = parser.parse_args()
    words = unchanged_words(args.g2p_wheel)
    print("| Weights | g2p-en: words unchanged | Silero: error |\n|---|--:|--:|")
    for name, error in silero_errors(args.silero_wheel).items():
        print(f"| {name} | {f'{words[name]:.1%}' if name in words else ''} | {error:.2%} |")


if __name__ == "__main__":
    main()
