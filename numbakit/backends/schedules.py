"""The order in which a direction visits the rows of a (T, B, width) batch, and their packing."""

import functools
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from numbakit.backends.engine import Counts, Scattered
from numbakit.backends.pieces import as_slice
from numbakit.core.host import Array
from numbakit.core.lazy import lazy


class Schedule(Protocol):
    """Some consecutive steps of a direction. A sequence is as `engine` describes it."""

    steps: int

    @property
    def counts(self) -> Counts: ...

    @property
    def shape(self) -> tuple[int, ...]:
        """That of a sequence, without its width."""

    def cut(self, length: int) -> Iterator["Schedule"]:
        """The same steps, `length` at a time."""

    def read(self, batch: Array) -> Array:
        """The sequence of these steps: a view if possible, and not always with contiguous rows."""

    def write(self, batch: Array, sequence: Array) -> None: ...


class Even:
    """Every row has every step."""

    counts = None

    def __init__(self, times: range, batch: int) -> None:
        self._times, self.steps, self.shape = times, len(times), (len(times), batch)
        self._key = as_slice(times)

    def cut(self, length: int) -> Iterator[Schedule]:
        for start in range(0, self.shape[0], length):
            yield Even(self._times[start : start + length], self.shape[1])

    def read(self, batch: Array) -> Array:
        return batch[self._key]

    def write(self, batch: Array, sequence: Array) -> None:
        batch[self._key] = sequence


class Lengths:
    """Rows of unequal lengths, which the engines take longest first. Idle ones are left out."""

    def __init__(self, lengths: np.ndarray) -> None:
        active = lengths.astype(bool).nonzero()[0]
        self.order = active[(-lengths[active]).argsort(kind="stable")]
        self.sorted = lengths[self.order]
        listed = self.sorted.tolist() or [0]
        self.longest, self.shortest, self.total = listed[0], listed[-1], sum(listed)


class Ragged:
    """Each row has its own length, and a reversed one begins at its own end."""

    def __init__(self, lengths: Lengths, steps: range, reverse: bool) -> None:
        self._lengths, self._steps, self._reverse = lengths, steps, reverse
        self.steps = len(steps)

    @property
    def counts(self) -> Counts:
        return self._counts() if self._steps.stop > self._lengths.shortest else None

    def _counts(self) -> np.ndarray:
        negated = np.arange(-self._steps.start, -self._steps.stop, -1)
        return (-self._lengths.sorted).searchsorted(negated).astype(np.int64, copy=False)

    @lazy
    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """For each packed row, its step and its rank by length."""
        counts = self._counts()
        steps = np.repeat(np.arange(self.steps), counts)
        return steps, np.arange(len(steps)) - (np.cumsum(counts) - counts)[steps]

    @lazy
    def _key(self) -> tuple[np.ndarray, np.ndarray]:
        steps, ranks = self._places
        steps = steps + self._steps.start
        times = self._lengths.sorted[ranks] - 1 - steps if self._reverse else steps
        return times, self._lengths.order[ranks]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._places[0].shape

    def cut(self, length: int) -> Iterator["Ragged"]:
        for start in range(0, len(self._steps), length):
            yield Ragged(self._lengths, self._steps[start : start + length], self._reverse)

    def scattered(self, batch: np.ndarray) -> Scattered:
        """These steps where they lie."""
        (step, row, _), first = batch.strides, self._steps.start
        starts = self._lengths.order * row
        if self._reverse:
            batch, starts = batch[::-1], starts - (len(batch) - self._lengths.sorted) * step
        return Scattered(batch[first:], starts)

    def read(self, batch: Array) -> Array:
        return batch[self._key]

    def write(self, batch: Array, sequence: Array) -> None:
        batch[self._key] = sequence


@functools.lru_cache(maxsize=64)
def _even(steps: int, batch: int, reverse: bool) -> Even:
    return Even(range(steps)[:: -1 if reverse else 1], batch)


def schedule_for(steps: int, batch: int, lengths: Lengths | None, reverse: bool) -> Schedule:
    if lengths is None:
        return _even(steps, batch, reverse)
    return Ragged(lengths, range(lengths.longest), reverse)
