"""The table of workloads, which feeds both asv and the race."""

import numpy as np

from .cells import cell_inference, cell_training
from .copies import gemm, slice_assign, slice_grad, split_and_concat, strided_slice, tile_and_grad
from .layers import (
    block_op,
    inference,
    int8_inference,
    module_training,
    one_step,
    ragged,
    stack,
    training,
)
from .lookups import (
    add_points,
    bags,
    gather_columns,
    gather_grad,
    gather_points,
    gather_rows,
    scatter_max,
)
from .models import deepcut, forecaster, keras_forecaster, one_frame, silero, silero_callers, tagger
from .narrow_steps import allpole, compressor, garch, hbv, hmm, holt_winters, kalman, rk4
from .new_shapes import NEW_SHAPES
from .recurrences import inference_rows, training_rows
from .tensor_steps import attention, deltanet, ltc, mamba, sampler, tcn
from .workloads import Workload

_CELLS = "LSTM", "GRU"
# (T, B, I, H)
_LAYERS = [
    (100, 1, 64, 64),
    (100, 1, 256, 256),
    (100, 1, 512, 512),
    (100, 8, 128, 128),
    (100, 32, 128, 128),
    (50, 64, 256, 256),
    (50, 64, 512, 512),
]
_ODD_LAYERS = [
    (137, 1, 40, 100),
    (61, 3, 300, 333),
    (83, 13, 57, 91),
    (29, 50, 200, 410),
    (20, 301, 24, 50),
]
_STEPS = [
    ("tanh RNN", (200, 1, 32, 128)),
    ("tanh RNN", (100, 32, 128, 128)),
    ("layer-norm LSTM", (100, 1, 128, 128)),
    ("layer-norm LSTM", (100, 16, 128, 256)),
    ("minGRU", (500, 8, 64, 128)),
    ("hard GRU", (200, 1, 42, 96)),
    ("hard GRU", (100, 32, 64, 128)),
    ("amp", (2048, 1, 1, 20)),
    ("amp", (1024, 16, 1, 40)),
]
_ODD_STEPS = [
    ("tanh RNN", (333, 5, 19, 75)),
    ("layer-norm LSTM", (150, 3, 11, 37)),
    ("layer-norm LSTM", (41, 27, 100, 150)),
    ("minGRU", (1001, 1, 90, 301)),
    ("hard GRU", (120, 7, 13, 29)),
    ("amp", (700, 2, 3, 57)),
]
# A recurrence, T and B
_NARROW = [
    (garch(), 1000, 2000),
    (garch(), 100000, 1),
    (holt_winters(), 200, 4000),
    (hbv(), 730, 1600),
    (hbv(), 20000, 1),
    (compressor(), 200000, 1),
    (compressor(), 16000, 32),
    (allpole(), 100000, 1),
    (allpole(), 16000, 32),
    (rk4(), 200, 1024),
    (rk4(), 10000, 1),
    (kalman(), 200, 256),
    (kalman(), 10000, 1),
    (hmm(), 500, 256),
    (hmm(), 50000, 1),
]
_ODD_NARROW = [
    (garch(), 3001, 37),
    (holt_winters(7), 365, 301),
    (hbv(), 1461, 13),
    # In float32, rounding would decide between attack and release at a near tie.
    (compressor(2)._replace(dtype="float64"), 22050, 3),
    (allpole(11), 8001, 5),
    (rk4(10), 333, 75),
    (kalman(3, 1), 501, 19),
    (hmm(5), 2003, 7),
]
_TENSOR = [
    (mamba(), 256, 16),
    (mamba(), 2000, 1),
    (deltanet(), 256, 16),
    (deltanet(), 2000, 1),
    (ltc(), 64, 32),
    (tcn(), 8000, 1),
    (tcn(), 2000, 8),
    (attention(), 50, 32),
    (sampler(), 2000, 1),
]
_ODD_TENSOR = [
    (mamba(90, 12, 6), 301, 5),
    (deltanet(50, 23), 199, 7),
    (ltc(5, 19), 101, 13),
    (tcn(11, 6), 3001, 3),
    (attention(20, 75, 27), 41, 11),
    (sampler(97, 100), 501, 3),
]

SUITES: dict[str, list[Workload]] = {
    "gather": [
        gather_rows(2000, 1),
        gather_rows(2000, 10),
        gather_rows(2000, 10, ordered=True),
        *(gather_rows(2000, width) for width in (20, 63, 64, 65, 100)),
        gather_rows(2000, 128, ordered=True),
        gather_rows(200, 1000),
        gather_rows(20, 10000),
        gather_rows(20000, 10),
        gather_rows(1000000, 1),
        gather_rows(500000, 16),
        gather_rows(200000, 128),
        gather_columns(1024, 4096, 4096),
        gather_grad(200000, 64, 50000),
        gather_grad(4096, 128, 256),
        gather_grad(1000000, 1, 1000),
    ],
    "reducing": [
        bags("sum", 2048, 30, (1000000, 64)),
        bags("mean", 4096, 20, (1000000, 16)),
        bags("sum", 100000, 10, (100000, 128), weighted=True),
        bags("max", 100000, 10, (100000, 32)),
        bags("sum", 200000, 8, (1000000, 3), weighted=True),
        bags("sum", 32, 20, (10000, 64)),
        scatter_max(1000000, 32, 100000),
        scatter_max(2000000, 1, 1000),
        gather_points(1000000, (2048, 2048)),
        gather_points(200000, (512, 512, 16)),
        add_points(2000000, (256, 256)),
        add_points(2000000, (4096, 4096)),
    ],
    "copies": [
        strided_slice("f4", (256, 256, 256), np.s_[::2, ::2, ::2]),
        strided_slice("f4", (2048, 2048), np.s_[::-1, ::-1]),
        strided_slice("u1", (2160, 3840, 3), np.s_[..., ::-1]),
        strided_slice("u1", (2160, 3840, 3), np.s_[::2, ::2]),
        strided_slice("f4", (4000000, 3), np.s_[:, 1]),
        strided_slice("f4", (16, 128, 128, 32), np.s_[:, 1:-1, 1:-1]),
        slice_grad((256, 256, 256), np.s_[::2, ::2, ::2]),
        slice_assign((256, 256, 256), np.s_[::2, ::2, ::2]),
        strided_slice("f4", (2048, 2048), order=(1, 0)),
        *tile_and_grad((256, 256), (8, 8)),
        *tile_and_grad((500000, 1), (1, 8)),
        *tile_and_grad((1000, 3), (4, 300)),
        *tile_and_grad((3, 4, 3, 4, 3, 4, 3), (2,) * 7),
        *split_and_concat((2048, 2048), 4),
        *split_and_concat((1000000, 4), 4),
        *split_and_concat((4096, 1024), 256),
    ],
    "new-shapes": NEW_SHAPES,
    "lstm": [inference("LSTM", sizes) for sizes in _LAYERS],
    "lstm-training": [training("LSTM", sizes) for sizes in _LAYERS],
    "gru": [inference("GRU", sizes) for sizes in _LAYERS],
    "gru-training": [training("GRU", sizes) for sizes in _LAYERS],
    "torch-lstm": [module_training("LSTM", sizes) for sizes in _LAYERS],
    "torch-gru": [module_training("GRU", sizes) for sizes in _LAYERS],
    "streaming": [
        one_step(cell, *sizes) for cell in _CELLS for sizes in ((16, 32), (128, 128), (256, 256))
    ],
    "cells": [cell_inference(*row) for row in _STEPS],
    "cells-training": [cell_training(*row) for row in _STEPS],
    "narrow": inference_rows(_NARROW),
    "narrow-training": training_rows(_NARROW),
    "tensor": inference_rows(_TENSOR),
    "tensor-training": training_rows(_TENSOR),
    "streaming-models": [
        silero(),
        one_frame("DTLN 1", "dtln_1.onnx", input_2=(1, 1, 257), input_3=(1, 2, 128, 2)),
        one_frame("DTLN 2", "dtln_2.onnx", input_4=(1, 1, 512), input_5=(1, 2, 128, 2)),
        one_frame(
            "GTCRN",
            "gtcrn_simple.onnx",
            mix=(1, 257, 1, 2),
            conv_cache=(2, 1, 16, 16, 33),
            tra_cache=(2, 3, 1, 1, 16),
            inter_cache=(2, 1, 33, 16),
        ),
    ],
    "sequence-models": [
        deepcut(1),
        forecaster((1, 60, 8), 64),
        tagger((16, 40), (5000, 64), 128, 17),
    ],
    "keras-models": [keras_forecaster(cell, (1, 60, 8), 64) for cell in _CELLS],
    "many-streams": [silero_callers(256)],
    "small-layers": [
        inference("LSTM", (2048, 1, 1, 20)),
        inference("LSTM", (64, 1, 1, 40)),
        inference("GRU", (2048, 1, 1, 8)),
        inference("GRU", (100, 256, 8, 16)),
        inference("LSTM", (128, 4, 9, 32)),
    ],
    "int8": [int8_inference(cell, sizes) for cell in _CELLS for sizes in _LAYERS[1:]],
    "options": [
        stack("LSTM", (100, 1, 128, 128)),
        stack("LSTM", (100, 16, 128, 128)),
        ragged("LSTM", (100, 32, 128, 128)),
        ragged("LSTM", (50, 64, 256, 256)),
    ],
    "block-ops": [
        *(block_op("BlockLSTM", sizes) for sizes in _LAYERS[:6]),
        *(
            block_op(op, (1, *sizes))
            for op in ("LSTMBlockCell", "GRUBlockCell")
            for sizes in ((1, 64, 64), (32, 128, 128), (64, 512, 512))
        ),
    ],
    # Sizes that are not round show whether the speed holds between the rows above.
    "gather-odd": [
        gather_rows(777, 3),
        gather_rows(5003, 37),
        gather_rows(1234, 300),
        gather_rows(70001, 7),
        gather_rows(3001, 50, rows=2503),
        gather_rows(9001, 96, rows=20011),
        gather_rows(100003, 1, rows=150001),
        gather_columns(3, 300001, 11),
        gather_columns(2500, 777, 1999),
        gather_grad(30011, 50, 9973),
        gather_grad(250007, 3, 100003),
    ],
    "reducing-odd": [
        bags("sum", 777, 13, (50021, 37)),
        bags("mean", 30011, 3, (9973, 100)),
        bags("sum", 50, 4001, (200003, 20), weighted=True),
        bags("sum", 100003, 11, (100003, 1), weighted=True),
        bags("max", 5003, 29, (70001, 7)),
        scatter_max(300007, 5, 20011),
        gather_points(70001, (301, 777, 3)),
        add_points(500009, (1001, 613)),
    ],
    "copies-odd": [
        strided_slice("u1", (1081, 1923, 4), np.s_[:, ::-1, 2::-1]),
        strided_slice("i2", (3000001, 2), np.s_[::3, 0]),
        strided_slice("f8", (1203, 1501), np.s_[5:-7:3, ::-5]),
        strided_slice("f4", (300007, 11), np.s_[:, 2:9]),
        strided_slice("f4", (1777, 1301), order=(1, 0)),
        strided_slice("u1", (1081, 1923, 3), order=(2, 0, 1)),
        strided_slice("u1", (1081, 1923, 3), order=(1, 0, 2)),
        strided_slice("f4", (9, 37, 61, 67), order=(0, 2, 3, 1)),
        slice_grad((13, 101, 103, 19), np.s_[:, 1:-1, 2:-2]),
        slice_grad((1203, 1501), np.s_[:, 1::3]),
        slice_assign((701, 903, 3), np.s_[..., 1]),
        *tile_and_grad((301, 77), (5, 13)),
        *tile_and_grad((200003, 2), (1, 5)),
        *tile_and_grad((1, 1001), (2003, 1)),
        *tile_and_grad((10007, 1), (1, 211)),
        *split_and_concat((500009, 6), 3),
        *split_and_concat((3001, 999), 37),
        *split_and_concat((3000, 999), 100, axis=0),
    ],
    "layers-odd": [inference(cell, sizes) for cell in _CELLS for sizes in _ODD_LAYERS],
    "training-odd": [training(cell, sizes) for cell in _CELLS for sizes in _ODD_LAYERS],
    "cells-odd": [make(*row) for make in (cell_inference, cell_training) for row in _ODD_STEPS],
    "narrow-odd": inference_rows(_ODD_NARROW) + training_rows(_ODD_NARROW),
    "tensor-odd": inference_rows(_ODD_TENSOR) + training_rows(_ODD_TENSOR),
    "small-odd": [
        inference("LSTM", (301, 1, 6, 13)),
        inference("LSTM", (90, 19, 3, 27)),
        inference("GRU", (50, 1, 40, 24)),
        inference("GRU", (500, 3, 2, 45)),
        inference("LSTM", (200, 1, 10, 50)),
    ],
    "int8-odd": [int8_inference(cell, sizes) for cell in _CELLS for sizes in _ODD_LAYERS],
    "streaming-odd": [
        one_step(cell, *sizes) for cell in _CELLS for sizes in ((13, 50), (80, 200), (333, 411))
    ],
}


def _large_moves(side: int) -> list[Workload]:
    """On matrices of this side, to outgrow a device's caches and the cost of a launch."""
    shape = side, side
    return [
        gather_rows(side**2 // 128, 128),
        gather_rows(side**2 // 128, 127),
        gather_columns(side // 2, *shape),
        strided_slice("f4", shape, np.s_[1:-1, 4:-4]),
        strided_slice("f4", shape, np.s_[::-1, ::-2]),
        strided_slice("f4", shape, order=(1, 0)),
        slice_grad(shape, np.s_[4:-4, 4:-4]),
        slice_assign(shape, np.s_[::2]),
        *tile_and_grad((side // 8, side // 8), (8, 8)),
        *tile_and_grad((side**2 // 8, 1), (1, 8)),
        *split_and_concat(shape, 4),
        *split_and_concat(shape, 256),
    ]


_MOST_GPU_STEPS = 1000  # JAX launches each, so longer rows would take minutes to race
_GPU_STEPS = [row for row in _STEPS if row[1][0] <= _MOST_GPU_STEPS]
_GPU_NARROW = [row for row in _NARROW if row[1] <= _MOST_GPU_STEPS]

DEVICE_SUITES: dict[str, dict[str, list[Workload]]] = {
    "cuda": {
        "large-moves": _large_moves(16384),
        "gemm": [gemm(size) for size in (512, 4096)],
        "bags": [each for each in SUITES["reducing"] if each.job == "gather_reduce"],
        **{
            name: SUITES[name]
            for name in ("gather", "copies", "lstm", "lstm-training", "gru", "gru-training")
        },
        "cells": [cell_inference(*row) for row in _GPU_STEPS],
        "cells-training": [cell_training(*row) for row in _GPU_STEPS],
        "narrow": inference_rows(_GPU_NARROW),
        "narrow-training": training_rows(_GPU_NARROW),
        "tensor": inference_rows([row for row in _TENSOR if row[1] <= _MOST_GPU_STEPS]),
    },
    "sycl": {"large-moves": _large_moves(4096), "gemm": [gemm(2048)]},
}
