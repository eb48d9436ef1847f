"""Seeded random step functions whose values have any rank, and whose states have any role."""

import math
import string

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import erf, expit, log_expit

UNARY = [
    *(np.tanh, expit, np.sin, np.abs, erf, log_expit),
    lambda v: np.exp(-v * v),
    lambda v: np.log2(1 + v * v),
    lambda v: np.clip(v, -0.4321, 0.5678),
    lambda v: v - np.floor(v + 0.1234),
]
BINARY = [
    *(np.add, np.subtract, np.maximum, np.logaddexp),
    lambda a, b: a * np.tanh(b),
    lambda a, b: a / (1 + b * b),
    lambda a, b: (1.5 + np.sin(a)) ** np.tanh(b),
    lambda a, b: np.where((a > 0.1234) ^ (b < -0.2345), b, 0.5 * a),
]
REDUCTIONS = [
    *(np.mean, np.max, np.min),
    lambda v, **axes: np.tanh(v.sum(**axes) / 4),
    lambda v, **axes: np.tanh(np.var(v, **axes)),
    lambda v, **axes: np.log1p(np.linalg.norm((2 + np.sin(v))[..., None], axis=-1).sum(**axes)),
    lambda v, **axes: np.any(v > 0.7654, **axes) * np.mean(v, **axes),
]
MOST_RANK = 4  # of a row


def along(axis, key):
    return (slice(None),) * axis + (key,)


def size_of(v):
    return math.prod(v.shape[1:])


class RandomTensorStep:
    """It makes the same choices at every call, and draws each weight when it first needs it."""

    def __init__(self, seed, sizes, most_items):
        self.seed, self.sizes, self.most_items, self.weights = seed, sizes, most_items, {}
        rng = np.random.default_rng([seed, 1])

        def shapes(prefix, count):
            found = {}
            while len(found) < count:
                shape = tuple(rng.choice(sizes, rng.choice([0, 1, 1, 2, 2, 3])).tolist())
                if math.prod(shape) <= most_items:
                    found[f"{prefix}{len(found)}"] = shape
            return found

        inputs, state = shapes("x", rng.integers(1, 3)), shapes("s", rng.integers(5))
        self.input_size = inputs if len(inputs) > 1 else inputs["x0"]
        self.state_sizes = state if state and rng.random() < 0.5 else tuple(state.values())

    def __call__(self, x, state, w):
        return _Call(self, w).step(x, state)


class _Call:
    def __init__(self, owner, w):
        self.owner, self.w, self.rng = owner, w, np.random.default_rng(owner.seed)
        self.values, self.used = [], []

    def step(self, x, state):
        inputs = [x[key] for key in sorted(x)] if isinstance(x, dict) else [x]
        keys = sorted(state) if isinstance(state, dict) else range(len(state))
        roles = {key: self.role(state[key], inputs) for key in keys}
        self.values = inputs + [read for reads, _ in roles.values() for read in reads]
        kinds = [self.unary, self.binary, self.binary, self.view, self.view, self.reshape]
        kinds += [self.join, self.reduction, self.product, self.contraction, self.lookup]
        for _ in range(self.rng.integers(2, 13)):
            self.values.append(self.bounded(self.pick(kinds)(self.recent())))
        after = {key: update() for key, (_, update) in roles.items()}
        y = self.values[-1]
        if self.chance(0.6):
            y = {"last": y, "other": self.pick(self.values)}
        return y, after if isinstance(state, dict) else tuple(after.values())

    def role(self, part, inputs):
        """What the step reads of a state, and a function for its next value."""
        shape, kind = part.shape[1:], self.pick(["new", "new", "unchanged", "line", "line"])
        if kind == "unchanged":
            return [part], lambda: part
        if kind == "new" or max(shape, default=0) < 2:
            return [part], lambda: self.pick([np.tanh, np.sin])(self.fitted(self.recent(), shape))
        axis = self.pick([axis for axis, size in enumerate(shape, 1) if size > 1])
        length = part.shape[axis]
        shift = 1 if self.chance(0.7) else self.below(length - 1) + 1
        taps = [0, -1, self.below(length), slice(self.below(length), None, 2), slice(None)]

        def shifted():
            source = self.pick(inputs) if self.chance(0.3) else self.recent()
            new = self.fitted(source, (*shape[: axis - 1], shift, *shape[axis:]))
            if self.chance(0.5):
                return np.concatenate([part[along(axis, slice(shift, None))], new], axis)
            return np.concatenate([new, part[along(axis, slice(-shift))]], axis)

        return [part[along(axis, self.pick(taps))] for _ in range(self.below(3) + 1)], shifted

    def below(self, count):
        return int(self.rng.integers(count))

    def chance(self, share):
        return self.rng.random() < share

    def pick(self, choices):
        return choices[self.below(len(choices))]

    def size(self):
        return self.pick(self.owner.sizes)

    def axis(self, v):
        return 1 + self.below(v.ndim - 1)

    def recent(self):
        return self.pick(self.values[-2:] if self.chance(0.6) else self.values)

    def weight(self, *shape):
        weights = self.owner.weights
        alike = [key for key in self.used if weights[key].shape == shape]
        key = self.pick(alike) if alike and self.chance(0.3) else f"w{len(self.used)}"
        if key not in weights:
            rng = np.random.default_rng([self.owner.seed, 2, len(self.used)])
            drawn = rng.standard_normal(shape) / np.sqrt(max(shape, default=1))
            weights[key] = np.asarray(drawn, "f4").astype("f8")
        self.used.append(key)
        return self.w[key]

    def of_weights(self, *shape):
        forms = [lambda: self.weight(*shape)] * 3
        forms += [
            lambda: self.weight(*shape[::-1]).T,
            lambda: self.weight(2, *shape)[1],
            lambda: np.flip(np.tanh(self.weight(*shape))),
            lambda: self.weight(*shape, 3).mean(axis=-1),
            lambda: self.weight(*shape, 2) @ self.weight(2),
        ]
        return self.pick(forms)()

    def bounded(self, v):
        while v.ndim > MOST_RANK + 1 or size_of(v) > self.owner.most_items:
            axis = self.axis(v)
            v = v.mean(axis=axis) if self.chance(0.5) else v[along(axis, -1)]
        return v

    def ranked(self, v, least=1):
        while v.ndim <= least:
            other = self.fitted(self.recent(), (self.size(),))
            v = np.tanh(v)[..., None] * other[(slice(None), *[None] * (v.ndim - 1))]
        return v

    def fitted(self, v, shape):
        """A value with rows of this shape, made of `v`."""
        if v.shape[1:] == shape and self.chance(0.8):
            return v
        if len(shape) > 1 and self.chance(0.3):
            order = self.rng.permutation(len(shape)).tolist()
            turned = self.fitted(v, tuple(shape[axis] for axis in order))
            return turned.transpose(0, *(order.index(axis) + 1 for axis in range(len(shape))))
        size, line = math.prod(shape), v.reshape(v.shape[0], -1)
        if (spare := size_of(v) - size) >= 0 and self.chance(0.7):
            start = self.below(spare + 1)
            line = line[:, start : start + size]
        elif size * size_of(v) <= 8 * self.owner.most_items:
            line = line @ self.of_weights(size_of(v), size)
        else:
            line = np.tile(line, (1, size // size_of(v) + 1))[:, :size]
        return line.reshape(v.shape[0], *shape)

    def unary(self, v):
        return self.pick(UNARY)(v)

    def binary(self, v):
        shape = tuple(1 if self.chance(0.3) else n if n > 1 else self.size() for n in v.shape[1:])
        forms = [lambda: self.fitted(self.recent(), shape)] * 3
        forms += [lambda: self.of_weights(*shape[self.below(len(shape) + 1) :])]
        return self.pick(BINARY)(*[v, self.pick(forms)()][:: self.pick([1, -1])])

    def view(self, v):
        v = self.ranked(v)
        axis, rank = self.axis(v), v.ndim - 1
        length, start = v.shape[axis], self.below(v.shape[axis])
        others = [other for other in range(1, v.ndim) if other != axis]
        forms = [
            lambda: v[along(axis, start)],
            lambda: v[along(axis, slice(start, None, self.pick([1, 2, 3, -1, -2])))],
            lambda: v[along(axis, slice(start + 1))],
            lambda: np.flip(v, axis),
            lambda: v.transpose(0, *(1 + self.rng.permutation(rank)).tolist()),
            lambda: np.diagonal(v, 0, axis, self.pick(others)) if others else v[:, None],
            lambda: sliding_window_view(v, min(start + 1, 4), axis),
            lambda: sliding_window_view(v, min(length, 3), axis)[along(axis, slice(0, None, 2))],
            lambda: np.broadcast_to(v[:, None], (v.shape[0], self.size(), *v.shape[1:])),
        ]
        return self.pick(forms)()

    def reshape(self, v):
        shape, left = [], size_of(v)
        for _ in range(self.below(3)):
            shape.append(self.pick([n for n in range(1, left + 1) if left % n == 0]))
            left //= shape[-1]
        return v.reshape(v.shape[0], *shape, left)

    def join(self, v):
        v = self.ranked(v)
        axis, shape = self.axis(v), list(v.shape[1:])
        shape[axis - 1] = self.size()
        widths = [(0, 0), *((self.below(3), self.below(3)) for _ in shape)]
        forms = [
            lambda: np.concatenate([v, self.fitted(self.recent(), tuple(shape))], axis),
            lambda: np.concatenate([self.fitted(self.recent(), tuple(shape)), v, -v], axis),
            lambda: np.stack([v, self.fitted(self.recent(), v.shape[1:])], 1 + self.below(v.ndim)),
            lambda: np.pad(v, widths, self.pick(["constant", "constant", "edge", "wrap"])),
            lambda: np.roll(v, self.below(7) - 3, axis),
            lambda: np.repeat(v, 2, axis),
        ]
        return self.pick(forms)()

    def reduction(self, v):
        v = self.ranked(v)
        axes = tuple({self.axis(v) for _ in range(self.below(3) + 1)})
        reduce, keeps = self.pick(REDUCTIONS), self.chance(0.5)
        found = reduce(v, axis=axes, keepdims=keeps)
        return v - found if keeps and self.chance(0.6) else found

    def product(self, v):
        v = self.ranked(v, self.pick([1, 1, 2]))
        *stack, depth = v.shape[1:]
        forms = [lambda: v @ self.of_weights(depth, self.size())] * 3
        forms += [lambda: np.dot(v, self.of_weights(depth))]
        if stack:
            other = *stack[:-1], depth, self.size()
            forms += [
                lambda: self.of_weights(self.size(), stack[-1]) @ v,
                lambda: v @ self.of_weights(*other),
                lambda: v @ self.fitted(self.recent(), other) / depth,
            ]
        return np.tanh(self.pick(forms)())

    def contraction(self, v):
        sizes = dict(zip(string.ascii_uppercase, v.shape[1:], strict=False))
        operands = [("b" + "".join(sizes), v)]
        for new in "pq"[: self.pick([1, 1, 2])]:
            sizes[new] = self.size()
            labels = [label for label in sizes if label == new or self.chance(0.6)]
            labels = "".join(self.rng.permutation(labels[-3:]))
            while math.prod(sizes[label] for label in labels) > 8 * self.owner.most_items:
                labels = labels[1:]
            shape = tuple(sizes[label] for label in labels)
            if self.chance(0.5):
                operand = labels, self.of_weights(*shape)
            else:
                operand = "b" + labels, np.tanh(self.fitted(self.recent(), shape))
            operands.insert(self.below(len(operands) + 1), operand)
        texts, arrays = zip(*operands, strict=True)
        kept = [label for label in sizes if label in "".join(texts) and self.chance(0.5)][:3]
        subscripts = f"{','.join(texts)}->b{''.join(self.rng.permutation(kept))}"
        terms = math.prod(size for label, size in sizes.items() if label not in kept)
        return np.tanh(np.einsum(subscripts, *arrays) / terms**0.5)

    def index(self, shape, lines):
        """Integers from 0 to `lines`, with no near tie in values that are often equal."""
        if self.chance(0.3) and math.prod(shape) * lines <= self.owner.most_items:
            scores = self.fitted(self.recent(), (*shape, lines))
            return np.argmax(scores + 0.0123 * np.arange(lines), axis=-1)
        share = expit(2 * self.fitted(self.recent(), shape) + 0.1234)
        return (share * (lines - 0.0123)).astype(int)

    def lookup(self, v):
        count = tuple(self.pick([1, 2, 3]) for _ in range(self.below(3)))
        if self.chance(0.5):
            lines, line = self.size() + 1, tuple(self.size() for _ in range(self.below(2)))
            table, index = self.of_weights(lines, *line), self.index(count, lines)
            forms = [
                lambda: table[index],
                lambda: table[index - lines],
                lambda: np.take(table, 2 * index - 1, 0, mode=self.pick(["clip", "wrap"])),
            ]
            return self.pick(forms)()
        v = self.ranked(v)
        axis, shape = self.axis(v), list(v.shape[1:])
        length, shape[axis - 1] = v.shape[axis], self.pick([1, 2, 3])
        if self.chance(0.3):
            return np.take(v, self.rng.integers(length, size=count), axis)
        shape = [size if self.chance(0.7) else 1 for size in shape]
        return np.take_along_axis(v, self.index(tuple(shape), length), axis)
