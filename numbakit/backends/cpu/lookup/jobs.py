"""What the routines of a lookup pass to each other."""

from collections.abc import Callable
from typing import NamedTuple

from numba import types

from numbakit.backends.cpu.grids import Grid
from numbakit.compiler.frame import Kept, numba_type
from numbakit.compiler.jit import helper
from numbakit.compiler.pointer import Bytes, Ints, address_of, found_at, pointer_to

BLOCK = 1024  # lookups, or sweep points, whose offsets are held at once
GROUP = 8  # narrow rows that a mover takes at once
LINES_AHEAD = 96  # cache lines requested before they are needed
SHORT_LOOP = 8
STRIP = 256  # bytes of a bag's row that stay in registers
# For a block's offsets, which movers pad to prefetch past the last. The weights, if there are any,
# lie this far after the offsets in the rows, each at the start of a word.
ROOM = BLOCK + LINES_AHEAD + 2 * GROUP

BY_LOOKUPS, BY_SWEEP, BY_BYTES, BY_TABLE_ROWS, BY_BAGS = range(5)


class Route(NamedTuple):
    """How to go through a plan."""

    split: int  # what the threads share out
    sweeps_inside: bool  # whether movers run along the sweep, not along the lookups
    block: int  # lookups read at once
    ahead: int  # rows between a prefetch and its use
    head: int  # bytes of each row to prefetch


class Pass(NamedTuple):
    """`length` rows of `width` bytes, at `table + base + table_at[n]` and `rows + rows_at[n]`.

    A mover meanwhile prefetches the first `head` bytes of row `n + ahead`, counted from `next_base`
    in the table. A row longer than `head` also prefetches that far ahead within itself.
    """

    length: int
    width: int
    table: Bytes
    base: int
    table_at: Ints
    rows: Bytes
    rows_at: Ints
    next_base: int
    ahead: int
    head: int
    clears: bool  # whether a copy gives zeros for a missing row, or leaves it out
    begun: int  # the offset in the rows of a bag that an earlier pass has begun
    in_table: int  # how far `table` lies from the start of its array
    in_rows: int


Mover = Callable[[Pass], None]
Reader = Callable[["Call", int, int, Ints, Ints], int]
# Its bytes are those of its part: a copy of the table, or with bags a spare row.
Taker = Callable[["Call", Bytes, int, int, int, int], int]
OwnerFilter = Callable[["Call", int, int, Ints, int, Ints, Ints], int]


class Copies(NamedTuple):
    """Of the table, if each part folds into one of its own."""

    bytes: int
    blank: int  # the word with which it first fills that


class Sources(NamedTuple):
    """The jobs that read for a reader of coordinates or of bags."""

    jobs: Ints
    number: int


class Bagging(NamedTuple):
    number: int  # or -1
    row_bytes: int
    has_spares: bool  # whether parts may share a long bag


class Job(NamedTuple):
    lookups: Grid
    sweep: Grid
    width: int
    size: int
    stride: int
    mode: int
    route: Route
    reader: Reader
    mover: Mover  # null to only check the indices
    taker: Taker  # may be null
    owner_filter: OwnerFilter  # given if threads own rows of the table
    clears: bool
    copies: Copies
    sources: Sources
    bags: Bagging


class Call(NamedTuple):
    """Any further coordinates, or the weights, follow."""

    job: Kept[Job]
    table: Bytes
    rows: Bytes
    bounds: Ints  # of the bags, or else how many lookups there are
    spares: Bytes  # for each part, a row for the rest of a bag that another has begun
    shared: Ints  # and that bag's number
    indices: Bytes


_JOB, CALL_WORDS = numba_type(Job), len(Call._fields)


@helper
def job_of(call: Call, source: int) -> Job:
    return found_at(_JOB, call.job.sources.jobs[source])


@helper
def array_of(call: Call, source: int) -> int:
    """The address of the indices, or of an array that follows them."""
    return pointer_to(types.int64, address_of(call))[CALL_WORDS - 1 + source]
