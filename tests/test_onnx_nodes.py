"""ONNX's own test cases for the operators that we share with it."""

import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_same
from tests.conftest import peer


def slice_(x, starts, ends, axes=None, steps=None):
    key = [slice(None)] * x.ndim
    for n, axis in enumerate(range(len(starts)) if axes is None else axes):
        key[axis] = slice(starts[n], ends[n], 1 if steps is None else steps[n])
    return [nk.strided_slice(x, tuple(key))]


def split(x, sizes=None, *, parts, axis=0, num_outputs=None):
    if sizes is None and x.shape[axis] % parts:  # ONNX lets the last part be shorter
        sizes = [-(-x.shape[axis] // parts)] * (parts - 1) + [-1]
    return nk.split(x, parts if sizes is None else None, axis, sizes=sizes)


OPERATORS = {
    "Gather": lambda x, indices, axis=0: [nk.gather(x, indices, axis)],
    "Slice": slice_,
    "Tile": lambda x, multiples: [nk.tile(x, multiples)],
    "Split": split,
    "Concat": lambda *parts, axis: [nk.concat(parts, axis)],
}


@pytest.mark.parametrize("operator", OPERATORS)
def test_node_cases(operator):
    onnx = peer("onnx")
    peer(f"onnx.backend.test.case.node.{operator.lower()}")
    known = peer("onnx.backend.test.case.node")._NodeTestCases
    cases = [case for case in known if case.model.graph.node[0].op_type == operator]
    assert len(cases) >= 2
    for case in cases:
        (node,) = case.model.graph.node
        options = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        options |= {"parts": len(node.output)} if operator == "Split" else {}
        for inputs, outputs in case.data_sets:
            for ours, expected in zip(
                OPERATORS[operator](*inputs, **options), outputs, strict=True
            ):
                assert_same(ours, np.asarray(expected))
