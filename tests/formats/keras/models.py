"""Whole models that between them have every layer. Each builder gives a model and its inputs.

Many layers sit side by side in one model, since each model takes a while to compile.
"""

import numpy as np

STEPS = 7
# Padding behind, in front, between, nowhere, and everywhere.
PRESENT = np.array(
    [[c == "x" for c in row] for row in ("xxxx...", "..xxxxx", ".x..xx.", "xxxxxxx", ".......")]
)
ROWS = len(PRESENT)
SEQUENCES = {"return_sequences": True}
EVERYTHING = {"return_sequences": True, "return_state": True}


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal((ROWS, *shape), "f4")


def padded(features):
    return normal(STEPS, features) * PRESENT[..., None]


def tokens():
    return np.random.default_rng(0).integers(1, 9, PRESENT.shape, "i4") * PRESENT


def flat(tensors):
    if isinstance(tensors, dict):
        tensors = [tensors[key] for key in sorted(tensors)]
    if not isinstance(tensors, list | tuple):
        return [tensors]
    return [each for tensor in tensors for each in flat(tensor)]


def randomized(model):
    """Keras's biases start constant. A variance stays positive."""
    rng = np.random.default_rng(0)
    for w in model.weights:
        if "float" in str(w.dtype) and "count" not in w.name:
            low = 0.2 if "variance" in w.name else -0.7
            w.assign(rng.uniform(low, 0.7, w.shape).astype("f4"))
    for layer in model._flatten_layers():
        layer.finalize_state() if hasattr(layer, "adapt") else None
    return model


def is_3(keras):
    return keras.__version__.startswith("3")


def joined(keras, ys):
    """A model has room for only so many outputs."""
    return keras.layers.Concatenate()([keras.layers.Flatten()(y) for y in flat(ys)])


def recurrent_layers(keras):
    made, x = keras.layers, keras.Input((STEPS, 3))
    backward = made.LSTM(3, go_backwards=True, **SEQUENCES)
    layers = [
        made.LSTM(4, recurrent_activation="hard_sigmoid", dropout=0.5, **EVERYTHING),
        made.GRU(3, reset_after=False, use_bias=False, go_backwards=True, **EVERYTHING),
        made.RNN(made.GRUCell(3, activation="elu"), zero_output_for_mask=True, **SEQUENCES),
        made.SimpleRNN(2, activation=made.LeakyReLU(0.1)),
        made.Bidirectional(made.GRU(2, **SEQUENCES), backward_layer=backward),
        made.Bidirectional(made.LSTM(2, **EVERYTHING), merge_mode=None),
        *(made.Bidirectional(made.SimpleRNN(2, **SEQUENCES), mode) for mode in ("sum", "mul")),
        made.Bidirectional(made.SimpleRNN(2), "ave"),
    ]
    masked = made.Masking()(x)
    ys = [made.GRU(3, **EVERYTHING)(x), *(layer(masked) for layer in layers)]
    return keras.Model(x, joined(keras, ys)), [padded(3)]


def masks(keras):
    """Each branch ends in a layer that shows which mask reached it."""
    made, ids, x = keras.layers, keras.Input((STEPS,), dtype="int32"), keras.Input((STEPS, 2))
    a, b = made.Embedding(9, 2, mask_zero=True)(ids), made.Masking()(x)
    kinds = made.Add, made.Subtract, made.Average, made.Multiply, made.Maximum, made.Minimum
    branches = [kind()([a, b]) for kind in kinds]
    branches += [made.Multiply()([a, x]), made.Maximum()([b, x, a]), made.Add()([x, a])]
    branches += [made.Concatenate()(pair) for pair in ([a, b], [a, x])]
    chain = [made.Dense(2), made.BatchNormalization(), made.LayerNormalization(), made.ReLU()]
    branches += [
        keras.Sequential([*chain, made.Dropout(0.5), made.Activation("tanh")])(a),
        made.SimpleRNN(2, **SEQUENCES)(a),
        made.Bidirectional(made.SimpleRNN(1, **SEQUENCES))(a),
        made.TimeDistributed(made.Dense(2))(b),
        made.Conv1D(2, 1)(b),
        made.Rescaling(2.0, 1.0)(b),
        made.Normalization(mean=[1.0, 2.0], variance=[2.0, 3.0])(b),
    ]
    ys = [made.GlobalAveragePooling1D()(y) for y in branches]
    model = keras.Model([ids, x], made.Concatenate()(ys))
    return model, [tokens(), padded(2)[[1, 2, 0, 4, 3]]]


def attention(keras):
    made, ids, x = keras.layers, keras.Input((STEPS,), dtype="int32"), keras.Input((STEPS, 2))
    a, b = made.Embedding(9, 2, mask_zero=True)(ids), made.Masking()(x)
    ys = [
        made.Attention()([x, x]),
        made.Attention(use_scale=True)([a, b], use_causal_mask=True, return_attention_scores=True),
        made.Attention(use_scale=True, score_mode="concat", dropout=0.5)([x, a, b]),
        made.AdditiveAttention()([b, a]),
        made.GlobalAveragePooling1D()(made.Attention()([a, b])),
    ]
    return keras.Model([ids, x], joined(keras, ys)), [tokens(), padded(2)[[1, 2, 0, 4, 3]]]


def initial_states(keras):
    made, x, h = keras.layers, keras.Input((None, 3), name="x"), keras.Input((2,), name="h")
    shown = keras.Input((None,), dtype="bool", name="shown")
    masked = made.Masking()(x)
    _, *state = made.LSTM(2, return_state=True)(masked)
    ys = [
        made.LSTM(2, **EVERYTHING)(masked, initial_state=state),
        made.GRU(2, **EVERYTHING)(x, initial_state=h, mask=shown),
        made.Bidirectional(made.GRU(2, **SEQUENCES))(masked, initial_state=[h, state[0]]),
    ]
    return keras.Model([x, h, shown], flat(ys)), [padded(3), normal(2), PRESENT[::-1]]


def sequence_layers(keras):
    made, x, v = keras.layers, keras.Input((STEPS, 4)), keras.Input((4,))
    first = {"data_format": "channels_first"}
    layers = [
        made.Conv1D(3, 3, padding="causal", dilation_rate=2, activation="relu"),
        made.Conv1D(4, 4, strides=2, padding="same", use_bias=False),
        made.Conv1D(4, 2, groups=2),
        made.SeparableConv1D(3, 2, depth_multiplier=2),
        made.DepthwiseConv1D(3, padding="same"),
        made.MaxPooling1D(3, 2, "same"),
        made.AveragePooling1D(2, padding="same"),
        made.GlobalMaxPooling1D(**first),
        made.GlobalAveragePooling1D(keepdims=True),
        made.BatchNormalization(axis=1, center=False),
        made.LayerNormalization(axis=[1, 2], scale=False),
        made.Normalization(),
        made.Normalization(axis=None, mean=2.0, variance=3.0, invert=True),
        made.Permute((2, 1)),
        made.Reshape((2, -1)),
        made.Flatten(**first),
        made.ZeroPadding1D((1, 2)),
        made.Cropping1D((2, 0)),
        made.UpSampling1D(2),
        made.Softmax(axis=1),
        made.PReLU(shared_axes=[1]),
    ]
    ys = [layer(x) for layer in layers] + [made.RepeatVector(3)(v), made.Add()([x, v])]
    ys += [made.Dot(1, normalize=True)([v, v + 1.0]), made.Dot((2, 1))([x, v])]
    ys += [made.Dot(1)([x, x]), made.Concatenate(axis=1)([x, x]), x[:, -1, ::2] * 2.0 - v[:, 2:]]
    return keras.Model([x, v], joined(keras, ys)), [normal(STEPS, 4), normal(4)]


def image_layers(keras):
    made, x = keras.layers, keras.Input((6, 5, 2))
    layers = [
        made.Conv2D(3, (3, 2), strides=(2, 1), padding="same", activation="softmax"),
        made.Conv2D(2, 2, dilation_rate=(2, 1)),
        made.SeparableConv2D(3, 2),
        made.DepthwiseConv2D(2, depth_multiplier=2),
        made.MaxPooling2D(),
        made.AveragePooling2D(3, 2, "same"),
        made.GlobalMaxPooling2D(),
        made.GlobalAveragePooling2D(data_format="channels_first"),
        made.ZeroPadding2D(((1, 0), (0, 2)), data_format="channels_first"),
        made.Cropping2D(1),
        made.SpatialDropout2D(0.5),
        made.TimeDistributed(made.Conv1D(2, 2)),
        made.TimeDistributed(keras.Sequential([made.BatchNormalization(), made.GRU(2)])),
    ]
    return keras.Model(x, joined(keras, [layer(x) for layer in layers])), [normal(6, 5, 2)]


def activations(keras):
    made, x = keras.layers, keras.Input((6,))
    names = "elu selu gelu swish mish softplus softsign softmax exponential hard_sigmoid sigmoid"
    if is_3(keras):
        names += (
            " silu hard_silu leaky_relu relu6 log_softmax celu hard_tanh log_sigmoid tanh_shrink"
        )
    layers = [made.Activation(name) for name in names.split() if hasattr(keras.activations, name)]
    layers += [made.ReLU(2.0, 0.1, 0.5), made.LeakyReLU(0.2), made.ELU(0.5), made.Identity()]
    layers += [made.GaussianNoise(1.0), made.GaussianDropout(0.5), made.AlphaDropout(0.5)]
    layers += [made.ActivityRegularization(0.1), made.Dense(2, made.ReLU(1.0), use_bias=False)]
    if is_3(keras):
        layers.append(made.LayerNormalization(rms_scaling=True))
    return keras.Model(x, made.Concatenate()([layer(x) for layer in layers])), [2 * normal(6)]


def operations(keras):
    """Functions on tensors, which Keras saves as layers."""
    import tensorflow as tf

    x, ops = keras.Input((STEPS, 2)), keras.ops if is_3(keras) else tf
    renamed = {"concatenate": "concat"} | {
        n: f"reduce_{n}" for n in ["any", "all", "sum", "mean", "max"]
    }

    def op(name):
        return getattr(ops, name if is_3(keras) else renamed.get(name, name))

    shown, first = ops.not_equal(x, 0.0), x[:, :, :1]
    flags = [ops.logical_and(shown, shown[:, ::-1]), ops.logical_or(shown, ops.zeros_like(shown))]
    flags += [op(name)(shown, axis=1) for name in ("any", "all")]
    ys = [ops.cast(each, "float32") for each in flags]
    ys += [op(name)(x, axis=1, keepdims=True) for name in ("sum", "mean", "max")]
    ys += [-x / (2.0 + ops.sigmoid(first)), ops.divide(ops.tanh(x), 2.0), ops.nn.relu(x)]
    ys += [
        op("concatenate")([x, ops.ones_like(first)], axis=2),
        x[:, None, -1] * np.float32([1, 2]),
    ]
    ys += [ops.expand_dims(ops.squeeze(first, axis=2), axis=1) - x[:, :2, :1]]
    return keras.Model(x, joined(keras, ys)), [padded(2)]


def nested_and_shared(keras):
    made, x = keras.layers, keras.Input((None, 3), name="x")
    ids = keras.Input((None,), name="ids")  # floats, as by default
    shared, inner = made.Dense(3, name="shared"), [keras.Input((None, 3)) for _ in range(2)]
    frozen, scaled = made.Dense(3, trainable=False), made.Normalization()
    scaled.adapt(normal(STEPS, 3))
    block = keras.Sequential([scaled, made.BatchNormalization(), frozen, shared])
    total = made.Add()([block(inner[0]), inner[1]])
    pair = keras.Model(inner, [total, made.GRU(2)(inner[1])])
    words = keras.Sequential([made.Embedding(9, 3, mask_zero=True), made.SpatialDropout1D(0.5)])
    a, first = pair([x, words(ids)])
    b, second = pair([a, x])
    ys = {"b": keras.Sequential([shared])(b), "a": made.Concatenate()([first, second])}
    return keras.Model({"x": x, "ids": ids}, ys), {"x": normal(STEPS, 3), "ids": tokens()}


def causal(keras):
    """Nothing in it looks ahead."""
    made, ids = keras.layers, keras.Input((None,), dtype="int32", name="ids")
    x, who = keras.Input((None, 3), name="x"), keras.Input((2,), name="who")
    words = made.Embedding(9, 3, mask_zero=True)(ids)
    conv = made.Conv1D(3, 3, padding="causal", dilation_rate=2, activation="tanh", name="conv")
    near = made.Add()([x, made.BatchNormalization()(conv(conv(x)))])
    near = made.TimeDistributed(made.Flatten())(made.Reshape((-1, 3, 1))(near))
    read = made.LSTM(2, name="lstm", **SEQUENCES)(words)
    start = made.Dense(2)(who)
    both = made.GRU(2, name="gru", **SEQUENCES)(made.Concatenate()([near, read]), start)
    ys = [
        made.Dense(2, "softmax", name="each")(both),
        made.Dense(1, name="last")(made.SimpleRNN(2, name="rnn")(words, initial_state=start)),
    ]
    return keras.Model([ids, x, who], ys), [tokens(), normal(STEPS, 3), normal(2)]


BUILDERS = [
    *(recurrent_layers, masks, attention, initial_states, sequence_layers, image_layers),
    *(activations, operations, nested_and_shared, causal),
]
