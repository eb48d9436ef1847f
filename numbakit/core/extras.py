"""Libraries that only some users install."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import an optional library."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{module} is needed for this; install the extra numbakit[{extra}]", name=module
        ) from error
