"""What the site's own build does not check."""

import importlib
import itertools
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import numbakit as nk
from asv_bench.benchmarks import models
from numbakit.models import keras, keras_layers, onnx_running
from tests.conftest import peer

ROOT = Path(__file__).parent.parent


def text_of(path):
    return (ROOT / path).read_text(encoding="utf-8")


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, encoding="utf-8")


@pytest.mark.parametrize("module", ["numbakit", "numbakit.rnn", "numbakit.torch"])
def test_the_reference_lists_exactly_the_public_names(module):
    if module == "numbakit.torch":
        peer("torch")
    listed = [
        f"{table.split()[0]}.{name}".rpartition(".")
        for table in text_of("docs/api.md").split(".. currentmodule::")[1:]
        for name in re.findall(r"^   (\w[\w.]*)$", table, re.MULTILINE)
    ]
    names = [name for parent, _, name in listed if parent == module]
    assert sorted(names) == sorted(importlib.import_module(module).__all__)


SUPPORTED = {
    "operators": onnx_running.OPERATORS,
    "layers": keras.LAYERS,
    "operations": keras.OPERATIONS,
    "activations": keras_layers.ACTIVATIONS.keys() - {"legacy_hard_sigmoid", "softmax_v2"},
}


@pytest.mark.parametrize("kind", SUPPORTED)
def test_the_page_on_models_lists_exactly_what_is_supported(kind):
    section = text_of("docs/models.md").split(f"<!-- list: {kind} -->")[1].split("<!-- end -->")[0]
    assert re.findall(r"`(\w+)`", section) == sorted(SUPPORTED[kind], key=str.lower)


def run_examples(text, names):
    """Those that are not doctests, since they need a model's file."""
    for block in re.findall(r"```python\n(?!>>>)(.*?)```", text, re.DOTALL):
        exec(block, names)
    return names


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "shape"),
    [("README.md", (1, 1)), ("docs/index.md", (1, 1)), ("docs/models.md", (256, 1, 1))],
)
def test_the_examples_of_an_onnx_model_run(page, shape, monkeypatch):
    peer("onnx")
    if not (path := models.published("silero_vad.onnx")):
        pytest.skip("needs Silero VAD, in the folder that NUMBAKIT_MODELS names")
    monkeypatch.chdir(path.parent)
    speech = run_examples(text_of(page).partition("\n## Keras")[0], {})["speech"]
    assert speech.shape == shape
    assert speech.max() < 0.1  # in silence


@pytest.mark.slow
def test_the_examples_of_a_keras_model_run(monkeypatch):
    peer("tensorflow")
    monkeypatch.chdir(models.keras_forecaster("LSTM", (1, 60, 8), 4).data()[0].parent)
    names = run_examples(text_of("docs/models.md").partition("\n## Keras")[2], {"nk": nk, "np": np})
    assert names["forecast"].shape == (256, 1)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")
def test_the_notebooks_are_listed_and_store_no_output():
    listed = git("ls-files", "notebooks/*.ipynb").split()
    paths = sorted(listed, key=lambda path: int(re.search(r"\d+", path)[0]))
    assert re.findall(r"\(\.\./(notebooks/.*?)\)", text_of("docs/tutorials.md")) == paths
    for path in paths:
        notebook = json.loads(git("show", f":{path}"))  # JupyterLab saves into the working copy
        assert not any(cell.get("outputs") for cell in notebook["cells"]), path
        assert "widgets" not in notebook["metadata"], path


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_the_slice_explorer_agrees_with_python():
    bounds = [None, *range(-5, 6)]
    keys = list(itertools.product(bounds, bounds, [None, -5, -2, -1, 1, 2, 5]))
    script = f"""
        const document = {{ querySelectorAll: () => [] }};
        {text_of("docs/_static/slice-explorer.js")}
        const explain = (key) => [sliceIndices(3, ...key), spellings([key, [1, null, null]])];
        console.log(JSON.stringify({json.dumps(keys)}.map(explain)));
    """
    node = subprocess.run("node", input=script, capture_output=True, text=True, check=True)
    for key, (indices, spellings) in zip(keys, json.loads(node.stdout), strict=True):
        assert indices == list(range(3)[slice(*key)])
        for spelling in spellings:
            rows, columns = eval(spelling, {"nk": nk, "np": np})
            assert (list(range(3)[rows]), list(range(3)[columns])) == (indices, [1, 2])
