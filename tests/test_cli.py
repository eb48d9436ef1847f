import re

import numpy as np
import pytest
from llvmlite import binding

import numbakit as nk
from numbakit.cli import demo, main
from numbakit.cli.language_model import LanguageModel
from numbakit.compiler import cache
from tests.processes import ROOT, finish, run_python, start
from tests.reference_rnn import slope

TEXT = "Le cœur a ses raisons, évidemment.\n" * 60


def held_out_loss(output):
    return float(re.search(r"Held-out loss: ([\d.]+)", output)[1])


@pytest.mark.slow
def test_the_demo_learns_the_help_topics():
    output = finish(start("-m", "numbakit", "demo"))
    assert held_out_loss(output) < 1.40
    assert re.search(r"[\d,]+ characters per second", output)
    assert len(output.partition("Sample:")[2].split()) > 20


def test_the_demo_learns_a_file_by_heart(tmp_path, capsys):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    main(["demo", "--text", str(tmp_path / "text"), "--steps", "60"])
    output = capsys.readouterr().out
    assert held_out_loss(output) < 0.1
    assert "Le cœur a ses raisons" in output


def test_the_gradients_of_the_language_model(rng):
    model = LanguageModel(7, 3, 5, rng)
    weights = {key: rng.normal(size=w.shape).astype("f4") for key, w in model.weights.items()}
    batch = rng.integers(7, size=(2, 6, 4))

    def evaluate():
        model.load(weights)
        return model.loss_and_gradients(*batch)

    for key, gradient in evaluate()[1].items():
        length = np.linalg.norm(gradient)
        measured = slope(lambda: evaluate()[0], weights[key], gradient / length, step=1e-2)
        assert measured == pytest.approx(length, rel=1e-2)


def test_text_as_windows_and_macos_save_it(tmp_path):
    saved = TEXT.replace("\n", "\r\n").replace("é", "e\N{COMBINING ACUTE ACCENT}")
    (tmp_path / "text").write_bytes(saved.encode("utf-8-sig"))
    assert demo.read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "too short: 0 characters"),
        (TEXT.encode("cp1252"), "not UTF-8"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (("plain " * 500).encode("utf-16-le"), "not UTF-8"),
    ],
    ids=["missing", "empty", "cp1252", "utf-16", "utf-16 with no mark"],
)
def test_a_bad_file_gets_one_line(tmp_path, content, cause):
    path = tmp_path / "book.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=rf"^error: .*book\.txt.*{cause}.*$"):
        main(["demo", "--text", str(path)])


def test_info(capsys):
    main(["info"])
    output = capsys.readouterr().out
    for fact in (rf"NumPy +{np.__version__}", r"\d+ bits", "Threading layer", "BLAS", "CUDA"):
        assert re.search(fact, output)


@pytest.mark.slow
def test_after_warmup_the_usual_calls_compile_nothing(capsys):
    main(["warmup"])
    assert str(cache.directory()) in capsys.readouterr().out
    code = """
from numba.core.event import install_recorder
from tests.workload import digest
with install_recorder("numba:run_pass") as passes:
    digest()
print(len(passes.buffer))
"""
    assert finish(start("-c", code)) == "0"
    inside_njit = """
import numba, numpy as np, numbakit as nk
from numbakit.compiler import cache
stream, written = nk.LSTM(8, 5).stream(), []  # with code of its own
cache.write_entry = lambda name, payload: written.append(name)
def function(stream, table):
    x = nk.concat((nk.gather(table, 1), nk.tile(nk.strided_slice(table, np.s_[0, ::2]), 2)))
    return nk.gather_grad(stream.step(x), np.arange(5), 9)
numba.njit(function)(stream, np.ones((3, 4), np.float32))
print(written)
"""
    assert finish(start("-c", inside_njit)) == "[]"


def kernels_in(folder):
    return {file.stem for file in folder.rglob("*.bin")}


@pytest.mark.slow
def test_the_container_recipe_serves_another_processor(tmp_path):
    page = (ROOT / "docs" / "threads-and-cache.md").read_text(encoding="utf-8")
    recipe = page.partition("```dockerfile")[2]
    settings = dict(re.findall(r'(NUMBA_CPU_\w+)="?([\w-]*)', recipe.partition("```")[0]))
    if not binding.get_host_cpu_features().get("avx2"):
        pytest.skip("the recipe is for x86-64 with AVX2")
    options = {**settings, "NUMBA_CACHE_DIR": tmp_path / "cache"}
    np.savez(model := tmp_path / "model.npz", **nk.LSTM(40, 96, 2).state_dict())
    finish(start("-m", "numbakit", "warmup", model, "gather", **options, NUMBA_NUM_THREADS=1))
    warmed = kernels_in(tmp_path)
    assert not [name for name in warmed if re.search("float64|summer|pattern|gradient", name)]
    code = f"""
        from llvmlite import binding
        features = binding.get_host_cpu_features()
        features.clear()
        binding.get_host_cpu_name = lambda: "znver2"
        binding.get_host_cpu_features = lambda: features
        import numpy as np, numbakit as nk
        layer = nk.load({str(model)!r})
        x = nk.gather(np.ones((100_000, 40), np.float32), np.arange(6400).reshape(100, 64))
        print(layer(x)[0].shape, layer(x[:1, :1])[0].shape, layer.stream().step(x[0, 0]).shape)
    """
    assert run_python(code, **options) == "(100, 64, 96) (1, 1, 96) (96,)"
    assert kernels_in(tmp_path) == warmed


@pytest.mark.parametrize(
    ("target", "cause"), [("gahter", "must end in one of"), ("missing.npz", "No such file")]
)
def test_warmup_refuses_what_is_neither_a_name_nor_a_file(target, cause):
    with pytest.raises(SystemExit, match=f"^error: {target} is not one of gather, .*{cause}"):
        main(["warmup", "gather", target])
