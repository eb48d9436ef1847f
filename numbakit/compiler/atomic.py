"""Atomic operations on int64 counters, two ways to wait, and a clock."""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from numbakit.compiler.primitives import WORD, Site, primitive
from numbakit.compiler.target import is_x86


@primitive(lambda counter: types.int64(counter))
def load_acquire(site: Site, counter: Any) -> Any:
    return site.builder.load_atomic(counter, "acquire", align=8)


@primitive(lambda counter, *_: types.boolean(counter, types.int64, types.int64))
def compare_and_swap(site: Site, counter: Any, expected: Any, value: Any) -> Any:
    """Store `value` if the counter holds `expected`, and say whether it did."""
    outcome = site.builder.cmpxchg(counter, expected, value, "acq_rel", "acquire")
    return site.builder.extract_value(outcome, 1)


@primitive(lambda counter, _: types.int64(counter, types.int64))
def add(site: Site, counter: Any, amount: Any) -> Any:
    """Return what the counter held before."""
    return site.builder.atomic_rmw("add", counter, amount, "acq_rel")


@primitive(lambda counter, _: types.void(counter, types.int64))
def lower_to(site: Site, counter: Any, value: Any) -> None:
    """Store `value` if it is less than the counter's. It orders nothing: read it after a join."""
    site.builder.atomic_rmw("min", counter, value, "monotonic")


@primitive(lambda: types.void())
def pause(site: Site) -> None:
    """Tell the core that this is a spin loop."""
    if is_x86():
        site.call("llvm.x86.sse2.pause", ir.VoidType())


@primitive(lambda: types.void())
def yield_core(site: Site) -> None:
    """Let the operating system run another thread."""
    site.call("SwitchToThread" if sys.platform == "win32" else "sched_yield", cgutils.int32_t)


@primitive(lambda: types.int64())
def ticks(site: Site) -> Any:
    """A steady count at some rate of the processor's, read in a few nanoseconds."""
    return site.call("llvm.readcyclecounter", WORD)
