"""Trains the model of the tutorial on trained models, which counts to 99 in words. Needs Keras 3.

It writes counter.keras, and counter.npz with the alphabet and Keras's outputs for one text.
"""

from pathlib import Path

import keras
import numpy as np

SMALL = [
    *("", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"),
    *("ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen"),
    *("eighteen", "nineteen"),
]
TENS = ["", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
CHARACTERS = 120  # in one example


def in_words(number: int) -> str:
    tens, units = divmod(number, 10)
    return SMALL[number] if number < 20 else f"{TENS[tens]}-{SMALL[units]}".rstrip("-")


def counting_from(start: int) -> str:
    numbers = (n % 99 + 1 for n in range(start - 1, start + CHARACTERS))
    return ", ".join(map(in_words, numbers))[:CHARACTERS]


def main() -> None:
    keras.utils.set_random_seed(0)
    texts = [counting_from(start) for start in range(1, 100)]
    alphabet = "".join(sorted(set("".join(texts))))
    tokens = np.array([[alphabet.index(character) for character in text] for text in texts])
    layers = [
        keras.Input((None,), dtype="int32"),
        keras.layers.Embedding(len(alphabet), 16, name="embedding"),
        keras.layers.GRU(48, return_sequences=True, name="gru"),
        keras.layers.Dense(len(alphabet), activation="softmax", name="head"),
    ]
    model = keras.Sequential(layers)
    rate = keras.optimizers.schedules.CosineDecay(0.02, decay_steps=2100)
    model.compile(keras.optimizers.Adam(rate, clipnorm=1), "sparse_categorical_crossentropy")
    model.fit(tokens[:, :-1], tokens[:, 1:], batch_size=16, epochs=300, verbose=2)

    folder = Path(__file__).parent
    keras.Sequential(layers).save(folder / "counter.keras")  # without the optimiser's state
    probabilities = model.predict(tokens[46:47], verbose=0)[0]
    np.savez(folder / "counter.npz", alphabet=alphabet, text=texts[46], probabilities=probabilities)


if __name__ == "__main__":
    main()
