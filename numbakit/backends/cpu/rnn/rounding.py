"""The two ends of an int8 product, as vector code: rounding its operand, and scaling its sums."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from numbakit.backends.cpu.rnn.nests import folded
from numbakit.compiler.emitting import Function, loop
from numbakit.compiler.jit import emitted_routine
from numbakit.compiler.operands import Lanes, Word
from numbakit.compiler.target import byte_dots, lanes

# Each takes addresses, and strides in bytes.
Rounder = Callable[[int, int, int, int, int, int, int], None]
Scaler = Callable[[int, int, int, int, int, int, int, int], None]

# A rounded row begins with three floats: the size of a step of its bytes, what `add_dots` will add
# to each of its sums, and a number that is positive if the bytes lose too much of the row.
_STEP, _SURPLUS, EXCESS_LOSS, HEADER = 0, 4, 8, 16

_FLOAT = np.dtype(np.float32)
_ROUNDER = 1.5 * 2.0**23  # adding it rounds to an integer, and leaves that in the low bits
_TOLERANCE = 0.02  # of the rounding error's norm over the row's, each weighted by the importances
_OF_MEAN = 0.99  # how much of a row's mean does not count: it may be taken off again later
_PAIR_STEPS = 126  # in two neighbours' sizes together, which keeps `add_dots` exact once rounded
_LEAST_STEP = 2.0**-126


def _vectors(function: Function, row: Word, depth: int, carried: list[Lanes]) -> Iterator[Any]:
    """Each vector of a row with its first column. The last is filled up with zeros."""
    side = lanes(_FLOAT)
    whole, rest = depth // side * side, depth % side
    for column in loop(0, function.word(whole), side, carried):
        yield column, function.load([row + column * 4], [side])
    if rest:
        yield whole, function.load([row + whole * 4], [rest]).padded(side)


def _rounded(x: Lanes) -> Lanes:
    return x + _ROUNDER - _ROUNDER


def _step_of(function: Function, row: Word, depth: int) -> Lanes:
    """NaN if the row has one: as an integer, its size exceeds any number's."""
    steps = [function.number(_LEAST_STEP, [lanes(_FLOAT)]).bits()]
    for _, x in _vectors(function, row, depth, steps):
        own = abs(x * (1 / _PAIR_STEPS))
        steps[0] = steps[0].intrinsic("smax", (own + own.neighbours()).bits())
    return folded("maximum", [steps[0].from_bits()])


@emitted_routine(Rounder)
def rounder(name: str, depth: int) -> Function:
    """Rows of floats to bytes, each with a step of its own.

    A level rounds what the earlier ones left, in finer steps.
    """
    function, one = Function(name, 7, _FLOAT), [lanes(_FLOAT)]
    rows, operand, operand_row, importances, target, target_row, level = function.arguments
    fineness = [function.number(1, [1])]
    for _ in loop(0, level, carried=fineness):
        fineness[0] = fineness[0] * _PAIR_STEPS
    for n in loop(0, rows):  # a loop of its own, so that no row waits for its step
        _step_of(function, operand + n * operand_row, depth).store([target + n * target_row])
    for n in loop(0, rows):
        row, header = operand + n * operand_row, target + n * target_row
        step = function.load([header + _STEP], [1])
        (step / fineness[0]).store([header + _STEP])
        inverse, totals = (1 / step).spread(one), [function.number(0, one)] * 3
        for column, x in _vectors(function, row, depth, totals):
            left = [whole := x * inverse]
            for _ in loop(0, level, carried=left):
                left[0] = (left[0] - _rounded(left[0])) * _PAIR_STEPS
            integers, (surplus, lost, norm) = _rounded(left[0]), totals
            error, importance = left[0] - integers, function.load([importances + column * 4], one)
            (left[0] + _ROUNDER).low_bytes().store([header + HEADER + column])
            totals[0] = surplus + integers
            totals[1] = error.times_plus(error * importance, lost)
            totals[2] = whole.times_plus(whole * importance, norm)
        surplus, lost, norm = totals
        allowed, total = (fineness[0] * _TOLERANCE).spread(one), folded("add", [surplus])
        (total * byte_dots().weight_offset).store([header + _SURPLUS])
        excess = folded("add", [lost - norm * allowed * allowed])
        (excess + total * total * (_OF_MEAN * _TOLERANCE**2 / depth)).store([header + EXCESS_LOSS])
    return function


@emitted_routine(Scaler)
def scaler(name: str, adds: bool) -> Function:
    """Rows of integer sums to floats, which replace the target's or add to them."""
    function, side = Function(name, 8, _FLOAT), lanes(_FLOAT)
    rows, columns, sums, target, stride, scales, rounded, rounded_row = function.arguments
    widths = [side, side]

    def panel(address: Word) -> list[Word]:
        return [address, address + side * 4]

    for n in loop(0, rows):
        step = function.splat(rounded + n * rounded_row + _STEP, widths)
        surplus = function.splat(rounded + n * rounded_row + _SURPLUS, widths).as_integers()
        for column in loop(0, columns, 2 * side):
            at = n * stride + column * 4
            total = function.load(panel(sums + at), widths).bits() - surplus
            value = total.as_floats() * function.load(panel(scales + column * 4), widths) * step
            if adds:
                value = value + function.load(panel(target + at), widths)
            value.store(panel(target + at))
    return function
