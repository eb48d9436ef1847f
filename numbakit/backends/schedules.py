"""The order in which a direction visits the rows of a (T, B, width) batch, and their packing."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from numbakit.backends.engine import Counts, State
from numbakit.backends.interface import Backend
from numbakit.core.host import Array
from numbakit.core.lazy import lazy


class Schedule(Protocol):
    """Some consecutive steps of a direction. A sequence is as `engine` describes it."""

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

    def previous(self, history: Array) -> Array:
        """For each of the N rows the one a step earlier, from B initial rows and then those N."""


class Even:
    """Every row has every step."""

    counts = None

    def __init__(self, times: range, batch: int) -> None:
        self._times, self.shape = times, (len(times), batch)
        self._key = slice(times.start, times.stop if times.stop >= 0 else None, times.step)

    def cut(self, length: int) -> Iterator[Schedule]:
        for start in range(0, self.shape[0], length):
            yield Even(self._times[start : start + length], self.shape[1])

    def read(self, batch: Array) -> Array:
        return batch[self._key]

    def write(self, batch: Array, sequence: Array) -> None:
        batch[self._key] = sequence

    def previous(self, history: Array) -> Array:
        return history[: -self.shape[1]]


class Lengths:
    """Rows of unequal lengths, which the engines take longest first."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.order = np.argsort(-lengths, kind="stable")
        self.sorted = lengths[self.order]

    def sort(self, backend: Backend, state: State) -> State:
        hidden, memory = (backend.aligned_empty(part.shape, part.dtype) for part in state)
        hidden[...], memory[...] = state.hidden[self.order], state.memory[:, self.order]
        return State(hidden, memory)

    def unsort(self, ordered: State, state: State) -> None:
        state.hidden[self.order], state.memory[:, self.order] = ordered


class Ragged:
    """Each row has its own length, and a reversed one begins at its own end."""

    def __init__(self, lengths: Lengths, steps: range, reverse: bool) -> None:
        self._lengths, self._steps, self._reverse = lengths, steps, reverse

    @lazy
    def counts(self) -> np.ndarray:
        steps = np.arange(self._steps.start, self._steps.stop)
        return np.searchsorted(-self._lengths.sorted, -steps).astype(np.int64)

    @lazy
    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """For each packed row, its step and its rank by length."""
        firsts = np.cumsum(self.counts) - self.counts
        steps = np.repeat(np.arange(len(firsts)), self.counts)
        return steps, np.arange(len(steps)) - firsts[steps]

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

    def oriented(self, batch: np.ndarray) -> np.ndarray:
        """A view whose first axis runs the way that the steps do."""
        return batch[::-1] if self._reverse else batch

    def starts(self, oriented: np.ndarray) -> np.ndarray:
        """Where each row's first step lies in such a view, in elements, longest row first."""
        skipped = len(oriented) - self._lengths.sorted if self._reverse else 0
        step, row = (stride // oriented.itemsize for stride in oriented.strides[:2])
        return (skipped + self._steps.start) * step + self._lengths.order * row

    def read(self, batch: Array) -> Array:
        return batch[self._key]

    def write(self, batch: Array, sequence: Array) -> None:
        batch[self._key] = sequence

    def previous(self, history: Array) -> Array:
        steps, ranks = self._places
        firsts = np.cumsum(np.concatenate([[0, len(self._lengths.order)], self.counts]))
        return history[firsts[steps] + ranks]


def schedule_for(steps: int, batch: int, lengths: Lengths | None, reverse: bool) -> Schedule:
    if lengths is None:
        return Even(range(steps)[:: -1 if reverse else 1], batch)
    return Ragged(lengths, range(lengths.sorted[0]), reverse)
