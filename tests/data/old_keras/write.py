"""Writes a model and its results with whichever old Keras is installed: `write.py FILE`."""

import sys

import keras
import numpy as np
from keras import layers

rng = np.random.RandomState(0)
inner = keras.models.Sequential()  # before Keras 2.2.3, its config has no name
inner.add(layers.GRU(2, return_sequences=True, name="gru", input_shape=(None, 3)))
model = keras.models.Sequential()
model.add(layers.LSTM(3, return_sequences=True, name="lstm", input_shape=(None, 2)))
model.add(inner)
model.add(layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True), name="both"))
model.add(layers.Dense(2, name="head"))
for layer in model.layers:
    layer.set_weights([rng.uniform(-1, 1, weight.shape) for weight in layer.get_weights()])
model.save(sys.argv[1])
x = 2 * rng.standard_normal((2, 4, 2)).astype("f4")
np.savez(sys.argv[1] + ".npz", x=x, y=model.predict(x))
