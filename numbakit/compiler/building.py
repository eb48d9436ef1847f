"""Building each thing once, safe from other threads, from forks and from Ctrl-C.

Numba and llvmlite do not survive an exception at an arbitrary line: a registry stays half filled,
or LLVM gets no answer from a callback. So the compiler runs where Python raises none, on a thread
of its own, while the caller waits and can be interrupted at once.
"""

import contextlib
import functools
import importlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

from numba.core.compiler_lock import global_compiler_lock

from numbakit.compiler.versions import guarded
from numbakit.core.marks import Function

_STACK_BYTES = 16 << 20  # LLVM recurses deeply, whatever size the program gives its own threads
_WAKE_SECONDS = 0.1  # on Windows no signal ends a wait

_lock = global_compiler_lock._lock  # its wrapper is Python, which an interrupt can leave halfway
_INTERRUPTED = "numbakit_interrupted"  # an attribute, since a weak set could swallow a Ctrl-C

if hasattr(os, "register_at_fork"):
    # A child forked while another thread builds would inherit a lock that nobody releases.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def once(build: Function) -> Function:
    """Like `functools.cache`, but threads that miss together still build only one result.

    For short work on the calling thread, which Ctrl-C waits for.
    """
    cached = functools.cache(build)

    @functools.cache
    @functools.wraps(build)
    def first_call(*args: Any) -> Any:
        with _lock, _interrupts_held(), guarded():
            return cached(*args)

    return cast(Function, first_call)


@once
def imported(name: str) -> Any:
    """A module that is left until it is needed. No fork or Ctrl-C leaves it half imported."""
    return importlib.import_module(name)


def compiled_once(build: Function) -> Function:
    """`once` for work that compiles."""
    return cast(Function, functools.cache(shielded(functools.cache(build))))


def shielded(build: Function) -> Function:
    """Run `build` under the compiler's lock. Ctrl-C stops it only between shielded calls."""

    @functools.wraps(build)
    def call(*args: Any) -> Any:
        if _INTERRUPTED in vars(threading.current_thread()):
            raise KeyboardInterrupt
        # Whoever holds the lock, as Numba does for a user's function, must do the work itself.
        if not _lock._is_owned():
            builder = _Builder(functools.partial(build, *args))
            try:
                if builder.try_to_start():
                    return builder.result()
            except BaseException:
                vars(builder)[_INTERRUPTED] = True  # harmless if the error is its own
                raise
        with _lock, _interrupts_held():
            return build(*args)

    return cast(Function, call)


class _Builder(threading.Thread):
    """It is no daemon, since a process that exits under LLVM's feet may crash."""

    def __init__(self, build: Callable[[], Any]) -> None:
        super().__init__(name="numbakit compiler", daemon=False)
        self._build = build
        self._result: Any = None
        self._error: BaseException | None = None
        self._is_running = threading.Lock()  # an interrupted `join` takes a thread for finished
        self._is_running.acquire()

    def try_to_start(self) -> bool:
        """There may be no more threads to be had, as when Python is shutting down."""
        before = threading.stack_size(_STACK_BYTES)
        try:
            self.start()
        except RuntimeError:
            return False
        finally:
            if before != _STACK_BYTES:  # or it is another builder's, which will put it back
                threading.stack_size(before)
        return True

    def run(self) -> None:
        try:
            with _lock, guarded():
                self._result = self._build()
        except BaseException as error:
            self._error = error
        self._is_running.release()

    def result(self) -> Any:
        while not self._is_running.acquire(timeout=_WAKE_SECONDS):
            pass
        if self._error:
            raise self._error
        return self._result


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """Put off Python's own answer to Ctrl-C until the block ends."""
    thread, usual = threading.current_thread(), signal.default_int_handler
    if thread is not threading.main_thread() or signal.getsignal(signal.SIGINT) is not usual:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: setattr(thread, _INTERRUPTED, True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if vars(thread).pop(_INTERRUPTED, False):
            raise KeyboardInterrupt from None
