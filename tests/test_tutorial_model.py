"""The tutorial on trained models needs no framework, and its stored results are Keras's."""

import json

import numpy as np
import pytest

from tests.arrays import assert_near
from tests.conftest import peer
from tests.processes import ROOT, run_python

pytestmark = pytest.mark.slow
NOTEBOOKS = ROOT / "notebooks"
FRAMEWORKS = "keras", "tf_keras", "tensorflow", "jax", "torch", "onnx", "onnxruntime"


def test_the_notebook_runs_without_a_framework():
    """It makes the comparisons itself."""
    peer("h5py"), peer("matplotlib")
    cells = json.loads((NOTEBOOKS / "9-trained-model.ipynb").read_bytes())["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    blocking = f"import sys; sys.modules.update(dict.fromkeys({FRAMEWORKS}))"
    code = "\n".join([blocking, *sources])
    output = run_python(code, cwd=NOTEBOOKS, PYTHONPATH=ROOT, MPLBACKEND="agg")
    assert "sixty-eight, sixty-nine, seventy, seventy-one, seventy-two," in output


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_the_stored_results_are_what_keras_gives():
    peer("tensorflow")
    model = peer("keras").saving.load_model(NOTEBOOKS / "data" / "counter.keras")
    with np.load(NOTEBOOKS / "data" / "counter.npz") as saved:
        tokens = [str(saved["alphabet"]).index(character) for character in str(saved["text"])]
        assert_near(saved["probabilities"], np.asarray(model(np.array([tokens])))[0], 1e-5)
