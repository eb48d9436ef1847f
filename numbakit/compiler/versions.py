"""One clear error where a release of Numba or llvmlite lacks an internal that we use."""

import contextlib
import inspect
from collections.abc import Iterator

import llvmlite
import numba

OLDEST, NEWEST = "0.62", "0.68"  # the releases of Numba that the tests have passed on


def _library_at_fault(error: ImportError | AttributeError) -> str:
    if isinstance(error, ImportError):
        return (error.name or "").partition(".")[0]
    module = error.obj if inspect.ismodule(error.obj) else inspect.getmodule(error.obj)
    return getattr(module, "__name__", "").partition(".")[0]


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        if _library_at_fault(error) not in ("numba", "llvmlite"):
            raise
        raise ImportError(
            f"numbakit does not work with Numba {numba.__version__} and llvmlite "
            f"{llvmlite.__version__}: {error}. It works with Numba {OLDEST} to {NEWEST}: upgrade "
            f"numbakit, or run pip install 'numba=={NEWEST}.*'"
        ) from error
