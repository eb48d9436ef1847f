"""Writes a model with masks, and its results, with Keras 3: `write_masked.py FILE`."""

import sys

import keras
import numpy as np
from keras import layers

rng = np.random.RandomState(0)
ids, x = keras.Input((None,), dtype="int32", name="ids"), keras.Input((None, 2), name="x")
words, numbers = layers.Embedding(5, 2, mask_zero=True)(ids), layers.Masking()(x)
read = layers.GRU(2, return_sequences=True, name="gru")(layers.Multiply()([words, numbers]))
by_hand = layers.SimpleRNN(2, return_sequences=True)(x, mask=keras.ops.not_equal(ids, 0))
ends = [layers.SimpleRNN(2, return_sequences=True)(y) for y in (read, by_hand)]
model = keras.Model([ids, x], layers.Dense(2, name="head")(layers.Concatenate()(ends)))
model.set_weights([rng.uniform(-1, 1, weight.shape) for weight in model.get_weights()])
model.save(sys.argv[1])
present = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1]], "i4")
inputs = {"ids": rng.randint(1, 5, (3, 5), "i4") * present}
inputs["x"] = (rng.standard_normal((3, 5, 2)) * present[[2, 0, 1], :, None]).astype("f4")
np.savez(sys.argv[1] + ".npz", **inputs, y=model.predict(list(inputs.values())))
