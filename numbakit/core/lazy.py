"""Results that are computed on first use, and kept by the object that they are about."""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from numbakit.core.marks import Function

Value = TypeVar("Value")


class lazy(Generic[Value]):
    """`functools.cached_property` without the lock that it has in Python 3.11.

    All instances share that lock, so a fork can leave it held for good.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, owner: Any, kind: type | None = None) -> Value:
        if owner is None:
            return self  # type: ignore[return-value]
        return vars(owner).setdefault(self._compute.__name__, self._compute(owner))


def kept_on_first(compute: Function) -> Function:
    """`functools.cache`, but the first argument keeps the results, which are so freed with it."""

    @functools.wraps(compute)
    def recall(owner: Any, *args: Any) -> Any:
        results = vars(owner).setdefault(compute.__name__, {})
        if args not in results:
            results.setdefault(args, compute(owner, *args))
        return results[args]

    return cast(Function, recall)
