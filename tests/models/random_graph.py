"""Random ONNX graphs, in which moves, windows, products and loops meet in every order."""

import numpy as np

from tests.conftest import peer
from tests.models.onnx_checks import normal, session


class RandomGraph:
    """Each method adds some nodes, which stay if onnxruntime runs them."""

    def __init__(self, seed, shape=None):
        self.onnx, self.rng = peer("onnx"), np.random.default_rng(seed)
        count = self.pick(1, 2, 4) if shape else self.pick(4, 8, 14)
        shape = shape or [self.pick(1, 1, 2, 3), *(self.size() for _ in range(self.pick(2, 2, 3)))]
        self.x, self.nodes, self.stored = normal(self.rng, *shape), [], {}
        self.values = {"x": self.x}
        moves = [self.transpose, self.reshape, self.slice, self.pad, self.join, self.scatter]
        work = [self.pointwise, self.reduce, self.dense, self.convolve, self.convolve, self.pool]
        for _ in range(count):
            self.attempt(self.pick(*moves, *work, self.recur, self.scan, self.gather, self.resize))
        self.outputs = list(dict.fromkeys([list(self.values)[-1], self.pick(*self.values)]))

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self):
        return self.pick(1, 2, 3, 4, 5, 8, 12, 17, 33)

    def some(self, count, *choices):
        return [self.pick(*choices) for _ in range(count)]

    def weight(self, *shape):
        return normal(self.rng, *shape, scale=np.prod(shape[1:]) ** -0.5)

    def add(self, operator, *inputs, outputs=1, **attributes):
        names = []
        for each in inputs:
            if not isinstance(each, str):
                self.stored[name := f"w{len(self.stored)}"] = np.asarray(each)
            names.append(each if isinstance(each, str) else name)
        own = [f"v{len(self.nodes)}_{n}" for n in range(outputs)]
        self.nodes.append(self.onnx.helper.make_node(operator, names, own, **attributes))
        return self.pick(*own)

    def model(self, outputs):
        helper, info = self.onnx.helper, self.onnx.helper.make_tensor_value_info
        stored = [self.onnx.numpy_helper.from_array(w, name) for name, w in self.stored.items()]
        ends = [info("x", 1, self.x.shape)], [info(name, 1, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "graph", *ends, stored)
        opsets = [helper.make_opsetid("", 19)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()

    def attempt(self, method):
        source, count = self.pick(*list(self.values)[-2:]), len(self.nodes)
        try:
            name = method(source, self.values[source].shape)
            (value,) = session(self.model([name])).run(None, {"x": self.x})
        except Exception:
            value = np.empty(0)
        if 0 < value.size < 100_000 and value.ndim > 1 and abs(value).max() < 1e3:
            self.values[name] = value
        else:
            del self.nodes[count:]

    def transpose(self, v, shape):
        return self.add("Transpose", v, perm=self.rng.permutation(len(shape)).tolist())

    def reshape(self, v, shape):
        at = self.rng.integers(len(shape))
        split = [*shape[:at], self.pick(1, 2, 3, 4), -1, *shape[at + 1 :]]
        return self.add(
            "Reshape", v, self.pick(split, [*shape[:at], -1, *shape[at + 2 :]], shape[::-1])
        )

    def slice(self, v, shape):
        axis = self.rng.integers(len(shape))
        start, end = self.rng.integers(-shape[axis] - 1, shape[axis] + 2, 2)
        return self.add("Slice", v, [start], [end], [axis], [self.pick(1, 1, 2, -1)])

    def pad(self, v, shape):
        mode = self.pick("constant", "reflect", "edge", "wrap")
        return self.add(
            "Pad", v, self.some(2 * len(shape), 0, 0, 0, 1, 2), np.float32(0.5), mode=mode
        )

    def alike(self, shape):
        return self.pick(*(name for name, value in self.values.items() if value.shape == shape))

    def join(self, v, shape):
        return self.add("Concat", v, self.alike(shape), axis=int(self.rng.integers(len(shape))))

    def gather(self, v, shape):
        axis = int(self.rng.integers(len(shape)))
        indices = self.rng.integers(-shape[axis], shape[axis], self.pick((), (2,), (11,), (2, 2)))
        return self.add("Gather", v, indices, axis=axis)

    def scatter(self, v, shape):
        rank = self.pick(1, 2, len(shape))
        box = [int(self.rng.integers(size)) + 1 for size in shape[:rank]]
        corner = [int(self.rng.integers(size - n + 1)) for size, n in zip(shape, box, strict=False)]
        points = np.moveaxis(np.indices(box), 0, -1)[:: self.pick(1, 1, -1)] + corner
        return self.add(
            "ScatterND", v, points, self.add("Slice", self.add("Tanh", v), [0] * rank, box)
        )

    def resize(self, v, shape):
        scales = np.array([1, 1, *self.some(len(shape) - 2, 1, 2, 0.5, 1.5)], np.float32)
        way = self.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
        mode = self.pick("nearest", "linear")
        return self.add("Resize", v, "", scales, mode=mode, coordinate_transformation_mode=way)

    def pointwise(self, v, shape):
        weight = normal(self.rng, *(self.pick(1, size) for size in shape))
        v = self.add(self.pick("Add", "Mul", "Max"), v, self.pick(weight, self.alike(shape)))
        return self.add(self.pick("Tanh", "Relu", "Sigmoid", "Identity"), v)

    def reduce(self, v, shape):
        axes = sorted(set(self.some(2, *range(len(shape)))))
        if self.pick(True, False):
            return self.add(self.pick("Softmax", "LogSoftmax"), v, axis=axes[0])
        total = self.add(self.pick("ReduceMean", "ReduceMax"), v, axes)
        return self.pick(total, self.add("Sub", v, total))

    def dense(self, v, shape):
        return self.add("MatMul", v, self.weight(self.pick(1, 3, 16, 40, 300), shape[-1]).T)

    def window(self, rank):
        return {
            "kernel_shape": self.some(rank, 1, 2, 3, 3, 5),
            "strides": self.some(rank, 1, 1, 2, 3),
            "dilations": self.some(rank, 1, 1, 2),
            "pads": self.some(2 * rank, 0, 0, 1, 2),
        }

    def convolve(self, v, shape):
        window, channels = self.window(max(len(shape) - 2, 1)), shape[1]
        groups = self.pick(1, 1, channels, 2 - channels % 2)
        each = self.pick(1, 2, 8, 24, 100 // groups + 1)
        bias, taps = normal(self.rng, groups * each), window["kernel_shape"]
        if self.pick(True, True, False):
            kernel = self.weight(groups * each, channels // groups, *taps)
            return self.add("Conv", v, kernel, bias, group=groups, **window)
        more = [int(self.rng.integers(stride)) for stride in window["strides"]]
        kernel = self.weight(channels, each, *taps)
        return self.add(
            "ConvTranspose", v, kernel, bias, group=groups, output_padding=more, **window
        )

    def pool(self, v, shape):
        window = self.window(max(len(shape) - 2, 1)) | {"ceil_mode": self.pick(0, 1)}
        del window["dilations"]
        window["kernel_shape"] = list(map(min, window["kernel_shape"], shape[2:] or [1]))
        if self.pick(True, False):
            return self.add("MaxPool", v, **window)
        return self.add("AveragePool", v, count_include_pad=self.pick(0, 1), **window)

    def recur(self, v, shape):
        kind, gates = self.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
        direction, units = self.pick("forward", "reverse", "bidirectional"), self.pick(3, 8, 20, 70)
        ways, rows, batch = 1 + (direction == "bidirectional"), gates * units, shape[1]
        v = self.add("Reshape", v, [0, 0, -1])
        inputs = [
            np.stack([self.weight(rows, int(size)) for _ in range(ways)])
            for size in (np.prod(shape[2:]), units)
        ]
        lengths = self.rng.integers(shape[0] + 1, size=batch).astype(np.int32)
        optional = [normal(self.rng, ways, 2 * rows), lengths, normal(self.rng, ways, batch, units)]
        options = self.pick({}, {}, {"clip": 0.7})
        if kind == "LSTM":
            optional += normal(self.rng, ways, batch, units), self.weight(ways, 3 * units)
            options["input_forget"] = self.pick(0, 0, 1)
        if kind == "GRU":
            options["linear_before_reset"] = self.pick(0, 1)
        inputs += [self.pick("", each) for each in optional]
        options |= {"direction": direction, "hidden_size": units}
        return self.add(kind, v, *inputs, outputs=2 + (kind == "LSTM"), **options)

    def scan(self, v, shape):
        """Its body is a random graph too, on an item of `v` and what it carries."""
        axis, helper = int(self.rng.integers(len(shape))), self.onnx.helper
        body = RandomGraph(self.rng.integers(1 << 30), shape[:axis] + shape[axis + 1 :])
        y, own = body.outputs[0], f"s{len(self.nodes)}_"
        body.nodes.insert(0, helper.make_node("Add", ["item", "carried"], ["x"]))
        after = body.add("Tanh", body.add("Add", "x", body.add("ReduceMax", y, keepdims=0)))
        ends = [
            [helper.make_tensor_value_info(name, 1, None) for name in names]
            for names in (["carried", "item"], [after, body.add("Identity", y)])
        ]
        stored = [self.onnx.numpy_helper.from_array(w, name) for name, w in body.stored.items()]
        graph = helper.make_graph(body.nodes, "body", *ends, stored)
        options = {"scan_input_axes": [axis], "scan_input_directions": [self.pick(0, 1)]}
        graph = self.onnx.compose.add_prefix_graph(graph, own)
        return self.add("Scan", body.x, v, outputs=2, body=graph, num_scan_inputs=1, **options)
