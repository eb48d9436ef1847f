"""Wrote this folder, when run in it with commit adccc17 of numbakit on PYTHONPATH."""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import numbakit as nk
import numbakit.torch

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))  # only now, for the steps alone
from tests.pickled_steps import echo, elman

rng = np.random.default_rng(0)
torch.manual_seed(0)


def drawn(*shape):
    return rng.uniform(-0.5, 0.5, shape).astype(np.float32)


x = 4 * drawn(5, 2, 4)
flat = {"in": drawn(4, 8), "back": drawn(8, 8), "bias": drawn(8)}
tree = {"cell": {"in": drawn(4, 8)}, "heads": {0: {"out": drawn(8, 3)}}}
changed = {"batch_first": True, "reverse": True, "dtype": "float64", "engine": "blas"}
stacked = {"num_layers": 2, "bias": False, "dropout": 0.25, "activation": "relu"}
layers = {
    "lstm": nk.LSTM(4, 8, rng=rng),
    "lstm_options": nk.LSTM(
        4,
        8,
        bidirectional=True,
        proj_size=3,
        peepholes=True,
        cell_clip=0.25,
        activation="softsign",
        gate_activation="hard_sigmoid",
        rng=rng,
    ),
    "gru": nk.GRU(4, 8, rng=rng),
    "gru_options": nk.GRU(
        4, 8, reset_after=False, gate_activation="legacy_hard_sigmoid", **changed, rng=rng
    ),
    "rnn": nk.RNN(4, 8, rng=rng),
    "rnn_options": nk.RNN(4, 8, **stacked, **changed, rng=rng),
    "recurrent": nk.Recurrent(elman, flat, 4, (8,)),
    "recurrent_options": nk.Recurrent(elman, flat, 4, (8,), **changed),
    "nested": nk.Recurrent(echo, tree, 4, (8, 3)),
    "nested_float64": nk.Recurrent(echo, tree, 4, (8, 3), dtype="float64"),
}
for small in ("int8", "float16"):
    for name in ("lstm", "lstm_options", "gru", "rnn", "recurrent", "nested_float64"):
        layers[f"{name}_{small}"] = layers[name].quantize(small)

# Weights that a later rule might round otherwise, or leave in float32.
uneven = nk.RNN(4, 8, activation="relu", rng=rng)
weights = uneven.state_dict()
weights["weight_hh_l0"] = 0.95 * np.eye(8) + weights["weight_hh_l0"] / 20
weights["weight_ih_l0"][:, 0] *= 1e-7
uneven.load_state_dict(weights)
layers |= {f"uneven_{small}": uneven.quantize(small) for small in ("int8", "float16")}

results = {"x": x}
for name, layer in layers.items():
    Path(f"{name}.pickle").write_bytes(pickle.dumps(layer))
    if not isinstance(layer, nk.Recurrent):
        layer.save(f"{name}.safetensors")
    results |= {name: layer(x)[0], f"{name}/repr": repr(layer)}
    results |= {f"{name}/weights/{key}": w for key, w in layer.state_dict().items()}

for name in ("lstm", "rnn", "nested", "gru_int8", "recurrent_float16"):
    (stream := layers[name].stream(2))(x)
    Path(f"stream_{name}.pickle").write_bytes(pickle.dumps(stream))
    results[f"stream_{name}"] = stream(x)

modules = {
    "torch_lstm": numbakit.torch.LSTM(4, 8, 2, proj_size=3),
    "torch_gru": numbakit.torch.GRU(4, 8, bidirectional=True),
    "torch_rnn": numbakit.torch.RNN(4, 8, nonlinearity="relu"),
    "torch_recurrent": numbakit.torch.Recurrent(elman, flat, 4, (8,), reverse=True),
    "torch_nested": numbakit.torch.Recurrent(echo, tree, 4, (8, 3)),
}
for name, module in modules.items():
    torch.save(module, f"{name}.pt")
    (y := module(torch.tensor(x))[0]).sum().backward()
    results[name] = y.detach().numpy()
    results |= {f"{name}/grads/{key}": w.grad.numpy() for key, w in module.named_parameters()}

np.savez_compressed("results.npz", **results)
