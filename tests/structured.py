"""Running steps whose inputs, state and outputs are arrays of any rank, or dicts of those."""

import numpy as np

from asv_bench.benchmarks.recurrences import mapped


def leaves(tree):
    """The arrays in nested tuples and dicts, the latter by sorted keys."""
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [] if tree is None else [np.asarray(tree)]


def zipped(function, *trees):
    """`function` of the arrays that have the same place in each tree."""
    if isinstance(trees[0], dict):
        return {key: zipped(function, *(tree[key] for tree in trees)) for key in trees[0]}
    if isinstance(trees[0], tuple):
        return tuple(zipped(function, *branches) for branches in zip(*trees, strict=True))
    return function(*trees)


def sliced(tree, key):
    return mapped(lambda array: array[key], tree)


def noise_like(tree, rng):
    return mapped(lambda array: rng.standard_normal(array.shape), tree)


def by_row(mask, array):
    """`mask`, with the axes that a row of `array` has."""
    return mask.reshape(mask.shape + (1,) * (array.ndim - mask.ndim))


def looped(step, weights, x, state, lengths=None, reverse=False):
    """y and the last state, from the step itself on real arrays."""
    steps, batch = leaves(x)[0].shape[:2]
    lengths = np.full(batch, steps) if lengths is None else np.asarray(lengths)

    def advanced(t, state):
        def kept(new, old=0):
            return np.where(by_row(t < lengths, new), new, old)

        y, after = step(*mapped(np.copy, (sliced(x, t), state)), weights)
        return mapped(kept, y), zipped(kept, after, state)

    outputs = [None] * steps
    for t in range(steps)[:: -1 if reverse else 1]:
        outputs[t], state = advanced(t, state)
    return zipped(lambda *rows: np.stack(rows), *outputs), state


def trained(layer, x, state, seeds, lengths=None):
    """y and the last state, and then the gradients of x, the first state and the weights."""
    results, pullback = layer.vjp(x, state, lengths=lengths)
    return results, pullback(*seeds)


def streamed(layer, x, state, chunks):
    """y and the last state. Each of `chunks` is a number of steps, or None for `Stream.step`."""
    stream, outputs, t = layer.stream(leaves(x)[0].shape[1], state), [], 0
    for count in chunks:
        if count is None:
            outputs.append(sliced(stream.step(sliced(x, t)), None))
        else:
            outputs.append(stream(sliced(x, slice(t, t + count))))
        t += count or 1
    return zipped(lambda *parts: np.concatenate(parts), *outputs), stream.state


def pairs(ours, theirs):
    return zip(leaves(ours), leaves(theirs), strict=True)
