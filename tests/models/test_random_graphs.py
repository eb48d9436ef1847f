"""Random graphs against onnxruntime: called, and as a layer with several rows and steps."""

import numpy as np
import pytest

from tests.conftest import slow
from tests.models.onnx_checks import assert_near, assert_runs_alike, session
from tests.models.random_graph import RandomGraph


@pytest.mark.parametrize("seed", [*range(3), *slow(range(3, 100))])
def test_a_random_graph_matches_onnxruntime(seed, tmp_path):
    graph = RandomGraph(seed)
    (path := tmp_path / "model.onnx").write_bytes(graph.model(graph.outputs))
    model = assert_runs_alike(path, graph.x)
    if seed % 2:
        xs = graph.x * np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3, *[1] * graph.x.ndim)
        y, _ = model.recurrent({})(xs)
        ys, run = y.values() if isinstance(y, dict) else [y], session(path).run
        for at in np.ndindex(2, 3):
            assert_near(tuple(each[at] for each in ys), run(None, {"x": xs[at]}))
