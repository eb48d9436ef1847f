"""Writing a function straight in LLVM IR, with its loops, branches and loads.

A traced graph needs no typing, and so compiles in a few hundredths of a second where Numba would
take seconds.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from numbakit.compiler.operands import (
    LANE,
    Lanes,
    Word,
    as_ir,
    call_named,
    constant,
    lane_numbers,
    real_type,
    suffix_of,
)
from numbakit.compiler.primitives import WORD


def loop(start: Any, stop: Word, step: int = 1, carried: Any = ()) -> Iterator[Word]:
    """In `for index in loop(...)`, Python runs the body once, to write it.

    The body may replace the members of `carried`, a list of `Lanes`.
    """
    builder, before = stop.builder, stop.builder.block
    head, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    index = Word(builder, builder.phi(WORD))
    current = [lanes.each(lambda part: builder.phi(part.type)) for lanes in carried]

    def arrive(block: Any, number: Any) -> None:
        index.value.add_incoming(as_ir(number), block)
        for n, phis in enumerate(current):
            for phi, part in zip(phis.parts, carried[n].parts, strict=True):
                phi.add_incoming(part, block)
            carried[n] = phis

    arrive(before, start)
    builder.cbranch(builder.icmp_signed("<", index.value, stop.value), body, end)
    builder.position_at_end(body)
    yield index
    arrive(builder.block, index + step)
    builder.branch(head)
    builder.position_at_end(end)


def carried_into(index: Word, first: Callable[[], Lanes]) -> Lanes:
    """From inside the loop that has this index: one more vector that goes from turn to turn."""
    builder, before = index.builder, index.value.incomings[0][1]
    with builder.goto_block(before):
        start = first()
    with builder.goto_block(index.value.parent):
        builder.position_at_start(index.value.parent)
        carried = start.each(lambda part: builder.phi(part.type))
    carried.parts[0].add_incoming(start.parts[0], before)
    return carried


class Function:
    """A C function of words that returns nothing, and computes with floats of `dtype`."""

    def __init__(self, name: str, arity: int, dtype: np.dtype, module: Any = None) -> None:
        self.module, self.dtype = module or ir.Module(name), dtype
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [WORD] * arity), name)
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.arguments = [Word(self.builder, each) for each in function.args]

    def word(self, number: int) -> Word:
        return Word(self.builder, WORD(number))

    def number(self, number: float, widths: Sequence[int]) -> Lanes:
        kinds = (ir.VectorType(real_type(self.dtype), width) for width in widths)
        return Lanes(self.builder, self.dtype, [constant(kind, number) for kind in kinds])

    def first_lanes(self, count: Word, widths: Sequence[int]) -> Lanes:
        """A mask."""
        blank, limit = ir.VectorType(LANE, 1)(None), self.builder.trunc(count.value, LANE)
        limits = Lanes(
            self.builder, self.dtype, [self.builder.insert_element(blank, limit, LANE(0))]
        )
        ends = itertools.accumulate(widths)
        numbers = [
            lane_numbers(range(end - width, end)) for end, width in zip(ends, widths, strict=True)
        ]
        below = functools.partial(self.builder.icmp_signed, "<")
        return Lanes(self.builder, self.dtype, numbers).each(below, limits.spread(widths))

    def load(
        self,
        addresses: Sequence[Word],
        widths: Sequence[int],
        mask: Lanes | None = None,
        element: Any = None,
    ) -> Lanes:
        """Zeros where the mask is false."""
        parts = []
        for n, (address, width) in enumerate(zip(addresses, widths, strict=True)):
            kind = ir.VectorType(element or real_type(self.dtype), width)
            at = address.pointer_to(kind)
            if mask is None:
                parts.append(self.builder.load(at, align=1))
            else:
                name = f"llvm.masked.load.{suffix_of(kind)}.p0"
                parts.append(
                    call_named(self.builder, name, kind, at, LANE(1), mask.parts[n], kind(None))
                )
        return Lanes(self.builder, self.dtype, parts)

    def splat(self, address: Word, widths: Sequence[int]) -> Lanes:
        return self.load([address], [1]).spread(widths)

    @contextlib.contextmanager
    def only_if(self, condition: Word) -> Iterator[None]:
        with self.builder.if_then(self.builder.icmp_signed("!=", condition.value, WORD(0))):
            yield

    def gather(
        self, addresses: Sequence[Word], widths: Sequence[int], element: Any = None
    ) -> Lanes:
        """With an address for each lane."""
        real, parts, waiting = element or real_type(self.dtype), [], iter(addresses)
        for width in widths:
            parts.append(ir.VectorType(real, width)(None))
            for lane in range(width):
                item = self.builder.load(next(waiting).pointer_to(real), align=1)
                parts[-1] = self.builder.insert_element(parts[-1], item, LANE(lane))
        return Lanes(self.builder, self.dtype, parts)

    def picked(self, lanes: Sequence[tuple[Lanes, int]]) -> Lanes:
        """A vector of these lanes of others."""
        builder, vector = self.builder, ir.VectorType(real_type(self.dtype), len(lanes))(None)
        if len({id(source.parts[0]) for source, _ in lanes}) == 1:
            return lanes[0][0].mixed(lanes[0][0], (lane for _, lane in lanes))
        for n, (source, lane) in enumerate(lanes):
            item = builder.extract_element(source.parts[0], LANE(lane))
            vector = builder.insert_element(vector, item, LANE(n))
        return Lanes(builder, self.dtype, [vector])

    def words(self, word: Any, width: int) -> Lanes:
        """A vector that is full of it."""
        one = self.builder.insert_element(ir.VectorType(WORD, 1)(None), as_ir(word), LANE(0))
        return Lanes(self.builder, self.dtype, [one]).spread([width])

    def counting(self, first: Word, last: Word, width: int) -> Lanes:
        """Words from `first` up, and then `last` again and again."""
        steps = ir.Constant(ir.VectorType(WORD, width), list(range(width)))
        numbers = self.words(first, width).each(lambda x: self.builder.add(x, steps))
        return numbers.intrinsic("smin", self.words(last, width))

    def either(self, condition: Word, *writers: Callable[[], None]) -> None:
        """The code of the first if it holds, and else of the second."""
        holds = self.builder.icmp_signed("!=", condition.value, WORD(0))
        with self.builder.if_else(holds, likely=True) as branches:
            for branch, write in zip(branches, writers, strict=True):
                with branch:
                    write()

    def line(self, address: Word, count: int) -> Word:
        """The float there as an integer in [0, count), or else 0. It is read only once."""
        builder, real = self.builder, real_type(self.dtype)
        index = builder.load(address.pointer_to(real), align=1)
        bounds = (">=", real(0)), ("<", real(count))
        is_inside = builder.and_(*(builder.fcmp_ordered(op, index, n) for op, n in bounds))
        return Word(builder, builder.fptosi(builder.select(is_inside, index, real(0)), WORD))

    def sibling(self, suffix: str) -> "Function":
        """Another of the same kind, in the same module."""
        name = f"{self.builder.function.name}.{suffix}"
        other = Function(name, len(self.arguments), self.dtype, self.module)
        other.builder.function.linkage = "internal"
        return other

    def call(self, other: "Function", *arguments: Word) -> None:
        self.builder.call(other.builder.function, [each.value for each in arguments])

    def call_at(self, address: Word, *arguments: Word) -> None:
        kind = ir.FunctionType(ir.VoidType(), [WORD] * len(arguments))
        self.builder.call(address.pointer_to(kind), [each.value for each in arguments])

    def frame(self, fields: Sequence[Any]) -> Word:
        """The address of these words, on the stack."""
        with self.builder.goto_entry_block():
            slots = self.builder.ptrtoint(self.builder.alloca(WORD, len(fields)), WORD)
        first = Word(self.builder, slots)
        for n, field in enumerate(fields):
            self.builder.store(as_ir(field), (first + 8 * n).pointer_to(WORD))
        return first

    def finish(self) -> Any:
        """Gives its module."""
        self.builder.ret_void()
        return self.module
