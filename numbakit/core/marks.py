"""What becomes of a function when an operation that calls it is compiled for `@njit`.

An unmarked function is inlined. `compiler.inlining` reads the marks, and says what Python such
functions may use. No mark changes what a function gives in Python.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Mark(enum.Enum):
    """Each is a decorator."""

    PROCEDURE = "is compiled on its own, once, for all its callers"
    DEFERRED = "is a procedure that is compiled only when a call first reaches it"
    REMEMBERED = "runs in Python, once for each set of integers and dtypes, and gives an integer"
    BY_TYPE = "gives its `value` as it is, since the overload has checked and converted that"
    PYTHON_ONLY = "gives None or False, and a branch that needs anything else is left out"

    def __call__(self, function: Function) -> Function:
        vars(function)["mark"] = self
        return function


procedure, deferred = Mark.PROCEDURE, Mark.DEFERRED
by_type, python_only = Mark.BY_TYPE, Mark.PYTHON_ONLY


def remembered(function: Function) -> Function:
    return cast(Function, Mark.REMEMBERED(functools.cache(function)))


def planner(function: Function, kept: int = 1024) -> Function:
    """A procedure whose last results Python keeps. Compiled code plans anew in every call."""
    return cast(Function, functools.lru_cache(kept)(procedure(function)))


def bulky_planner(function: Function) -> Function:
    return planner(function, kept=256)


def by_identity(record: Function) -> Function:
    """For a planner's result, which is then a quick key for the next planner."""
    record.__hash__ = object.__hash__  # type: ignore[method-assign, assignment]
    return record


def uninterrupted(write: Function) -> Function:
    """For writes that cannot fail, and end the same if repeated: Ctrl-C leaves none of them out."""

    @functools.wraps(write)
    def whole(*args: Any) -> Any:
        try:
            return write(*args)
        except BaseException:
            write(*args)
            raise

    return cast(Function, whole)


@python_only
def in_python(flag: bool) -> bool:
    return flag
