"""Writes LLVM IR as text, with structured control flow and operators on values.

    f = module.function("scale", VOID, [PTR, I64, F32])
    array, count, factor = f.params
    with f.count(0, count) as i:
        element = array.at(i, F32)
        element.store(element.load(F32) * (factor + 1))  # the addition is written in front of the loop
    f.ret()

A pure instruction is written once, in the outermost loop that has its operands, and never leaves a conditional. That
does the work of LLVM's GVN and LICM as the code is made, so array code needs little of LLVM but to turn its variables
into registers.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from fusetrace.codegen.target import Target


class Type(NamedTuple):
    """A scalar type, or with several lanes, a vector of it."""

    name: str
    lanes: int = 1

    @property
    def is_float(self) -> bool:
        """Whether the elements are floats."""
        return self.name in ("float", "double")

    @property
    def bits(self) -> int:
        """The size of one element."""
        return {"half": 16, "float": 32, "double": 64, "ptr": 64}.get(self.name) or int(self.name[1:])

    @property
    def suffix(self) -> str:
        """This type, as the names of intrinsics spell it."""
        element = f"f{self.bits}" if self.is_float else self.name
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def of(self, element: Type) -> Type:
        """As many lanes of another element."""
        return Type(element.name, self.lanes)

    def __str__(self) -> str:
        return self.name if self.lanes == 1 else f"<{self.lanes} x {self.name}>"


VOID, PTR, F32, F64 = Type("void"), Type("ptr"), Type("float"), Type("double")
I1, I8, I16, I32, I64 = (Type(f"i{bits}") for bits in (1, 8, 16, 32, 64))


class Val:
    """An LLVM value. Operators take Python numbers too, spread scalars over lanes, and are signed."""

    __slots__ = ("depth", "f", "number", "text", "type")

    def __init__(self, f: Function, type: Type, text: str, depth: int = 0, number: float | None = None) -> None:
        self.f, self.type, self.text = f, type, text
        self.depth = depth  # of the scope that defines it
        self.number = number  # the value of every lane, if it is a constant

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("an LLVM value has no truth while compiling: use Function.when or Val.select")

    def like(self, value: Operand) -> Val:
        """`value` as a constant of this type, or a scalar spread to as many lanes."""
        return value.spread(self.type.lanes) if isinstance(value, Val) else self.f.constant(self.type, value)

    def spread(self, lanes: int) -> Val:
        """This value with at least `lanes` lanes."""
        if self.type.lanes >= lanes:
            return self
        vector = Type(self.type.name, lanes)
        if self.number is not None:
            return Val(self.f, vector, f"splat ({self})", number=self.number)
        first = self.f.pure(vector, f"insertelement {vector} poison, {self}, i32 0", self)
        mask = f"{vector.of(I32)} zeroinitializer"
        return self.f.pure(vector, f"shufflevector {first}, {vector} poison, {mask}", first)

    def binary(self, operator: str, other: Operand, result: Type | None = None) -> Val:
        """Any instruction with two operands."""
        b = self.like(other)
        a = b.like(self)
        return self.f.pure(a.type.of(result or a.type), f"{operator} {a}, {b.text}", a, b)

    def compare(self, integers: str, floats: str, other: Operand) -> Val:
        """A comparison, by the predicate that suits the type."""
        return self.binary(f"fcmp {floats}" if self.type.is_float else f"icmp {integers}", other, I1)

    def __add__(self, other: Operand) -> Val:
        return self.binary("fadd" if self.type.is_float else "add", other)

    def __sub__(self, other: Operand) -> Val:
        return self.binary("fsub" if self.type.is_float else "sub", other)

    def __rsub__(self, other: float) -> Val:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Val:
        return self.binary("fmul" if self.type.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Val:
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Val:
        return self.like(other) / self

    def __neg__(self) -> Val:
        return self.f.pure(self.type, f"fneg {self}", self) if self.type.is_float else 0 - self

    def __and__(self, other: Operand) -> Val:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Val:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Val:
        return self.binary("xor", other)

    def __invert__(self) -> Val:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Val:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Val:
        """Fills with zeros."""
        return self.binary("lshr", other)

    def __lt__(self, other: Operand) -> Val:
        return self.compare("slt", "olt", other)

    def __le__(self, other: Operand) -> Val:
        return self.compare("sle", "ole", other)

    def __gt__(self, other: Operand) -> Val:
        return self.compare("sgt", "ogt", other)

    def __ge__(self, other: Operand) -> Val:
        return self.compare("sge", "oge", other)

    def eq(self, other: Operand) -> Val:
        """`==`."""
        return self.compare("eq", "oeq", other)

    def ne(self, other: Operand) -> Val:
        """`!=`, which holds for NaN."""
        return self.compare("ne", "une", other)

    def select(self, if_true: Operand, if_false: Operand) -> Val:
        """One of two values, by this condition. At least one must be a `Val`."""
        model = if_true if isinstance(if_true, Val) else if_false
        assert isinstance(model, Val)
        b = model.like(if_false).spread(self.type.lanes)
        a = b.like(if_true)
        b = a.like(b)
        return self.f.pure(a.type, f"select {self}, {a}, {b}", self, a, b)

    def cast(self, operator: str, element: Type) -> Val:
        """A conversion of each lane."""
        result = self.type.of(element)
        return self if result == self.type else self.f.pure(result, f"{operator} {self} to {result}", self)

    def resize(self, element: Type, signed: bool = False) -> Val:
        """This integer, cut or extended."""
        return self.cast("trunc" if element.bits < self.type.bits else "sext" if signed else "zext", element)

    def bitcast(self, element: Type | None = None) -> Val:
        """The same bits as another element type; by default, as integers."""
        return self.cast("bitcast", element or Type(f"i{self.type.bits}"))

    def intrinsic(self, name: str, *others: Operand, extra: str = "") -> Val:
        """`llvm.<name>` of this value and `others`, which all have the type of the result."""
        lanes = max(x.type.lanes for x in (self, *others) if isinstance(x, Val))
        args = [self.spread(lanes).like(x) for x in (self, *others)]
        result = args[0].type
        callee = f"llvm.{name}.{result.suffix}"
        self.f.module.declare(callee, result, [str(result)] * len(args) + extra.split()[:1])
        listed = ", ".join([*map(str, args), *([extra] if extra else [])])
        return self.f.pure(result, f"call {result} @{callee}({listed})", *args)

    def fma(self, factor: Operand, addend: Operand) -> Val:
        """`self * factor + addend`, with one rounding where the CPU can."""
        return self.intrinsic("fmuladd", factor, addend)

    def any(self) -> Val:
        """Whether this condition holds in some lane."""
        if self.type.lanes == 1:
            return self
        packed = Type(f"i{self.type.lanes}")
        return self.f.pure(packed, f"bitcast {self} to {packed}", self).ne(0)

    def lane(self, n: int) -> Val:
        """One lane, as a scalar."""
        if self.type.lanes == 1:
            return self
        return self.f.pure(Type(self.type.name), f"extractelement {self}, i32 {n}", self)

    def shuffle(self, lanes: Sequence[int], other: Val | None = None) -> Val:
        """The given lanes of this vector, whose numbering goes on into `other`."""
        other = self if other is None else other
        count = self.type.lanes
        if count == 1 or len(lanes) == 1:
            return self.f.vector([(self if n < count else other).lane(n % count) for n in lanes])
        result = Type(self.type.name, len(lanes))
        mask = f"{result.of(I32)} <{', '.join(f'i32 {n}' for n in lanes)}>"
        return self.f.pure(result, f"shufflevector {self}, {other}, {mask}", self, other)

    def at(self, offset: Val | int, element: Type = I8) -> Val:
        """This pointer, advanced by `offset` elements."""
        step = offset if isinstance(offset, Val) else self.f.constant(I64, offset)
        return self if step.number == 0 else self.f.pure(PTR, f"getelementptr {element}, {self}, {step}", self, step)

    def load(self, type: Type) -> Val:
        """What this points to, read here and now."""
        return self.f.do(type, f"load {type}, {self}, align {max(1, type.bits // 8)}")

    def store(self, value: Val) -> None:
        """Write `value` where this points."""
        self.f.do(VOID, f"store {value}, {self}, align {max(1, value.type.bits // 8)}")


Operand: TypeAlias = Val | float


class Variable(NamedTuple):
    """A stack slot, which LLVM turns into a register."""

    slot: Val
    type: Type

    def get(self) -> Val:
        """The value now."""
        return self.slot.load(self.type)

    def set(self, value: Operand) -> None:
        """Assign."""
        self.slot.store(value if isinstance(value, Val) else self.slot.f.constant(self.type, value))


class _Scope(NamedTuple):
    """The function's top level, or an open loop or conditional. Its lines join its parent's when it closes."""

    lines: list[str]
    known: list[Hashable]  # the keys of the pure instructions that it defines
    floor: int  # nothing moves out of a conditional, so this is the depth of the innermost one


class Function:
    """An LLVM function being written."""

    def __init__(self, module: Module, header: str, params: Sequence[Type]) -> None:
        self.module, self.header = module, header
        self.attributes = ""  # its own, in place of the module's
        self.params = [Val(self, type, f"%p{n}") for n, type in enumerate(params)]
        self.promises: dict[int, str] = {}  # the attributes of parameters, by position
        self.slots: list[str] = []
        self.scopes = [_Scope([], [], 0)]
        self.known: dict[Hashable, Val] = {}  # the pure instructions of the open scopes, by their text
        self.exits: list[str] = []  # the block after each open loop
        self.names = 0

    @property
    def depth(self) -> int:
        """How many loops and conditionals are open."""
        return len(self.scopes) - 1

    def constant(self, type: Type, value: float) -> Val:
        """`value` in every lane."""
        if type.is_float:
            rounded = ctypes.c_float(value).value if type.bits == 32 else value
            text = f"0x{struct.pack('>d', rounded).hex()}"
        elif type.name == "ptr":
            text = "null"
        else:
            half = 1 << (type.bits - 1)
            text = str((int(value) + half) % (2 * half) - half)
        return Val(self, Type(type.name), text, number=value).spread(type.lanes)

    def symbol(self, name: str) -> Val:
        """The address of a function or global of this module."""
        return Val(self, PTR, f"@{name}")

    def text(self, content: str) -> Val:
        """The address of a constant C string."""
        name = f"text.{len(self.module.declarations)}"
        self.module.data(name, content.encode(errors="backslashreplace") + b"\0")
        return self.symbol(name)

    def vector(self, lanes: Sequence[Val]) -> Val:
        """Scalars, side by side."""
        if len(lanes) == 1:
            return lanes[0]
        result = Val(self, Type(lanes[0].type.name, len(lanes)), "poison")
        for n, lane in enumerate(lanes):
            result = self.pure(result.type, f"insertelement {result}, {lane}, i32 {n}", result, lane)
        return result

    def joined(self, parts: Sequence[Val]) -> Val:
        """Vectors or scalars, end to end."""
        if len(parts) == 1:
            return parts[0]
        half = 1 << ((len(parts) - 1).bit_length() - 1)
        a, b = self.joined(parts[:half]), self.joined(parts[half:])
        lanes = max(a.type.lanes, b.type.lanes)
        wide = [x if x.type.lanes == lanes else x.shuffle([n % x.type.lanes for n in range(lanes)]) for x in (a, b)]
        return wide[0].shuffle([*range(a.type.lanes), *range(lanes, lanes + b.type.lanes)], wide[1])

    def pure(self, type: Type, text: str, *operands: Val, floor: int = 0, version: Hashable = None) -> Val:
        """An instruction whose result depends only on `text` and `version`, no further out than `floor`."""
        key = text, version
        if key not in self.known:
            depth = max(floor, self.scopes[-1].floor, *[x.depth for x in operands])
            self.remember(key, self.do(type, text, depth))
        return self.known[key]

    def remember(self, key: Hashable, value: Val) -> None:
        """Keep `value` in `known` until its scope closes."""
        self.known[key] = value
        self.scopes[value.depth].known.append(key)

    def do(self, type: Type, text: str, depth: int | None = None) -> Val:
        """An instruction that stays in order, at the end of the scope at `depth` or of the innermost."""
        depth = self.depth if depth is None else depth
        name = "" if type is VOID else self.name("%v")
        self.scopes[depth].lines.append(f"  {name} = {text}" if name else f"  {text}")
        return Val(self, type, name, depth)

    def call(self, callee: str | Val, result: Type, *args: Val | int) -> Val:
        """Call a function by name, or through a pointer. A Python int is passed as an i64."""
        values = [x if isinstance(x, Val) else self.constant(I64, x) for x in args]
        if isinstance(callee, str):
            self.module.declare(callee, result, [str(x.type) for x in values])
            callee = self.symbol(callee)
        return self.do(result, f"call {result} {callee.text}({', '.join(map(str, values))})")

    def stack(self, nbytes: int) -> Val:
        """Memory that lasts until the function returns."""
        return self._slot(f"[{nbytes} x i8], align {min(64, 1 << max(3, (nbytes - 1).bit_length()))}")

    def variable(self, initial: Val, depth: int | None = None) -> Variable:
        """A variable that is set to `initial` here, or at the end of the scope at `depth`."""
        slot = self._slot(str(initial.type))
        self.do(VOID, f"store {initial}, {slot}", depth)
        return Variable(slot, initial.type)

    def ret(self, value: Val | None = None) -> None:
        """Return."""
        self._end_block("ret void" if value is None else f"ret {value}", self.name("b"))

    @contextmanager
    def when(self, condition: Val, rarely: bool = False) -> Iterator[None]:
        """Run the block if `condition` holds. If that is `rarely`, the block bears the cost of spills."""
        weights = ', !prof !{!"branch_weights", i32 1, i32 100000}' if rarely else ""
        then, after = self.name("b"), self.name("b")
        with self._scope(conditional=True):
            self._end_block(f"br {condition}, label %{then}, label %{after}{weights}", then)
            yield
            self._end_block(f"br label %{after}", after)

    def either(self, condition: Val, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        """Run what `then` writes if `condition` holds, and else what `otherwise` writes."""
        first, second, after = self.name("b"), self.name("b"), self.name("b")
        with self._scope(conditional=True):
            self._end_block(f"br {condition}, label %{first}, label %{second}", first)
            then()
            self._end_block(f"br label %{after}", second)
        with self._scope(conditional=True):
            otherwise()
            self._end_block(f"br label %{after}", after)

    @contextmanager
    def forever(self) -> Iterator[None]:
        """Repeat the block until it leaves. Nothing moves out of it."""
        head, after = self.name("b"), self.name("b")
        self.exits.append(after)
        with self._scope(conditional=True):
            self._end_block(f"br label %{head}", head)
            yield
            self._end_block(f"br label %{head}", after)
        self.exits.pop()

    @contextmanager
    def outermost(self) -> Iterator[None]:
        """Write straight code in front of the loops and conditionals that are open."""
        inner, known = self.scopes[1:], self.known
        self.scopes, self.known = self.scopes[:1], {}
        keys = len(self.scopes[0].known)
        yield
        del self.scopes[0].known[keys:]
        self.scopes, self.known = self.scopes + inner, known

    def leave_if(self, condition: Val, loop: int = -1) -> None:
        """End the innermost loop, or the one at this position among those that are open."""
        rest = self.name("b")
        self._end_block(f"br {condition}, label %{self.exits[loop]}, label %{rest}", rest)

    @contextmanager
    def count(self, start: Val | int, stop: Val | int, step: Val | int = 1) -> Iterator[Val]:
        """`for i in range(start, stop, step)`, for a positive step."""
        first, last = (x if isinstance(x, Val) else self.constant(I64, x) for x in (start, stop))
        head, after = self.name("b"), self.name("b")
        is_entered = first.number is not None and last.number is not None and first.number < last.number
        position, entered = self.variable(first), self.constant(I1, 1) if is_entered else first < last
        self.exits.append(after)
        with self._scope(conditional=False):
            self._end_block(f"br {entered}, label %{head}, label %{after}", head)
            i = position.get()
            yield i
            following = i.binary("add nsw", step)
            position.set(following)
            self._end_block(f"br {following < last}, label %{head}, label %{after}", after)
        self.exits.pop()

    def name(self, prefix: str) -> str:
        """A new name."""
        self.names += 1
        return f"{prefix}{self.names}"

    def __str__(self) -> str:
        lines = [*self.slots, *self.scopes[0].lines, "  unreachable"]
        attributes = f"nounwind {self.attributes}" if self.attributes else "#0"
        params = [
            " ".join(filter(None, (str(x.type), self.promises.get(n), x.text))) for n, x in enumerate(self.params)
        ]
        return "\n".join([f"{self.header}({', '.join(params)}) {attributes} {{", *lines, "}"])

    def _slot(self, type: str) -> Val:
        slot = Val(self, PTR, self.name("%s"))
        self.slots.append(f"  {slot.text} = alloca {type}")
        return slot

    def _end_block(self, terminator: str, next_block: str) -> None:
        self.scopes[-1].lines.extend([f"  {terminator}", f"{next_block}:"])

    @contextmanager
    def _scope(self, conditional: bool) -> Iterator[None]:
        self.scopes.append(_Scope([], [], self.depth + 1 if conditional else self.scopes[-1].floor))
        yield
        lines, known, _ = self.scopes.pop()
        self.scopes[-1].lines.extend(lines)
        for key in known:
            del self.known[key]


class Module:
    """Functions and globals. `attributes` apply to every function."""

    def __init__(self, attributes: str = "", target: Target | None = None) -> None:
        self.attributes, self.target = attributes, target
        self.libm_prefix = ""  # of the math library's names
        self.functions: dict[str, Function] = {}
        self.results: dict[str, Type] = {}  # what each of the functions returns
        self.declarations: dict[str, str] = {}

    def function(self, name: str, result: Type, params: Sequence[Type], exported: bool = False) -> Function:
        """Start a function. Every path through it must end in `ret`."""
        header = f"define {'' if exported else 'internal '}{result} @{name}"
        self.functions[name], self.results[name] = Function(self, header, params), result
        return self.functions[name]

    def set_result(self, name: str, result: Type) -> None:
        """Give a function that was started as `VOID` the type that it has turned out to return."""
        self.functions[name].header, self.results[name] = f"define internal {result} @{name}", result

    def hide(self) -> None:
        """Export none of the functions so far."""
        for function in self.functions.values():
            function.header = "define internal " + function.header.removeprefix("define ").removeprefix("internal ")

    def declare(self, name: str, result: Type, params: Sequence[str]) -> None:
        """Make a function of another module callable."""
        self.declarations.setdefault(name, f"declare {result} @{name}({', '.join(params)})")

    def define(self, name: str, definition: str) -> None:
        """Add a global."""
        self.declarations[name] = f"@{name} = {definition}"

    def data(self, name: str, content: bytes) -> None:
        """Add constant bytes."""
        escaped = "\\" + content.hex("\\") if content else ""
        self.define(name, f'private constant [{len(content)} x i8] c"{escaped}", align 8')

    def __str__(self) -> str:
        declarations = [text for name, text in self.declarations.items() if name not in self.functions]
        return self.text_with([*map(str, self.functions.values())], declarations)

    def text_with(self, definitions: Sequence[str], declarations: Sequence[str]) -> str:
        """The text of a module that has these in place of its own."""
        attributes = f"attributes #0 = {{ nounwind {self.attributes} }}"
        return "\n\n".join([*definitions, "\n".join([*declarations, attributes])]) + "\n"
