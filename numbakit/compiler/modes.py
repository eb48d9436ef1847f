"""The floating-point mode of the current thread."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from numbakit.compiler.primitives import WORD, Site, primitive
from numbakit.compiler.target import is_arm, is_x86

_MXCSR_FLUSHES, _FPCR_FLUSHES = 1 << 15, 1 << 24  # in the mode registers of x86 and of Arm


def _access_mxcsr(site: Site, instruction: str, mode: Any) -> Any:
    slot = cgutils.alloca_once_value(site.builder, mode)
    if is_x86():
        at = site.builder.bitcast(slot, cgutils.voidptr_t)
        site.call(f"llvm.x86.sse.{instruction}", ir.VoidType(), at)
    return site.builder.load(slot)


@primitive(lambda: types.int32())
def current_mode(site: Site) -> Any:
    if is_arm():  # the upper half is reserved
        return site.builder.trunc(site.call("llvm.aarch64.get.fpcr", WORD), cgutils.int32_t)
    return _access_mxcsr(site, "stmxcsr", cgutils.int32_t(0))


@primitive(lambda: types.int32())
def flush_subnormals(site: Site) -> Any:
    """Round subnormal results to zero, and return the mode before.

    A decaying value would stick at the least subnormal, on which x86 can be a hundred times slower.
    Arm has one switch for results and operands, so there subnormal operands count as zero too.
    """
    mode, flushes = current_mode(site), _FPCR_FLUSHES if is_arm() else _MXCSR_FLUSHES
    restore_mode(site, site.builder.or_(mode, mode.type(flushes)))
    return mode


@primitive(lambda _: types.void(types.int32))
def restore_mode(site: Site, mode: Any) -> None:
    if is_arm():
        site.call("llvm.aarch64.set.fpcr", ir.VoidType(), site.builder.zext(mode, WORD))
    else:
        _access_mxcsr(site, "ldmxcsr", mode)
