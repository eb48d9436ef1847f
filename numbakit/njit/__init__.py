"""The operations and streams inside users' `@njit` functions: their typing and unboxing.

Each module is imported when Numba first meets something that is `overloaded_in` it.
"""

from typing import Any

import numpy as np
from numba.extending import typeof_impl

from numbakit.compiler.overloads import overloads


@typeof_impl.register(type(np.s_))
def _typeof_key_maker(maker: Any, context: Any) -> Any:
    """Numba does not know `np.s_`, the usual way to write a key."""
    return overloads("indexing").KEY_MAKER if maker is np.s_ else None
