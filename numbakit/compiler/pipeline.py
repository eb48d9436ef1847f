"""Numba's compiler, without the work that kernels do not need. A first call waits for all of it."""

import functools
import importlib
import operator
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.registry import cpu_target

# For `with`, closures, `raise`, inlining, array expressions and reference counts, none of which
# kernels have, and for reports that nobody reads.
_NEEDLESS_PASSES = {
    "ir_processing",
    "with_lifting",
    "inline_closure_likes",
    "rewrite_semantic_constants",
    "Rewrite dynamic raises",
    "make_function_op_code_to_jit_function",
    "inline_inlinables",
    "find_literally",
    "literal_unroll",
    "LiteralPropagation",
    "inline_overloads",
    "nopython_rewrites",
    "nopython_supported_feature_validation",
    "ir_legalization",
    "annotate_types",
}
_OPERATORS = {bool, *filter(callable, vars(operator).values())}


@functools.cache
def _signature_of(function: Any, args: tuple[Any, ...]) -> Any:
    return cpu_target.typing_context.resolve_function_type(function, args, {})


@functools.cache
def _size_of(kind: Any) -> int:
    """LLVM parses a module to answer, and Numba asks for every variable."""
    return cpu_target.target_context.get_abi_sizeof(kind)


@functools.cache
def _import_without_scipy() -> None:
    """Numba would import SciPy's linear algebra, only to learn that it is installed."""
    linalg: Any = importlib.import_module("numba.np.linalg")
    usual, linalg.ensure_blas = linalg.ensure_blas, lambda: None
    try:
        importlib.import_module("numba.np.arraymath")
    finally:
        linalg.ensure_blas = usual


class _Typing:
    """Numba's typing context, which would try every overload of `+` anew for each addition."""

    def __getattr__(self, name: str) -> Any:
        return getattr(cpu_target.typing_context, name)

    def resolve_function_type(self, function: Any, args: Any, keywords: Any) -> Any:
        if getattr(function, "typing_key", function) in _OPERATORS and not keywords:
            return _signature_of(function, tuple(args))
        return cpu_target.typing_context.resolve_function_type(function, args, keywords)


class _OptimisedOnce(JITCodeLibrary):
    """Numba's two earlier rounds serve to prune reference counts, which kernels do not keep."""

    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _LinkedOnly(_OptimisedOnce):
    """Each caller optimises a copy, so this has no machine code, address or environment."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    @property
    def codegen(self) -> Any:
        return self if self._finalized else self._codegen

    def set_env(self, name: str, environment: Any) -> None:
        """What Numba asks of the `codegen` once the library is final."""


class RoutineCompiler(CompilerBase):
    _library = _OptimisedOnce

    def __init__(self, *arguments: Any) -> None:
        _import_without_scipy()
        super().__init__(*arguments)

    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.targetctx.get_abi_sizeof = _size_of
        if not state.flags.auto_parallel.enabled:
            state.typingctx = _Typing()
        state.library = self._library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        pipeline = DefaultPassBuilder.define_nopython_pipeline(state)
        pipeline.passes = [
            each for each in pipeline.passes if each[0].name() not in _NEEDLESS_PASSES
        ]
        pipeline.finalize()
        return [pipeline]


class HelperCompiler(RoutineCompiler):
    _library = _LinkedOnly
