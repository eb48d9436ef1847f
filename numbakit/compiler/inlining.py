"""Making the operations and their planners, as they are written, into something Numba compiles.

Each call of a plain function is replaced as `core.marks` and the stand-ins say, or else inlined.
Branches that this or an argument of None decides are dropped. What remains may use:

- numbers, tuples and NamedTuples, whose `__call__` is their only method;
- lists as `compiler.lists` has them, with displays and comprehensions. A `Shape` is one too, so a
  list must not change once it has gone through `tuple`. A comprehension enters a record that way;
- an array's `shape`, `strides`, `dtype` and `itemsize`;
- `is None`, but not on what `:=` assigns, which Numba loses;
- `raise` with a class and its arguments, among which a list is written `tuple(ints)`.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numba import types
from numba.core import ir, ir_utils
from numba.core.inline_closurecall import inline_closure_call
from numba.core.postproc import PostProcessor

from numbakit.compiler.lists import LIST_METHODS, as_list, new_list, saved_for_error
from numbakit.core.marks import Mark

_UNKNOWN, _NOT_NONE = object(), object()


@dataclass
class Inliner:
    code: Any  # Numba's IR of a function
    kinds: Sequence[Any]  # of its arguments
    replacement: Callable[[Any], Any]
    methods: dict[str, Any]  # that stand for a function, whatever they are called on

    def run(self) -> None:
        code, last_label = self.code, ir_utils._the_max_label._value
        code._definitions = ir_utils.build_definitions(code.blocks)
        pending, reached = [min(code.blocks)], set()
        while pending:
            if (label := pending.pop()) not in reached:
                reached.add(label)
                self._rewrite(code.blocks[label])
                pending += code.blocks[label].terminator.get_targets()
        code.blocks = {label: code.blocks[label] for label in sorted(reached)}
        self._forget_functions()
        code.blocks = ir_utils.flatten_labels(ir_utils.simplify_CFG(code.blocks))
        # Numba's count of labels, which is for the whole process, doubles with each comprehension.
        ir_utils._the_max_label._value = max(last_label, len(code.blocks))
        code._definitions = ir_utils.build_definitions(code.blocks)
        PostProcessor(code).run()

    def _forget_functions(self) -> None:
        """Their calls are gone, and Numba has no type for them."""
        assignments = [
            s for block in self.code.blocks.values() for s in block.find_insts(ir.Assign)
        ]
        for statement, named in [(each, self._named(each.value)) for each in assignments]:
            if callable(named) and (
                inspect.isfunction(named) or self.replacement(named) is not named
            ):
                statement.value = ir.Const(None, statement.loc)

    def _named(self, source: Any, seen: frozenset[str] = frozenset()) -> Any:
        """The global, or the module's attribute, that a variable or an expression stands for."""
        # A branch among a call's arguments makes copies of the variable that holds the function.
        if isinstance(source, ir.Var) and source.name not in seen:
            return self._named(self.code._definitions[source.name][0], seen | {source.name})
        if isinstance(source, ir.Expr) and source.op == "getattr":
            if inspect.ismodule(owner := self._named(source.value, seen)):
                return getattr(owner, source.attr)
            return self.methods.get(source.attr, _UNKNOWN if source.attr in LIST_METHODS else None)
        return source.value if isinstance(source, ir.Global) else None

    def _definition(self, source: Any) -> Any:
        while isinstance(source, ir.Var) and len(found := self.code._definitions[source.name]) == 1:
            source = found[0]
        return source

    def _is_call(self, source: Any, function: Any) -> bool:
        return getattr(source, "op", None) == "call" and self._named(source.func) is function

    def _constant(self, variable: Any) -> Any:
        source = self._definition(variable)
        if isinstance(source, ir.Const):
            return source.value
        if isinstance(source, ir.Arg) and not isinstance(self.kinds[source.index], types.Optional):
            return None if self.kinds[source.index] == types.none else _NOT_NONE
        if self._is_call(source, bool):
            value = self._constant(source.args[0])
            return _UNKNOWN if value in (_UNKNOWN, _NOT_NONE) else bool(value)
        if getattr(source, "op", None) == "binop" and source.fn in (operator.is_, operator.is_not):
            value, other = self._constant(source.lhs), self._constant(source.rhs)
            return source.fn(value, None) if other is None and value is not _UNKNOWN else _UNKNOWN
        return _UNKNOWN

    def _rewrite(self, block: Any) -> None:
        """Up to the first call that is inlined, which leaves the rest in another block."""
        for statement in list(block.find_insts(ir.Assign)):
            operation = statement.value.op if isinstance(statement.value, ir.Expr) else None
            if operation == "build_list":
                self._call(block, statement, new_list, statement.value.items)
            elif operation == "call" and self._rewrite_call(block, statement):
                return
        last = block.terminator
        if isinstance(last, ir.Branch) and (taken := self._constant(last.cond)) is not _UNKNOWN:
            block.body[-1] = ir.Jump(last.truebr if taken else last.falsebr, last.loc)

    def _rewrite_call(self, block: Any, statement: Any) -> bool:
        """Returns whether the call was inlined."""
        call, named = statement.value, self._named(statement.value.func)
        if named is None:
            self._call(block, statement, self.replacement(operator.call), [call.func, *call.args])
            return False
        function = self.replacement(named)
        mark = getattr(function, "mark", None)
        if mark is Mark.PYTHON_ONLY:
            is_flag = function.__annotations__["return"] is bool
            self._define(statement, ir.Const(False if is_flag else None, call.loc))
        elif mark is Mark.BY_TYPE:
            at = list(inspect.signature(function).parameters).index("value")
            self._define(statement, call.args[at])
        elif inspect.isfunction(function):
            at = block.body.index(statement)
            inline_closure_call(self.code, {}, block, at, inspect.unwrap(function))
            return True
        elif function is not named or hasattr(named, "_fields"):
            self._call(block, statement, function, self._positional(block, statement, named))
        elif inspect.isclass(named) and issubclass(named, Exception):
            call.args = [self._for_error(block, statement, arg) for arg in call.args]
        return False

    def _positional(self, block: Any, statement: Any, function: Any) -> list[Any]:
        """A call's arguments, with the defaults that it leaves out."""
        call = statement.value
        if not (hasattr(function, "_fields") or inspect.isfunction(inspect.unwrap(function))):
            return list(call.args)
        given = inspect.signature(function).bind(*call.args, **dict(call.kws))
        given.apply_defaults()
        return [
            arg
            if isinstance(arg, ir.Var)
            else self._before(block, statement, ir.Const(arg, call.loc))
            for arg in given.args
        ]

    def _for_error(self, block: Any, statement: Any, arg: Any) -> Any:
        if not self._is_call(self._definition(arg), as_list):
            return arg
        saver = self._before(block, statement, ir.Global("saver", saved_for_error, arg.loc))
        return self._before(block, statement, ir.Expr.call(saver, [arg], (), arg.loc))

    def _before(self, block: Any, statement: Any, value: Any) -> Any:
        """A new variable, which gets `value` just before `statement`."""
        variable = ir.Var(block.scope, ir_utils.mk_unique_var("$inlined"), statement.loc)
        block.body.insert(block.body.index(statement), ir.Assign(value, variable, statement.loc))
        self.code._definitions[variable.name].append(value)
        return variable

    def _define(self, statement: Any, value: Any) -> None:
        known = self.code._definitions[statement.target.name]
        known[:] = [value if each is statement.value else each for each in known]
        statement.value = value

    def _call(self, block: Any, statement: Any, function: Any, args: Any) -> None:
        callee = self._before(block, statement, ir.Global("callee", function, statement.loc))
        self._define(statement, ir.Expr.call(callee, args, (), statement.loc))
