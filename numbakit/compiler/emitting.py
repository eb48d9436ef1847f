"""Writing a function straight in LLVM IR, through integers and vectors that have operators.

A traced graph needs no typing, and so compiles in a few hundredths of a second where Numba would
take seconds.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from numbakit.compiler import target
from numbakit.compiler.primitives import WORD

_LANE = ir.IntType(32)


def _call(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, args, **options)


def _hidden(builder: Any, value: Any, register: str) -> Any:
    """Through empty assembly, which LLVM cannot see into."""
    identity = ir.FunctionType(value.type, [value.type])
    return builder.asm(identity, "", f"={register},0", [value], side_effect=True)


def _word_operator(instruction: str) -> Callable[["Word", Any], "Word"]:
    return lambda a, b: Word(a.builder, getattr(a.builder, instruction)(a.value, _as_word(b)))


def _as_word(number: Any) -> Any:
    return number.value if isinstance(number, Word) else WORD(number)


class Word:
    """A 64-bit integer, which may be an address."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    __add__ = __radd__ = _word_operator("add")
    __mul__ = __rmul__ = _word_operator("mul")
    __sub__, __and__, __floordiv__ = map(_word_operator, ("sub", "and_", "udiv"))

    def equals(self, other: Any) -> "Word":
        return Word(self.builder, self.builder.zext(self._compared("==", other), WORD))

    def __lt__(self, other: Any) -> "Word":
        return Word(self.builder, self.builder.zext(self._compared("<", other), WORD))

    def at_most(self, other: Any) -> "Word":
        return (self < other).select(self, other)

    def hidden(self) -> "Word":
        """The same, in a register of its own: LLVM would derive it from another inside a loop."""
        return Word(self.builder, _hidden(self.builder, self.value, "r"))

    def select(self, then: Any, otherwise: Any) -> "Word":
        choices = _as_word(then), _as_word(otherwise)
        return Word(self.builder, self.builder.select(self._compared("!=", 0), *choices))

    def _compared(self, relation: str, other: Any) -> Any:
        return self.builder.icmp_signed(relation, self.value, _as_word(other))

    def pointer_to(self, kind: Any) -> Any:
        return self.builder.inttoptr(self.value, kind.as_pointer())

    def __getitem__(self, index: Any) -> "Word":
        return Word(self.builder, self.builder.load((self + index * 8).pointer_to(WORD)))

    def prefetch(self, to_first_level: bool = False) -> None:
        """Start fetching the line at this address. Harmless at any address."""
        read, level, data = map(_LANE, (0, 3 if to_first_level else 1, 1))
        at = self.pointer_to(ir.IntType(8))
        _call(self.builder, "llvm.prefetch.p0", ir.VoidType(), at, read, level, data)


def _element(kind: Any) -> Any:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def lane_numbers(numbers: Iterable[int]) -> Any:
    return ir.Constant(ir.VectorType(_LANE, len(listed := list(numbers))), listed)


def _like(kind: Any, element: Any) -> Any:
    return ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element


class _Splat(ir.Value):
    """A constant vector, which llvmlite would write out lane by lane."""

    def __init__(self, kind: Any, number: float) -> None:
        self.type, self._text = kind, f"splat ({kind.element(number)})"

    def get_reference(self) -> str:
        return self._text


def _filled(kind: Any, number: float) -> Any:
    return _Splat(kind, number) if isinstance(kind, ir.VectorType) else kind(number)


def _lanes_operator(on_floats: str, on_integers: str = "") -> tuple[Any, Any]:
    def operate(a: "Lanes", b: Any, is_reflected: bool = False) -> "Lanes":
        emit = getattr(a.builder, on_integers if a.is_integer else on_floats)
        return a.each((lambda x, y: emit(y, x)) if is_reflected else emit, b)

    return operate, lambda a, b: operate(a, b, True)


def _comparison(relation: str) -> Callable[["Lanes", Any], "Lanes"]:
    return lambda a, b: a.each(functools.partial(a.builder.fcmp_ordered, relation), b)


class Lanes:
    """Floats of `dtype`, their bits, or truth values: in a few vectors, or else in one scalar.

    An operation goes through all the `parts`, so that their chains of instructions overlap. Only
    `times_plus` is ever fused, so the bits do not depend on what else the function computes.
    """

    def __init__(self, builder: Any, dtype: np.dtype, parts: Sequence[Any]) -> None:
        self.builder, self.dtype, self.parts = builder, dtype, list(parts)

    def of(self, parts: Sequence[Any]) -> "Lanes":
        return Lanes(self.builder, self.dtype, parts)

    @property
    def is_integer(self) -> bool:
        return isinstance(_element(self.parts[0].type), ir.IntType)

    def each(self, emit: Callable[..., Any], *others: Any) -> "Lanes":
        """`emit` on each part. Numbers among the others take this one's type."""
        columns = [
            each.parts if isinstance(each, Lanes) else [_filled(p.type, each) for p in self.parts]
            for each in others
        ]
        return Lanes(self.builder, self.dtype, list(map(emit, self.parts, *columns)))

    __add__, __radd__ = _lanes_operator("fadd", "add")
    __sub__, __rsub__ = _lanes_operator("fsub", "sub")
    __mul__, __rmul__ = _lanes_operator("fmul", "mul")
    __truediv__, __rtruediv__ = _lanes_operator("fdiv")
    __and__, __or__, __xor__, __lshift__, __rshift__ = (
        _lanes_operator("", name)[0] for name in ("and_", "or_", "xor", "shl", "ashr")
    )
    __lt__, __le__, __gt__, equals = map(_comparison, ("<", "<=", ">", "=="))

    def __abs__(self) -> "Lanes":
        return (
            self.bits() & (1 << 8 * self.dtype.itemsize - 1) - 1
        ).from_bits()  # NVVM has no fabs

    def is_nan(self) -> "Lanes":
        return self.each(lambda x: self.builder.fcmp_unordered("uno", x, x))

    def filled(self, number: float) -> "Lanes":
        """As many floats, all alike."""
        return self.each(lambda x: _filled(_like(x.type, _real(self.dtype)), number))

    def select(self, then: Any, otherwise: Any) -> "Lanes":
        choices = (c if isinstance(c, Lanes) else self.filled(c) for c in (then, otherwise))
        return self.each(self.builder.select, *choices)

    def times_plus(self, factor: Any, term: Any) -> "Lanes":
        return self.intrinsic("fmuladd", factor, term)

    def intrinsic(self, name: str, *others: Any) -> "Lanes":
        def emit(*args: Any) -> Any:
            return _call(self.builder, f"llvm.{name}.{_suffix(args[0].type)}", args[0].type, *args)

        return self.each(emit, *others)

    def external(self, name: str, *others: Any, like: "Lanes | None" = None) -> "Lanes":
        """Calls of a function whose result has the type of `like`, or else of this."""
        result = (like or self).parts[0].type
        return self.each(lambda *args: _call(self.builder, name, result, *args), *others)

    def outlined(self, name: str, write: Callable[..., "Lanes"], *others: "Lanes") -> "Lanes":
        """`write` of this and the others, as calls of a function that the module has once."""

        def emit(*args: Any) -> Any:
            kind, module = args[0].type, self.builder.module
            if (symbol := f"own.{name}.{_suffix(kind)}") not in module.globals:
                function = ir.Function(module, ir.FunctionType(kind, [kind] * len(args)), symbol)
                function.linkage, builder = "internal", ir.IRBuilder(function.append_basic_block())
                function.attributes.add("nounwind")
                builder.ret(*write(*(Lanes(builder, self.dtype, [a]) for a in function.args)).parts)
            return self.builder.call(module.globals[symbol], args)

        return self.each(emit, *others)

    def pinned(self) -> "Lanes":
        """The same, computed here and now. LLVM would regroup and delay sums, and spill terms."""
        register = target.vector_unit().constraint
        return self.each(lambda x: _hidden(self.builder, x, register)) if register else self

    def converted(self, instruction: str, element: Any) -> "Lanes":
        return self.each(lambda x: getattr(self.builder, instruction)(x, _like(x.type, element)))

    def bits(self) -> "Lanes":
        return self.converted("bitcast", ir.IntType(8 * self.dtype.itemsize))

    def from_bits(self) -> "Lanes":
        return self.converted("bitcast", _real(self.dtype))

    def as_floats(self) -> "Lanes":
        return self.converted("sitofp", _real(self.dtype))

    def as_integers(self) -> "Lanes":
        """Anything, if they do not fit."""
        return self.converted("fptosi", ir.IntType(8 * self.dtype.itemsize))

    def spread(self, widths: Sequence[int]) -> "Lanes":
        """Of one item: vectors that are full of it."""
        (item,) = self.parts
        firsts = {width: ir.VectorType(_LANE, width)(None) for width in widths}
        full = {width: self.builder.shuffle_vector(item, item, firsts[width]) for width in firsts}
        return Lanes(self.builder, self.dtype, [full[width] for width in widths])

    def low_bytes(self) -> "Lanes":
        return self.bits().converted("trunc", ir.IntType(8))

    def neighbours(self) -> "Lanes":
        """Of one vector: each even lane changes places with the next."""
        return self.mixed(self, (n ^ 1 for n in range(self.width)))

    def padded(self, width: int) -> "Lanes":
        """Of one vector: a wider one, whose other lanes are zeros."""
        lanes = lane_numbers(min(n, self.width) for n in range(width))
        return self.each(lambda x: self.builder.shuffle_vector(x, x.type(None), lanes))

    def any(self) -> Word:
        words = (self.builder.bitcast(part, ir.IntType(part.type.count)) for part in self.parts)
        wide = (self.builder.zext(word, WORD) for word in words)
        return Word(self.builder, functools.reduce(self.builder.or_, wide))

    def apart(self) -> list["Lanes"]:
        return [Lanes(self.builder, self.dtype, [part]) for part in self.parts]

    @property
    def widths(self) -> list[int]:
        return [part.type.count for part in self.parts]

    @property
    def width(self) -> int:
        return sum(self.widths)

    def halves(self) -> list["Lanes"]:
        """Of one vector: two of equal length, and any odd lane."""
        half, odd = divmod(self.width, 2)
        bounds = [(0, half), (half, 2 * half), *[(2 * half, self.width)] * odd]
        return [self.mixed(self, range(*each)) for each in bounds]

    def store(self, addresses: Sequence[Word], mask: "Lanes | None" = None) -> None:
        for n, (part, address) in enumerate(zip(self.parts, addresses, strict=True)):
            at = address.pointer_to(part.type)
            if mask is None:
                self.builder.store(part, at, align=1)
            else:
                name = f"llvm.masked.store.{_suffix(part.type)}.p0"
                _call(self.builder, name, ir.VoidType(), part, at, _LANE(1), mask.parts[n])

    def lines(self, count: int) -> "Lanes":
        """As `Function.line` gives them, in words."""
        is_inside = (self.filled(0) <= self) & (self < count)
        return is_inside.select(self, 0).converted("fptosi", WORD)

    def as_words(self) -> list[Word]:
        """Of one vector of them."""
        picked = (self.builder.extract_element(self.parts[0], _LANE(n)) for n in range(self.width))
        return [Word(self.builder, each) for each in picked]

    def mixed(self, other: "Lanes", lanes: Iterable[int]) -> "Lanes":
        """Of two vectors: these of all their lanes."""
        numbers = lane_numbers(lanes)
        return self.each(lambda a, b: self.builder.shuffle_vector(a, b, numbers), other)

    def goes_on_as(self, value: "Lanes") -> None:
        """For what was `carried_into` a loop, at the end of that loop's body."""
        self.parts[0].add_incoming(value.parts[0], self.builder.block)

    def scatter(self, addresses: Sequence[Word]) -> None:
        """With an address for each lane."""
        lanes = [(part, _LANE(lane)) for part in self.parts for lane in range(part.type.count)]
        for (part, lane), address in zip(lanes, addresses, strict=True):
            item = self.builder.extract_element(part, lane)
            self.builder.store(item, address.pointer_to(item.type), align=1)


def _real(dtype: np.dtype) -> Any:
    return ir.FloatType() if dtype == np.float32 else ir.DoubleType()


def _suffix(kind: Any) -> str:
    count = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return count + _element(kind).intrinsic_name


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
        index.value.add_incoming(_as_word(number), block)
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
        kinds = (ir.VectorType(_real(self.dtype), width) for width in widths)
        return Lanes(self.builder, self.dtype, [_filled(kind, number) for kind in kinds])

    def first_lanes(self, count: Word, widths: Sequence[int]) -> Lanes:
        """A mask."""
        blank, limit = ir.VectorType(_LANE, 1)(None), self.builder.trunc(count.value, _LANE)
        limits = Lanes(
            self.builder, self.dtype, [self.builder.insert_element(blank, limit, _LANE(0))]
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
            kind = ir.VectorType(element or _real(self.dtype), width)
            at = address.pointer_to(kind)
            if mask is None:
                parts.append(self.builder.load(at, align=1))
            else:
                name = f"llvm.masked.load.{_suffix(kind)}.p0"
                parts.append(
                    _call(self.builder, name, kind, at, _LANE(1), mask.parts[n], kind(None))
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
        real, parts, waiting = element or _real(self.dtype), [], iter(addresses)
        for width in widths:
            parts.append(ir.VectorType(real, width)(None))
            for lane in range(width):
                item = self.builder.load(next(waiting).pointer_to(real), align=1)
                parts[-1] = self.builder.insert_element(parts[-1], item, _LANE(lane))
        return Lanes(self.builder, self.dtype, parts)

    def picked(self, lanes: Sequence[tuple[Lanes, int]]) -> Lanes:
        """A vector of these lanes of others."""
        builder, vector = self.builder, ir.VectorType(_real(self.dtype), len(lanes))(None)
        if len({id(source.parts[0]) for source, _ in lanes}) == 1:
            return lanes[0][0].mixed(lanes[0][0], (lane for _, lane in lanes))
        for n, (source, lane) in enumerate(lanes):
            item = builder.extract_element(source.parts[0], _LANE(lane))
            vector = builder.insert_element(vector, item, _LANE(n))
        return Lanes(builder, self.dtype, [vector])

    def words(self, word: Any, width: int) -> Lanes:
        """A vector that is full of it."""
        one = self.builder.insert_element(ir.VectorType(WORD, 1)(None), _as_word(word), _LANE(0))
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
        builder, real = self.builder, _real(self.dtype)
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

    def finish(self) -> Any:
        """Gives its module."""
        self.builder.ret_void()
        return self.module
