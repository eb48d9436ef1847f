"""Modules that files from earlier releases name: pickled errors, and users' `cache=True` code."""

import sys
from types import ModuleType
from typing import Any

from numba import types

from numbakit.backends import cpu
from numbakit.compiler.linking import relink
from numbakit.core import errors

_GONE = (
    *("cpu.llvm", "cpu.llvm.frame", "cpu.llvm.linking", "cpu.llvm.pointer", "ops.lookups"),
    *("overloads", "overloads.arguments", "overloads.indexed", "overloads.keys"),
    *("overloads.split", "overloads.streams"),
)


class Gone(types.Type):
    """Numba rewrites a function's index with its old signatures, so their types must still load."""


class _Stub(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        # `relink` sees that the code is stale, and has Numba compile it again.
        return relink if name == "relink" else Gone


sys.modules.update({f"numbakit.{name}": _Stub(f"numbakit.{name}") for name in _GONE})
sys.modules.update({"numbakit.cpu": cpu, "numbakit.errors": errors})
