"""A thin typed layer over llvmlite, so that an emitter reads like the loop that it emits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

BIT, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, ADDRESS, VOID = ir.FloatType(), ir.PointerType(), ir.VoidType()


def vector(element: Any, width: int) -> Any:
    return element if width == 1 else ir.VectorType(element, width)


def _arithmetic(floats: str, integers: str, *, swapped: bool = False) -> Callable[["Val", Any], "Val"]:
    def operate(self: "Val", other: Any) -> "Val":
        operands = [self.ir, self.like(other).ir][:: -1 if swapped else 1]
        return Val(self.code, getattr(self.code.builder, floats if self.is_float else integers)(*operands))

    return operate


def _comparison(symbol: str) -> Callable[["Val", Any], "Val"]:
    def compare(self: "Val", other: Any) -> "Val":
        builder = self.code.builder
        floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return Val(self.code, (floats if self.is_float else builder.icmp_signed)(symbol, self.ir, self.like(other).ir))

    return compare


class Val:
    """A number or a vector of them. Integers are signed, but `//` and `%` are for those that aren't negative."""

    def __init__(self, code: "Code", value: Any) -> None:
        self.code, self.ir = code, value
        self.element = getattr(value.type, "element", value.type)
        self.width: int = getattr(value.type, "count", 1)
        self.is_float = self.element == F32

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "sdiv"), _arithmetic("fdiv", "sdiv", swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic("", "udiv"), _arithmetic("", "udiv", swapped=True)
    __mod__ = _arithmetic("", "urem")
    __and__, __or__, __xor__ = _arithmetic("", "and_"), _arithmetic("", "or_"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __lt__, __le__, __gt__, __ge__, eq, ne = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def __neg__(self) -> "Val":
        return Val(self.code, self.code.builder.fneg(self.ir)) if self.is_float else 0 - self

    def __invert__(self) -> "Val":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("This value exists only when the code runs.")

    def like(self, other: Any) -> "Val":
        return other if isinstance(other, Val) else self.code.constant(other, self.element, self.width)

    def outside(self, limit: Any) -> "Val":
        """Not in [0, limit)."""
        return Val(self.code, self.code.builder.icmp_unsigned(">=", self.ir, self.like(limit).ir))

    def select(self, yes: Any, no: Any) -> "Val":
        model = yes if isinstance(yes, Val) else no if isinstance(no, Val) else self.code.constant(0)
        return Val(self.code, self.code.builder.select(self.ir, model.like(yes).ir, model.like(no).ir))

    def min(self, other: Any) -> "Val":
        """A NaN here stays; one in `other` doesn't."""
        return (self > other).select(other, self)

    def max(self, other: Any) -> "Val":
        return (self < other).select(other, self)

    def to(self, element: Any) -> "Val":
        """A float has to be in the range of the integer."""
        if element == self.element:
            return self
        if element == BIT:
            return self.ne(0)
        if self.is_float or element == F32:
            cast = "fptosi" if self.is_float else "uitofp" if self.element == BIT else "sitofp"
        else:
            cast = "trunc" if element.width < self.element.width else "zext" if self.element == BIT else "sext"
        return Val(self.code, getattr(self.code.builder, cast)(self.ir, vector(element, self.width)))

    def unsigned_to(self, element: Any) -> "Val":
        return Val(self.code, self.code.builder.zext(self.ir, vector(element, self.width)))

    def bits_as(self, element: Any) -> "Val":
        width = self.width * _bits(self.element) // _bits(element)
        return Val(self.code, self.code.builder.bitcast(self.ir, vector(element, width)))

    def fold(self, combine: Callable[["Val", "Val"], "Val"]) -> "Val":
        """All lanes into one. Their number is a power of two."""
        return fold_lanes([self], combine)[0]

    def lane_bits(self) -> "Val":
        """A vector of truths as one integer, the first lane lowest."""
        packed = self.code.builder.bitcast(self.ir, ir.IntType(self.width))
        return Val(self.code, self.code.builder.zext(packed, I64))

    def lowest_bit(self) -> "Val":
        """The position of the lowest one in an integer that isn't zero."""
        return self.intrinsic("cttz", self.code.constant(1, BIT))

    def splat(self, width: int) -> "Val":
        return self if width == 1 else self.code.join([self], vectorize=True).shuffle([0] * width)

    def lane(self, index: int) -> "Val":
        return self if self.width == 1 else Val(self.code, self.code.builder.extract_element(self.ir, I32(index)))

    def shuffle(self, lanes: Sequence[int], fill: float = 0) -> "Val":
        """Lanes past the end hold `fill`."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        source = self.ir if isinstance(self.ir.type, ir.VectorType) else self.code.join([self], vectorize=True).ir
        order = ir.Constant(ir.VectorType(I32, len(lanes)), [min(lane, self.width) for lane in lanes])
        return Val(self.code, self.code.builder.shuffle_vector(source, source.type([fill] * self.width), order))

    def intrinsic(self, name: str, *others: Any) -> "Val":
        suffix = f"v{self.width}" * (self.width > 1) + self.element.intrinsic_name
        return self.code.intrinsic(f"{name}.{suffix}", self.ir.type, self, *map(self.like, others))


def fold_lanes(vectors: list[Val], combine: Callable[[Val, Val], Val]) -> list[Val]:
    """`Val.fold` of each. As they shrink, two share a register, and one instruction serves both."""
    count, width = len(vectors), vectors[0].width
    while width > 1:
        lanes, width = vectors[0].width, width // 2
        order = [lane for lane in range(lanes * min(len(vectors), 2)) if lane // width % 2 == 0]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [combine(*(_pick(a, b, [lane + half for lane in order]) for half in (0, width))) for a, b in pairs]
    return [vectors[index // vectors[0].width].lane(index % vectors[0].width) for index in range(count)]


def transposed(runs: list[Val]) -> list[Val]:
    """From vectors of four, the four vectors of their first lanes, their second, and so on."""
    while len(runs) > 4:  # Side by side first, so that no later shuffle leaves its group of four lanes.
        both = list(range(2 * runs[0].width))
        runs = [_pick(runs[at], runs[at + 4], both) for at in range(len(runs)) if at % 8 < 4]
    width = runs[0].width
    zips = [[lane // 4 * 4 + half + lane % 4 // 2 + lane % 2 * width for lane in range(width)] for half in (0, 2)]
    for _ in range(2):
        runs = [_pick(runs[at], runs[at + 2], lanes) for at in (0, 1) for lanes in zips]
    return runs


def _pick(a: Val, b: Val, lanes: list[int]) -> Val:
    if len(lanes) == 1:
        return a.lane(lanes[0])
    return Val(a.code, a.code.builder.shuffle_vector(a.ir, b.ir, vector(I32, len(lanes))(lanes)))


def _bits(element: Any) -> int:
    return 32 if element == F32 else element.width


@dataclass(frozen=True, eq=False)
class Narrow:
    """An element that has another type in memory than in a register."""

    stored: Any
    wide: Any
    widen: Callable[[Val], Val]
    narrow: Callable[[Val], Val]


def _to_bfloat16(x: Val) -> Val:
    bits = x.bits_as(I32)
    return x.ne(x).select(0x7FC0, (bits + (bits >> 16 & 1) + 0x7FFF) >> 16).to(I16)


S8 = Narrow(I8, I32, lambda x: x.to(I32), lambda x: x.to(I8))
U8 = Narrow(I8, I32, lambda x: x.unsigned_to(I32), lambda x: x.to(I8))
BF16 = Narrow(I16, F32, lambda x: (x.unsigned_to(I32) << 16).bits_as(F32), _to_bfloat16)


@dataclass(frozen=True)
class Pointer:
    code: "Code"
    ir: Any
    element: Any  # A type or a `Narrow`. Truths take a byte each.

    def __add__(self, count: "Val | int") -> "Pointer":
        if isinstance(count, int) and count == 0:
            return self
        index = count.ir if isinstance(count, Val) else I64(count)
        return Pointer(self.code, self.code.builder.gep(self.ir, [index], source_etype=self._stored), self.element)

    def of(self, element: Any) -> "Pointer":
        return Pointer(self.code, self.ir, element)

    def load(self, width: int = 1) -> Val:
        found = Val(self.code, self.code.builder.load(self.ir, typ=vector(self._stored, width), align=1))
        return self.element.widen(found) if isinstance(self.element, Narrow) else found.to(self.element)

    def load_pointer(self, element: Any = I8) -> "Pointer":
        return Pointer(self.code, self.code.builder.load(self.ir, typ=ADDRESS, align=1), element)

    def store(self, value: "Val | Pointer") -> None:
        if isinstance(value, Val):
            value = self.element.narrow(value) if isinstance(self.element, Narrow) else value.to(self._stored)
        self.code.builder.store(value.ir, self.ir, align=1)

    def in_register(self) -> "Pointer":
        """Stops LLVM from folding the sum into each use: Intel cores split an instruction with an indexed address."""
        same = self.code.builder.asm(ir.FunctionType(ADDRESS, [ADDRESS]), "", "=r,0", [self.ir], side_effect=False)
        return Pointer(self.code, same, self.element)

    def fetch_add(self, amount: "Val | int") -> Val:
        return Val(self.code, self.code.builder.atomic_rmw("add", self.ir, self.code.integer(amount).ir, "monotonic"))

    def prefetch(self, cache_level: int) -> None:
        read, locality, data = (self.code.constant(n, I32) for n in (0, 4 - cache_level, 1))
        self.code.intrinsic("prefetch.p0", VOID, self, read, locality, data)

    @property
    def _stored(self) -> Any:
        return self.element.stored if isinstance(self.element, Narrow) else I8 if self.element == BIT else self.element


class Variable:
    """Lives in a register once LLVM has optimized."""

    def __init__(self, code: "Code", initial: Val) -> None:
        self.code = code
        self.slot = code.entry.alloca(initial.ir.type)
        self.set(initial)

    def get(self) -> Val:
        return Val(self.code, self.code.builder.load(self.slot))

    def set(self, value: Val) -> None:
        self.code.builder.store(value.ir, self.slot)


class Code:
    """One function. Its parameters are integers, or pointers to the element types given in one-item lists."""

    def __init__(self, module: Any, name: str, parameters: Sequence[Any], *, exported: bool = False) -> None:
        types = [ADDRESS if isinstance(parameter, list) else parameter for parameter in parameters]
        self.module = module
        self.function = ir.Function(module, ir.FunctionType(VOID, types), name)
        self.function.linkage = "" if exported else "internal"
        self.function.attributes.add("noinline")
        self.function.attributes.add("nounwind")
        self.entry = ir.IRBuilder(self.function.append_basic_block())
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.entry.position_before(self.entry.branch(self.builder.block))
        self.parameters: list[Any] = [
            Pointer(self, argument, parameter[0]) if isinstance(parameter, list) else Val(self, argument)
            for argument, parameter in zip(self.function.args, parameters, strict=True)
        ]

    def finish(self) -> Any:
        self.builder.ret_void()
        return self.function

    def constant(self, number: Any, element: Any = I64, width: int = 1) -> Val:
        number = float(number) if element == F32 else int(number) & 1 if element == BIT else int(number)
        return Val(self, ir.Constant(vector(element, width), number if width == 1 else [number] * width))

    def integer(self, number: Val | int) -> Val:
        return number if isinstance(number, Val) else self.constant(number)

    def variable(self, initial: Val | int) -> Variable:
        return Variable(self, self.integer(initial))

    def local(self, element: Any, count: int) -> Pointer:
        """Room on the stack, from the start of a cache line."""
        room = self.entry.alloca(element, count)
        room.type, room.align = ADDRESS, 64
        return Pointer(self, room, element)

    def join(self, lanes: Sequence[Val], *, vectorize: bool = False) -> Val:
        if len(lanes) == 1 and not vectorize:
            return lanes[0]
        joined = ir.Constant(ir.VectorType(lanes[0].element, len(lanes)), None)
        for index, lane in enumerate(lanes):
            joined = self.builder.insert_element(joined, lane.ir, I32(index))
        return Val(self, joined)

    def call(self, function: Any, *args: Val | Pointer | int) -> Val:
        return Val(self, self.builder.call(function, [I64(x) if isinstance(x, int) else x.ir for x in args]))

    def external(self, name: str, result: Any, *args: Val | Pointer) -> Val:
        signature = ir.FunctionType(result, [argument.ir.type for argument in args])
        return self.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), *args)

    def intrinsic(self, name: str, result: Any, *args: Val | Pointer) -> Val:
        return self.external(f"llvm.{name}", result, *args)

    @contextmanager
    def when(self, condition: Val, *, likely: bool | None = None) -> Iterator[None]:
        with self.builder.if_then(condition.ir, likely):
            yield

    @contextmanager
    def repeat(self, condition: Callable[[], Val]) -> Iterator[None]:
        head, body, end = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        self.builder.cbranch(condition().ir, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(head)
        self.builder.position_at_end(end)

    @contextmanager
    def loop(self, start: Val | int, stop: Val | int, step: int = 1) -> Iterator[Val]:
        counter = self.variable(start)
        with self.repeat(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(Val(self, self.builder.add(index.ir, I64(step), flags=["nsw"])))


def share(count: Val | int, part: Val, parts: Val) -> tuple[Val, Val]:
    """The range that is one of `parts` nearly equal parts of `count`."""
    return part * count // parts, (part + 1) * count // parts
