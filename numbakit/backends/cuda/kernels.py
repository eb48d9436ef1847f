"""How GPU code is compiled.

A *kernel* takes only 64-bit integers, addresses among them, so that a launch types no argument.
A *helper* is compiled into its callers, and a *builtin* is LLVM IR. In Numba's simulator both stay
plain Python.
"""

import functools
import inspect
import re
from collections.abc import Callable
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
from numbakit.backends.cuda import assembler
from numbakit.compiler import cache
from numbakit.compiler.building import once, shielded
from numbakit.compiler.jit import variant_name
from numbakit.core.marks import Function

IS_SIMULATED = bool(cuda.config.ENABLE_CUDASIM)
BLOCK = 4 if IS_SIMULATED else 256  # threads; the simulator starts a Python thread for each
WARP = 2 if IS_SIMULATED else 32


class Binary(NamedTuple):
    entry: str
    cubin: bytes
    ptx: str
    log: str  # the assembler's, with registers and spills


class CudaKernel:
    def __init__(self, name: str, function: Callable[..., None]) -> None:
        function.__name__ = function.__qualname__ = self.name = name
        self.arity = len(inspect.signature(function).parameters)
        self.dispatcher = cuda.jit(function)

    @shielded
    def compile(self, capability: tuple[int, ...]) -> Binary:
        signature = types.void(*[types.int64] * self.arity)
        ptx, _ = cuda.compile_ptx(self.dispatcher, signature, cc=capability)
        cubin, log = assembler.assemble(ptx, capability)
        (entry,) = re.findall(r"\.entry (\S+)\(", ptx)
        return Binary(entry, cubin, ptx, log)

    def cached(self, capability: tuple[int, ...]) -> tuple[str, bytes]:
        """The entry's name and the cubin, from the disk if they are there."""
        versions = "_".join(map(str, (*capability, *assembler.version(), numba_cuda.__version__)))
        name = f"cuda_{self.name}_{versions}"
        if (stored := cache.read_entry(name)) is None:
            binary = self.compile(capability)
            cache.write_entry(name, stored := binary.entry.encode() + b"\0" + binary.cubin)
        entry, _, cubin = stored.partition(b"\0")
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
