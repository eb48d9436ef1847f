"""The on-disk cache of compiled kernels.

Numba's own cache watches only the file that defines a function, and shares an index between
processes. Here the folder is named by a hash of everything that shapes the code, so it is never
stale, and each kernel is one file that appears by an atomic rename, so writers need no lock.
"""

import functools
import hashlib
import pickle
import sys
import uuid
import warnings
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
import platformdirs
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from numbakit.compiler.target import byte_dots, byte_shuffle, vector_unit

_CODE_SETTINGS = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK", "DEBUGINFO_DEFAULT")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_has_warned = False


def _sources(folder: Traversable) -> Iterator[bytes]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc")) and entry.is_file():
            yield entry.name.encode() + entry.read_bytes()
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry)


# Taken at import: after a later edit, the files no longer describe the code that this process runs.
SOURCE_HASH = hashlib.sha256(b"\0".join(_sources(resources.files("numbakit")))).hexdigest()


def folder_for(*shapers: object, prefix: str = "") -> Path:
    """For code that depends on nothing but these and numbakit's source."""
    key = hashlib.sha256(repr((SOURCE_HASH, *shapers)).encode()).hexdigest()[:20]
    return Path(numba.config.CACHE_DIR or platformdirs.user_cache_dir(), "numbakit", prefix + key)


@functools.cache
def directory() -> Path:
    """The folder of the CPU's code, for this toolchain and processor."""
    toolchain = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    machine = (
        cpu_target.target_context.codegen().magic_tuple(),
        vector_unit(),
        byte_shuffle(),
        byte_dots(),
    )
    settings = [getattr(numba.config, name) for name in _CODE_SETTINGS]
    return folder_for(toolchain, machine, settings)


def read(path: Path) -> bytes | None:
    """None if it is missing or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return payload if hashlib.sha256(payload).digest() == checksum else None


def _try_writing(path: Path, content: bytes) -> str | None:
    """What went wrong, if anything."""
    draft = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        return (
            f"cannot write to {path.parent} ({error.strerror}), so every process compiles anew; "
            "set NUMBA_CACHE_DIR to a writable folder"
        )
    return None


def write(path: Path, payload: bytes) -> None:
    global _has_warned
    problem = _try_writing(path, hashlib.sha256(payload).digest() + payload)
    if problem and not _has_warned:  # Numba resets Python's own record of what it has shown
        _has_warned = True
        warnings.warn(f"numbakit {problem}", stacklevel=1)


def read_entry(name: str) -> bytes | None:
    return read(directory() / f"{name}.bin")


def write_entry(name: str, payload: bytes) -> None:
    write(directory() / f"{name}.bin", payload)


def trouble(folder: Path | None = None) -> str | None:
    """Why nothing can be stored, if that is so."""
    return _try_writing((folder or directory()) / "probe", b"writable")


class KernelCache(NullCache):
    """Holds one compiled function for a Numba dispatcher. `name` must identify its code."""

    def __init__(self, name: str) -> None:
        self._name = name

    def load_overload(self, signature: Any, context: Any) -> Any:
        if (payload := read_entry(self._name)) is None:
            return None
        rtsys.initialize(context)  # a whole `refresh` would import all that Numba can compile
        return CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        assert not compiled.library.has_dynamic_globals, "an address is baked into the code"
        write_entry(self._name, serialize.dumps(compiled._reduce()))
