"""Running Python when an object dies, without losing a Ctrl-C.

Python prints what a finalizer raises, and goes on. A function cannot catch an interrupt that is due
as it begins, but a generator that waits inside its `try` can. The signal is then sent again from C,
so that the code which was running gets it.
"""

import _thread
import functools
import signal
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_waiting: dict[object, weakref.ref[Any]] = {}


def when_gone(owner: Any, release: Callable[[], object]) -> None:
    """Like `weakref.finalize`, but it does nothing at exit."""
    interrupts = _releasing(key := object(), release)
    next(interrupts)
    resume = functools.partial(next, map(_thread.interrupt_main, interrupts))
    # The reference becomes the default of `next`, which only borrows it, so `resume` must own it.
    _waiting[key] = vars(resume)["reference"] = weakref.ref(owner, resume)


def _releasing(
    key: object, release: Callable[[], object], is_exiting: Callable[[], bool] = sys.is_finalizing
) -> Iterator[Any]:
    try:
        try:
            yield None
        finally:
            if not is_exiting() and _waiting.pop(key, None) is not None:
                release()
    except KeyboardInterrupt:
        yield signal.SIGINT
