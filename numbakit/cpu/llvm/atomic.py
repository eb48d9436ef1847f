"""Atomic operations on int64 counters, two ways to wait, and a clock."""

import sys
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numbakit.cpu.llvm.pointer import call_llvm


@intrinsic
def load_acquire(typer: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "acquire", align=8)

    return types.int64(counter), emit


@intrinsic
def compare_and_swap(typer: Any, counter: Any, expected: Any, value: Any) -> Any:
    """Store `value` if the counter holds `expected`, and say whether it did."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "acq_rel", "acquire"), 1)

    return types.boolean(counter, types.int64, types.int64), emit


@intrinsic
def increment(typer: Any, counter: Any) -> Any:
    """Add one, and return what the counter held before."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "acq_rel")

    return types.int64(counter), emit


@intrinsic
def lower_to(typer: Any, counter: Any, value: Any) -> Any:
    """Store `value` if it is less than the counter's."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.atomic_rmw("min", *args, "monotonic")

    return types.void(counter, types.int64), emit


@intrinsic
def pause(typer: Any) -> Any:
    """Tell the core that this is a spin loop."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if binding.get_process_triple().startswith("x86_64"):
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@intrinsic
def yield_core(typer: Any) -> Any:
    """Let the operating system run another thread."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
        call_llvm(builder, name, cgutils.int32_t)

    return types.void(), emit


@intrinsic
def ticks(typer: Any) -> Any:
    """A steady count at some rate of the processor's, read in a few nanoseconds."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call_llvm(builder, "llvm.readcyclecounter", ir.IntType(64))

    return types.int64(), emit
