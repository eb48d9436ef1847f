"""Compiling the checks and planners of `ops`, as they are written, into code that never allocates.

Every plain function that is called gets inlined, so that each list can lie on the stack of the
outermost one. This is the Python that such functions may use:

- what `StackList` takes, with list displays and comprehensions, for at most two items an axis;
- the functions in `_STAND_INS`, and whatever else Numba compiles without a list of its own;
- `raise` with a class and its arguments, where `tuple(ints)` may be one.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import ir, ir_utils
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.inline_closurecall import inline_closure_call
from numba.core.postproc import PostProcessor
from numba.core.untyped_passes import InlineClosureLikes

from numbakit.cpu.llvm.lists import kept_for_error, new_list, words_of
from numbakit.cpu.llvm.pointer import stack
from numbakit.cpu.strided.summing import SEGMENT
from numbakit.ops import axes


def _copied(values: list[Any]) -> list[Any]:
    return [value for value in values]  # noqa: C416


def _product(values: list[int]) -> int:
    product = 1
    for value in values:
        product *= value
    return product


def _sorted(values: list[Any], reverse: bool = False) -> list[Any]:
    ordered = []
    for value in values:
        ordered.append(value)
        at = len(ordered) - 1
        while at and (ordered[at - 1] < value) == reverse:
            ordered[at] = ordered[at - 1]
            at -= 1
        ordered[at] = value
    return ordered


def _all_offsets(points: list[axes.Axis], array: int) -> Any:
    """For no more points than a segment has."""
    offsets, count, axis = stack(types.int64, SEGMENT), 1, len(points)
    offsets[0] = 0
    while axis:
        axis -= 1
        size, stride = points[axis][0], points[axis][array]
        for n in range(count, count * size):
            offsets[n] = offsets[n - count] + stride
        count *= size
    return offsets


_STAND_INS: dict[Any, Any] = {
    list: _copied,
    tuple: kept_for_error,
    sorted: _sorted,
    math.prod: _product,
    axes.axis_table: words_of,
    axes.all_offsets: _all_offsets,
}


def stand_in(function: Callable[..., Any], compiled: Any) -> None:
    """Have compiled code call `compiled` in place of `function`."""
    _STAND_INS[function] = compiled


def _named(code: Any, source: Any, seen: frozenset[str] = frozenset()) -> Any:
    """The global, or the module's attribute, that a variable or an expression stands for."""
    # A branch among a call's arguments makes copies of the variable that holds the function.
    if isinstance(source, ir.Var) and source.name not in seen:
        return _named(code, code._definitions[source.name][0], seen | {source.name})
    if isinstance(source, ir.Expr) and source.op == "getattr":
        owner = _named(code, source.value, seen)
        return getattr(owner, source.attr) if inspect.ismodule(owner) else None
    return source.value if isinstance(source, ir.Global) else None


def _call_instead(block: Any, at: int, function: Any, args: Any, kws: Any = ()) -> None:
    statement, place = block.body[at], block.body[at].loc
    callee = block.scope.redefine("$stand_in", place)
    statement.value = ir.Expr.call(callee, args, kws, place)
    block.body.insert(at, ir.Assign(ir.Global("stand_in", function, place), callee, place))


@register_pass(mutates_CFG=True, analysis_only=False)
class _Inline(FunctionPass):
    _name = "numbakit_inline"

    def __init__(self) -> None:
        FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        code, last_label = state.func_ir, ir_utils._the_max_label._value
        code._definitions = ir_utils.build_definitions(code.blocks)
        pending = list(code.blocks.items())
        while pending:
            self._rewrite(code, pending.pop()[1], pending)
        code._definitions = ir_utils.build_definitions(code.blocks)
        for block in code.blocks.values():
            for statement in block.find_insts(ir.Assign):
                named = _named(code, statement.value)
                if inspect.isfunction(named) or named is math.prod:  # Numba has no type for these
                    statement.value = ir.Const(None, statement.loc)
        code.blocks = ir_utils.flatten_labels(ir_utils.simplify_CFG(code.blocks))
        # Numba's count of labels, which is for the whole process, doubles with each comprehension.
        ir_utils._the_max_label._value = max(last_label, len(code.blocks))
        code._definitions = ir_utils.build_definitions(code.blocks)
        PostProcessor(code).run()
        return True

    def _rewrite(self, code: Any, block: Any, pending: list[Any]) -> None:
        """Up to the first call that is inlined, which leaves the rest in a pending block."""
        at = 0
        while at < len(block.body):
            value: Any = getattr(block.body[at], "value", None)
            operation = value.op if isinstance(value, ir.Expr) else None
            if operation == "build_list":
                _call_instead(block, at, new_list, value.items)
                at += 1
            elif operation == "call":
                callee = _named(code, value.func)
                compiled = _STAND_INS.get(callee, callee)
                if inspect.isfunction(compiled):
                    inline_closure_call(code, {}, block, at, compiled, work_list=pending)
                    return
                if compiled is not callee:
                    _call_instead(block, at, compiled, value.args, value.kws)
                    at += 1
            at += 1


class InliningCompiler(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_Inline, InlineClosureLikes)
        passes.finalize()
        return [passes]
