"""Bringing an error back from Numba's worker threads, in users' parallel loops that call numbakit.

Numba raises it in the worker's own Python state, and then throws that away. But it hands every
worker a pointer that it has no use for. Here that names a *report* on the caller's stack, where
the first worker to fail leaves its status. Loops that do not call numbakit stay as they are.
"""

import functools
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.callconv import CPUCallConv, errcode_t, excinfo_ptr_t
from numba.core.cpu import CPUContext
from numba.np.ufunc import parallel
from numba.parfors import parfor_lowering

from numbakit.compiler.linking import calls_procedures

_REPORT = ir.LiteralStructType([errcode_t, excinfo_ptr_t])
_BYTES, _SIZES = cgutils.voidptr_t, cgutils.intp_t.as_pointer()
_LOOP = ir.FunctionType(ir.VoidType(), [_BYTES.as_pointer(), _SIZES, _SIZES, _BYTES])  # a ufunc's


def _fields(builder: Any, report: Any) -> list[Any]:
    typed = builder.bitcast(report, _REPORT.as_pointer())
    return [cgutils.gep_inbounds(builder, typed, 0, n) for n in range(len(_REPORT))]


def _new_report(builder: Any) -> Any:
    return builder.bitcast(cgutils.alloca_once_value(builder, _REPORT(None)), _BYTES)


def _status(context: Any, builder: Any, report: Any) -> Any:
    fields = map(builder.load, _fields(builder, report))
    return context.call_conv._get_return_status(builder, *fields)


class _Reporting(CPUCallConv):
    def raise_error(self, builder: Any, python: Any, status: Any) -> None:
        code, details = _fields(builder, builder.function.args[-1])
        swap = builder.cmpxchg(code, errcode_t(0), status.code, "monotonic")
        with builder.if_else(builder.extract_value(swap, 1)) as (first, later):
            with first:
                builder.store(status.excinfoptr, details)
            with later, builder.if_then(status.is_user_exc):
                super().raise_error(builder, python, status)  # which frees it
                python.err_clear()


class _ReportingContext(CPUContext):
    call_conv = property(_Reporting)


def _reporting(context: Any) -> Any:
    copy = context.subtarget()
    copy.__class__ = _ReportingContext
    return copy


def _raising(context: Any, loop: Any) -> Any:
    """A ufunc's loop that raises what the workers of `loop` report."""
    library = context.codegen().create_library(name := f"{loop.name}.raising")
    module = library.create_ir_module(name)
    function = ir.Function(module, _LOOP, name)
    builder = ir.IRBuilder(function.append_basic_block())
    python, report = context.get_python_api(builder), _new_report(builder)
    builder.call(ir.Function(module, _LOOP, loop.name), [*function.args[:-1], report])
    status = _status(context, builder, report)
    with cgutils.if_unlikely(builder, status.is_error):
        state = python.gil_ensure()
        context.call_conv.raise_error(builder, python, status)
        python.gil_release(state)
    builder.ret_void()
    library.add_ir_module(module)
    library.add_linking_library(loop.library)
    return loop._replace(library=library, name=name)


def _replacing(module: Any, name: str) -> Any:
    """The decorated function gets the one that it replaces as its first argument."""
    return lambda ours: setattr(module, name, functools.partial(ours, getattr(module, name)))


@_replacing(parallel, "build_ufunc_wrapper")
def _vectorize(usual: Any, library: Any, context: Any, *rest: Any) -> Any:
    if not calls_procedures(library):
        return usual(library, context, *rest)
    return _raising(context, usual(library, _reporting(context), *rest))


@_replacing(parallel, "build_gufunc_wrapper")
def _guvectorize(
    usual: Any, function: Any, body: Any, sin: Any, sout: Any, cache: bool, is_parfors: bool
) -> Any:
    """A `prange` comes this way too."""
    if not calls_procedures(body.library):
        return usual(function, body, sin, sout, cache, is_parfors)
    reporting = body._replace(target_context=_reporting(body.target_context))
    loop = usual(function, reporting, sin, sout, False, is_parfors)  # a cached one may be stale
    return loop if is_parfors else _raising(body.target_context, loop)


@_replacing(parfor_lowering, "call_parallel_gufunc")
def _prange(usual: Any, lowerer: Any, body: Any, *rest: Any) -> None:
    if not calls_procedures(body.library):
        usual(lowerer, body, *rest)
        return
    context, builder = lowerer.context, lowerer.builder
    report = _new_report(builder)
    usual(lowerer, body, *rest)
    calls = (each for each in builder.block.instructions if isinstance(each, ir.CallInstr))
    (launch,) = (each for each in calls if each.callee.function_type == _LOOP)
    launch.replace_usage(launch.args[-1], report)
    status = _status(context, builder, report)
    with cgutils.if_unlikely(builder, status.is_error):
        context.call_conv.return_status_propagate(builder, status)
