"""The values of code that is written straight in LLVM IR: integers and vectors with operators."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from numbakit.compiler import target
from numbakit.compiler.primitives import WORD

LANE = ir.IntType(32)


def call_named(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, args, **options)


def _hidden(builder: Any, value: Any, register: str) -> Any:
    """Through empty assembly, which LLVM cannot see into."""
    identity = ir.FunctionType(value.type, [value.type])
    return builder.asm(identity, "", f"={register},0", [value], side_effect=True)


def _word_operator(instruction: str, neutral: int = -1) -> Callable[["Word", Any], "Word"]:
    def operate(a: "Word", b: Any) -> "Word":
        if type(b) is int and b == neutral >= 0:
            return a
        return Word(a.builder, getattr(a.builder, instruction)(a.value, as_ir(b)))

    return operate


def as_ir(number: Any) -> Any:
    return number.value if isinstance(number, Word) else WORD(number)


class Word:
    """A 64-bit integer, which may be an address."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    __add__ = __radd__ = _word_operator("add", 0)
    __mul__ = __rmul__ = _word_operator("mul", 1)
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
        choices = as_ir(then), as_ir(otherwise)
        return Word(self.builder, self.builder.select(self._compared("!=", 0), *choices))

    def _compared(self, relation: str, other: Any) -> Any:
        return self.builder.icmp_signed(relation, self.value, as_ir(other))

    def pointer_to(self, kind: Any) -> Any:
        return self.builder.inttoptr(self.value, kind.as_pointer())

    def __getitem__(self, index: Any) -> "Word":
        return Word(self.builder, self.builder.load((self + index * 8).pointer_to(WORD)))

    def prefetch(self, to_first_level: bool = False) -> None:
        """Start fetching the line at this address. Harmless at any address."""
        read, level, data = map(LANE, (0, 3 if to_first_level else 1, 1))
        at = self.pointer_to(ir.IntType(8))
        call_named(self.builder, "llvm.prefetch.p0", ir.VoidType(), at, read, level, data)


def _element(kind: Any) -> Any:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def lane_numbers(numbers: Iterable[int]) -> Any:
    return ir.Constant(ir.VectorType(LANE, len(listed := list(numbers))), listed)


def _like(kind: Any, element: Any) -> Any:
    return ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element


class _Splat(ir.Value):
    """A constant vector, which llvmlite would write out lane by lane."""

    def __init__(self, kind: Any, number: float) -> None:
        self.type, self._text = kind, f"splat ({kind.element(number)})"

    def get_reference(self) -> str:
        return self._text


def constant(kind: Any, number: float) -> Any:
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
            each.parts if isinstance(each, Lanes) else [constant(p.type, each) for p in self.parts]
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
        return self.each(lambda x: constant(_like(x.type, real_type(self.dtype)), number))

    def select(self, then: Any, otherwise: Any) -> "Lanes":
        choices = (c if isinstance(c, Lanes) else self.filled(c) for c in (then, otherwise))
        return self.each(self.builder.select, *choices)

    def times_plus(self, factor: Any, term: Any) -> "Lanes":
        return self.intrinsic("fmuladd", factor, term)

    def intrinsic(self, name: str, *others: Any) -> "Lanes":
        def emit(*args: Any) -> Any:
            return call_named(
                self.builder, f"llvm.{name}.{suffix_of(args[0].type)}", args[0].type, *args
            )

        return self.each(emit, *others)

    def external(self, name: str, *others: Any, like: "Lanes | None" = None) -> "Lanes":
        """Calls of a function whose result has the type of `like`, or else of this."""
        result = (like or self).parts[0].type
        return self.each(lambda *args: call_named(self.builder, name, result, *args), *others)

    def outlined(self, name: str, write: Callable[..., "Lanes"], *others: "Lanes") -> "Lanes":
        """`write` of this and the others, as calls of a function that the module has once."""

        def emit(*args: Any) -> Any:
            kind, module = args[0].type, self.builder.module
            if (symbol := f"own.{name}.{suffix_of(kind)}") not in module.globals:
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
        return self.converted("bitcast", real_type(self.dtype))

    def as_floats(self) -> "Lanes":
        return self.converted("sitofp", real_type(self.dtype))

    def as_integers(self) -> "Lanes":
        """Anything, if they do not fit."""
        return self.converted("fptosi", ir.IntType(8 * self.dtype.itemsize))

    def spread(self, widths: Sequence[int]) -> "Lanes":
        """Of one item: vectors that are full of it."""
        (item,) = self.parts
        firsts = {width: ir.VectorType(LANE, width)(None) for width in widths}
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
                name = f"llvm.masked.store.{suffix_of(part.type)}.p0"
                call_named(self.builder, name, ir.VoidType(), part, at, LANE(1), mask.parts[n])

    def lines(self, count: int) -> "Lanes":
        """As `Function.line` gives them, in words."""
        is_inside = (self.filled(0) <= self) & (self < count)
        return is_inside.select(self, 0).converted("fptosi", WORD)

    def as_words(self) -> list[Word]:
        """Of one vector of them."""
        picked = (self.builder.extract_element(self.parts[0], LANE(n)) for n in range(self.width))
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
        lanes = [(part, LANE(lane)) for part in self.parts for lane in range(part.type.count)]
        for (part, lane), address in zip(lanes, addresses, strict=True):
            item = self.builder.extract_element(part, lane)
            self.builder.store(item, address.pointer_to(item.type), align=1)


def real_type(dtype: np.dtype) -> Any:
    return ir.FloatType() if dtype == np.float32 else ir.DoubleType()


def suffix_of(kind: Any) -> str:
    count = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return count + _element(kind).intrinsic_name
