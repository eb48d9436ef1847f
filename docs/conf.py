"""The site: `sphinx-build -W docs OUT`. Neither building nor reading it needs a network."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numbakit

ROOT = Path(__file__).resolve().parent.parent

project = "numbakit"
release = numbakit.__version__
extensions = [
    "myst_nb",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.viewcode",
    "sphinx_copybutton",
]
templates_path = ["_templates"]
myst_heading_anchors = 3

default_role = "py:obj"
autodoc_mock_imports = ["torch"]
autodoc_typehints = "none"  # the docstrings say more than `Any` does
numpydoc_show_class_members = False

nb_execution_mode = "force"
nb_execution_timeout = 300
nb_execution_show_tb = True
nb_execution_excludepatterns = [] if find_spec("torch") else ["*pytorch*.ipynb"]
nb_ipywidgets_js: dict[str, Any] = {}  # they would come from a CDN, and do nothing without a kernel
nb_merge_streams = True

html_theme = "pydata_sphinx_theme"
html_title = f"numbakit {release}"
html_theme_options = {"secondary_sidebar_items": {"*": ["page-toc"], "api/*": ["page-toc"]}}
html_show_copyright = False
html_show_sourcelink = False
html_sidebars = dict.fromkeys(["index", "install", "performance", "architecture"], ())
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_js_files = [("slice-explorer.js", {"defer": "defer"})]
copybutton_exclude = ".linenos, .gp, .go"


def copy_notebooks(app: Any, config: Any) -> None:
    """Sphinx reads only what lies under docs/."""
    copies = ROOT / "docs" / "notebooks"
    shutil.rmtree(copies, ignore_errors=True)
    shutil.copytree(ROOT / "notebooks", copies, ignore=shutil.ignore_patterns(".*"))
    os.environ["PYTHONPATH"] = str(ROOT)  # so that the copies find asv_bench too


def link_to_copies(app: Any, name: str, source: list[str]) -> None:
    """The pages link to the originals, for readers of the repository."""
    source[0] = source[0].replace("](../notebooks/", "](notebooks/")


def setup(app: Any) -> None:
    app.connect("config-inited", copy_notebooks)
    app.connect("source-read", link_to_copies)
