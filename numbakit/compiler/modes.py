"""The floating-point mode of the current thread."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from numbakit.compiler.primitives import Site, primitive
from numbakit.compiler.target import is_x86

_FLUSH_TO_ZERO = 0x8000  # in x86's MXCSR


def _access_mode(site: Site, instruction: str, mode: Any) -> Any:
    slot = cgutils.alloca_once_value(site.builder, mode)
    if is_x86():
        at = site.builder.bitcast(slot, cgutils.voidptr_t)
        site.call(f"llvm.x86.sse.{instruction}", ir.VoidType(), at)
    return site.builder.load(slot)


@primitive(lambda: types.int32())
def current_mode(site: Site) -> Any:
    return _access_mode(site, "stmxcsr", cgutils.int32_t(0))


@primitive(lambda: types.int32())
def flush_subnormals(site: Site) -> Any:
    """Round subnormal results to zero, and return the mode before.

    A decaying value would stick at the least subnormal, on which x86 can be a hundred times slower.
    Other CPUs are left as they are.
    """
    mode = current_mode(site)
    restore_mode(site, site.builder.or_(mode, mode.type(_FLUSH_TO_ZERO)))
    return mode


@primitive(lambda _: types.void(types.int32))
def restore_mode(site: Site, mode: Any) -> None:
    _access_mode(site, "ldmxcsr", mode)
