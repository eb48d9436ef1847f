"""The floating-point mode of the current thread."""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numbakit.cpu.llvm.pointer import call_llvm

_FLUSH_TO_ZERO = 0x8000  # in x86's MXCSR


def _access_mode(builder: Any, instruction: str, mode: Any) -> Any:
    slot = cgutils.alloca_once_value(builder, mode)
    if binding.get_process_triple().startswith("x86_64"):
        at = builder.bitcast(slot, cgutils.voidptr_t)
        call_llvm(builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), at)
    return builder.load(slot)


@intrinsic
def current_mode(typer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _access_mode(builder, "stmxcsr", cgutils.int32_t(0))

    return types.int32(), emit


@intrinsic
def flush_subnormals(typer: Any) -> Any:
    """Round subnormal results to zero, and return the mode before.

    A decaying value would stick at the least subnormal, on which x86 can be a hundred times slower.
    Other CPUs are left as they are.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mode = _access_mode(builder, "stmxcsr", cgutils.int32_t(0))
        _access_mode(builder, "ldmxcsr", builder.or_(mode, mode.type(_FLUSH_TO_ZERO)))
        return mode

    return types.int32(), emit


@intrinsic
def restore_mode(typer: Any, mode: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _access_mode(builder, "ldmxcsr", args[0])

    return types.void(types.int32), emit
