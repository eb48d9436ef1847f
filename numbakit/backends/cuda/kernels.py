"""How GPU code is compiled.

A *kernel* takes only 64-bit integers, addresses among them, so that a launch types no argument.
A *helper* is compiled into its callers, and a *builtin* is LLVM IR. In Numba's simulator both stay
plain Python.
"""

import contextlib
import functools
import inspect
import re
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 compiles nothing without it
    vars(np)["row_stack"] = np.vstack

import numba_cuda
from numba import cuda
from numba.cuda import types
from numba.cuda.extending import lower_builtin, register_jitable
from numba.cuda.typing.templates import AbstractTemplate, infer_global

from numbakit import indexmath
from numbakit.backends.cuda import toolkit
from numbakit.backends.cuda.toolkit import Capability
from numbakit.compiler import cache
from numbakit.compiler.building import once, shielded
from numbakit.compiler.jit import variant_name
from numbakit.core.marks import Function

IS_SIMULATED = bool(cuda.config.ENABLE_CUDASIM)
BLOCK = 4 if IS_SIMULATED else 256  # threads; the simulator starts a Python thread for each
WARP = 2 if IS_SIMULATED else 32
MOST_PARAMETERS = 512


class Binary(NamedTuple):
    entry: str
    cubin: bytes
    ptx: str
    log: str  # the assembler's, with registers and spills


def cache_folder(capability: Capability) -> Path:
    """It depends on nothing of the host's, so another machine can fill it."""
    settings = int(cuda.config.OPT), bool(cuda.config.CUDA_DEBUGINFO_DEFAULT)
    prefix = "cuda{}-sm_{}{}-".format(toolkit.version(), *capability)
    return cache.folder_for(numba_cuda.__version__, settings, prefix=prefix)


@contextlib.contextmanager
def _assuming(capability: Capability) -> Iterator[None]:
    """For each helper numba-cuda asks what the GPU is, which would open a context on the first."""
    ask, compiler = cuda.dispatcher.get_current_device, threading.get_ident()
    assumed = SimpleNamespace(compute_capability=capability)
    cuda.dispatcher.get_current_device = lambda: (
        assumed if threading.get_ident() == compiler else ask()
    )
    try:
        yield
    finally:
        cuda.dispatcher.get_current_device = ask


class CudaKernel:
    def __init__(self, name: str, function: Callable[..., None]) -> None:
        function.__name__ = function.__qualname__ = self.name = name
        self.arity = len(inspect.signature(function).parameters)
        self.dispatcher, self.packing = cuda.jit(function), struct.Struct(f"{self.arity}q")

    @shielded
    def compile(self, capability: Capability) -> Binary:
        signature = types.void(*[types.int64] * self.arity)
        with _assuming(capability):
            ptx, _ = cuda.compile_ptx(self.dispatcher, signature, cc=capability)
        cubin, log = toolkit.assemble(ptx, capability)
        (entry,) = re.findall(r"\.entry (\S+)\(", ptx)
        return Binary(entry, cubin, ptx, log)

    def cached(self, capability: Capability) -> tuple[str, bytes]:
        """The entry's name and the cubin, from the disk if they are there."""
        path = cache_folder(capability) / f"{self.name}.bin"
        if (stored := cache.read(path)) is None:
            binary = self.compile(capability)
            stored = zlib.compress(binary.entry.encode() + b"\0" + binary.cubin)  # to be carried
            cache.write(path, stored)
        entry, _, cubin = zlib.decompress(stored).partition(b"\0")
        return entry.decode(), cubin


def kernel(specialise: Callable[..., Callable[..., None]]) -> Callable[..., CudaKernel]:
    """Turn a function that makes a closure into one that gives that variant's `CudaKernel`."""

    @once
    @functools.wraps(specialise)
    def build(*variant: Any) -> CudaKernel:
        return CudaKernel(variant_name(specialise, variant), specialise(*variant))

    build.makes_kernels = True  # type: ignore[attr-defined]
    return build


@once
def helper(function: Function) -> Function:
    """Let kernels call `function`."""
    register_jitable(forceinline=True)(function)
    return function


def builtin(
    result: Callable[..., Any], emit: Callable[..., Any], *operands: Any
) -> Callable[[Function], Function]:
    """Give a function a meaning in kernels.

    `result` takes the arguments' types, and gives None for those that it does not know. `emit`
    takes Numba's context, builder, signature and arguments.
    """

    def define(function: Function) -> Function:
        class Typing(AbstractTemplate):
            key = staticmethod(function)

            def generic(self, args: Any, kws: Any) -> Any:
                args = [types.unliteral(kind) for kind in args]
                return None if (kind := result(*args)) is None else kind(*args)

        infer_global(function, types.Function(Typing))
        lower_builtin(function, *operands or [types.VarArg(types.Any)])(emit)
        return function

    return define


for _function in (*indexmath.IN_KERNELS, indexmath.locate_narrow):
    helper(_function)
