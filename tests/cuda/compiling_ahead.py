"""A pytest plugin for `.ci/gpu --compile-for`, which runs the tests only to compile their kernels.

No kernel runs, so results mean nothing. A test's checks are passed over, or it would stop before
its later launches. It needs `--assert=plain`, since pytest would otherwise load the tests itself.
"""

import ast
import contextlib
import sys
from importlib.machinery import PathFinder, SourceFileLoader

import pytest


class _Heedless(ast.NodeTransformer):
    def visit_Expr(self, node):
        guard = ast.withitem(ast.Name("_failed_checks_ignored", ast.Load()))
        return ast.copy_location(ast.With([guard], [self.generic_visit(node)]), node)

    visit_Assert = visit_With = visit_Expr


class _Loader(SourceFileLoader):
    def get_code(self, name):
        tree = _Heedless().visit(ast.parse(self.get_source(name)))
        return compile(ast.fix_missing_locations(tree), self.path, "exec")

    def exec_module(self, module):
        module._failed_checks_ignored = contextlib.suppress(AssertionError, pytest.fail.Exception)
        super().exec_module(module)


class _Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name.startswith("tests.") and (spec := super().find_spec(name, path)) and spec.origin:
            spec.loader = _Loader(name, spec.origin)
            return spec
        return None


def pytest_addoption(parser):
    parser.addoption("--compile-for", metavar="SM")


def pytest_load_initial_conftests(early_config):
    from numbakit.backends.cuda import compiling_for

    stack = contextlib.ExitStack()
    stack.enter_context(compiling_for(early_config.known_args_namespace.compile_for))
    early_config.add_cleanup(stack.close)
    sys.meta_path.insert(0, _Finder)
