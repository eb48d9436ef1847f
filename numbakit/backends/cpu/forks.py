"""Whether a fork has left this process a pool without its threads.

GNU OpenMP hangs or kills a child that enters such a pool, and cannot be asked if it has one. So
any doubt counts as a yes.
"""

import os
from pathlib import Path

from numbakit.compiler import pool

_OWN = Path("/proc/self")
_FLAGS, _THREADS = 6, 17  # among the fields of `stat` that follow the name
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_NUMBA_POOLS = b"/omppool.", b"/tbbpool.", b"/workqueue."


def _stat(process: Path, field: int) -> int:
    return int((process / "stat").read_bytes().rpartition(b")")[2].split()[field])


def is_forked(process: Path = _OWN) -> bool:
    """This also tells of a fork before the import, when no hook of ours could notice."""
    try:
        return bool(_stat(process, _FLAGS) & _FORKED_WITHOUT_EXEC)
    except OSError:
        return False


def has_inherited_pool() -> bool:
    """For a forked process."""
    try:
        return pool.may_be_running() and _parent_may_have_pool()
    except OSError:
        return True


def _parent_may_have_pool() -> bool:
    parent, command = Path("/proc", str(os.getppid())), (_OWN / "cmdline").read_bytes()
    if parent.name == "1" or (parent / "cmdline").read_bytes() != command:
        return True  # an orphan, perhaps
    libraries = (parent / "maps").read_bytes()
    if not libraries or any(name in libraries for name in _NUMBA_POOLS):
        return True
    # A pool lasts as long as the thread that started it, and a fork server forks from its first.
    is_server = b"multiprocessing.forkserver" in command and not is_forked(parent)
    return b"/libgomp" in libraries and not (is_server and _stat(parent, _THREADS) == 1)
