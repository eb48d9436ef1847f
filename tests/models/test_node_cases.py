"""ONNX's own test cases. Each passes, or is refused with a message that names the cause."""

import warnings
from collections import Counter

import numpy as np
import pytest

import numbakit as nk
from numbakit.models.onnx_running import OPERATORS
from tests.conftest import peer
from tests.models.onnx_checks import as_tuple, session

# Its expected value counts the overhang of `ceil_mode` as padding. onnxruntime and PyTorch do not.
BY_ONNXRUNTIME = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# Their cases have only sequences, or values that must be known, as the model's inputs.
WITHOUT_A_CASE = {"ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SplitToSequence"}


def outcome(case, path):
    onnx = peer("onnx")
    onnx.save(case.model, path)
    for inputs, outputs in case.data_sets:
        try:
            model = nk.load_model(path)
            inputs, outputs = (
                [
                    onnx.numpy_helper.to_array(v) if hasattr(v, "dims") else np.asarray(v)
                    for v in side
                ]
                for side in (inputs, outputs)
            )
            found = as_tuple(model(*inputs))
        except (OverflowError, ValueError) as error:
            causes = "not support", "operator set", "computed from the data", "which must be in"
            assert any(cause in str(error) for cause in causes), case.name  # noqa: PT017
            return "refused"
        if case.name == BY_ONNXRUNTIME:
            outputs = session(path).run(None, dict(zip(model.inputs, inputs, strict=True)))
        for own, expected in zip(found, outputs, strict=True):
            np.testing.assert_allclose(
                own, expected, case.rtol, case.atol, True, case.name, strict=True
            )
    return "passed"


@pytest.mark.slow
def test_every_operator_passes_its_cases_or_refuses_them(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        cases = peer("onnx.backend.test.case.node").collect_testcases(None)
    counts, passing = Counter(), set()
    for case in cases:
        used = {node.op_type for node in case.model.graph.node}
        if "expanded" not in case.name and used <= OPERATORS.keys():
            counts[own := outcome(case, tmp_path / "case.onnx")] += 1
            passing |= used if own == "passed" else set()
    print(counts)
    assert OPERATORS.keys() - passing <= WITHOUT_A_CASE
    assert counts["passed"] > 2 * counts["refused"]
