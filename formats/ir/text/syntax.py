"""What the text forms share: literals, records, types and index expressions."""

import ast
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import MISSING, fields
from enum import Enum
from functools import cache
from types import MappingProxyType
from typing import Any, NoReturn, TypeVar, cast

from ocannlc.formats.codec.records import decode, encode
from ocannlc.formats.codec.schema import stored_form
from ocannlc.formats.errors import FormatError
from ocannlc.formats.ir.dtypes import BY_NAME, DType, Number
from ocannlc.formats.ir.functions import Reduction
from ocannlc.formats.ir.indexing.axes import RESULT, AxisName
from ocannlc.formats.ir.indexing.index import Index
from ocannlc.formats.ir.indexing.symbolic import Count, Floor, Formula, Positive, formula, is_free
from ocannlc.formats.ir.program import TensorType
from ocannlc.formats.ir.refs import Ref, field_names

T = TypeVar("T")
FREE_SIZES: ContextVar[Mapping[str, Count]] = ContextVar("FREE_SIZES", default=MappingProxyType({}))
"""Those of the entry that is being read, by name."""
AxisLookup = Callable[[AxisName], Index | None]


def fail(node: ast.AST, problem: str) -> NoReturn:
    raise FormatError(f"line {getattr(node, 'lineno', 1)}: {problem}")


def expected(what: str, node: ast.AST) -> NoReturn:
    fail(node, f"expected {what}, found `{ast.unparse(node):.60}`")


def called(node: ast.AST | None) -> str:
    """The name that a call, a call statement or a `with` block calls, or "" for anything else."""
    match node:
        case ast.Call(func=ast.Name(id=name)):
            return name
        case ast.Expr(value=call) | ast.With(items=[ast.withitem(context_expr=call)]):
            return called(call)
    return ""


class Arguments(dict[str, ast.expr]):
    """The arguments of a call or a call statement by the names of its parameters, as Python would bind them."""

    def __init__(self, node: ast.AST, *names: str) -> None:
        call = node.value if isinstance(node, ast.Expr) else node
        if not isinstance(call, ast.Call):
            expected("a call", node)
        super().__init__(zip(names, call.args, strict=False))
        self.update((str(keyword.arg), keyword.value) for keyword in call.keywords)
        self.call = call
        if len(self) < len(call.args) + len(call.keywords) or not set(names).issuperset(self):
            fail(call, f"{called(call)} takes {', '.join(names)}")

    def __missing__(self, name: str) -> NoReturn:
        fail(self.call, f"{called(self.call)} needs {name}=")

    def read(self, name: str, cls: type[T], default: T | None = None) -> T:
        return PLAIN.read(cls, self[name]) if name in self or default is None else default


@cache
def tag(cls: type) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", stored_form(cls).tag).lower()


def show_number(value: Number, dtype: DType) -> str:
    """The shortest text that gives this value back in its type."""
    if dtype is DType.F32 and math.isfinite(value):
        return repr(next(v for n in range(1, 10) if dtype.convert(v := float(f"{value:.{n}g}")) == value))
    return repr(value)


def show_string(text: str) -> str:
    return '"' + "".join('\\"' if letter == '"' else repr(letter)[1:-1] for letter in text) + '"'


class Records:
    """Prints and parses dataclasses as calls. Optional fields go by keyword, and defaults are left out."""

    def __init__(self, *classes: type) -> None:
        self.classes = {tag(cls): cls for cls in classes}

    def show(self, value: Any, *, keywords: bool = False, omit: Iterable[str] = ()) -> str:
        if isinstance(value, Ref | Enum):
            return str(value)
        if isinstance(value, str):
            return show_string(value)
        if isinstance(value, Formula):
            return f"size({value})"
        if isinstance(value, tuple):
            return f"[{', '.join(map(self.show, value))}]"
        if field_names(value) is None:
            return repr(value)
        arguments, defaults = [], {field.name: field.default for field in fields(value)}
        for label, name in stored_form(value.__class__).fields.items():
            if name not in omit and (item := getattr(value, name)) != defaults[name]:
                by_keyword = keywords or defaults[name] is not MISSING
                arguments.append(f"{label}={self.show(item)}" if by_keyword else self.show(item))
        return f"{tag(value.__class__)}({', '.join(arguments)})"

    def value(self, node: ast.AST) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.UnaryOp(op=ast.USub()) if isinstance(number := self.value(node.operand), int | float):
                return -number
            case ast.Name(id=name):
                return float(name) if name in ("inf", "nan") else Ref(name)
            case ast.List(elts=items):
                return tuple(map(self.value, items))
            case ast.Call(func=ast.Name(id="size"), args=[size], keywords=[]):
                return read_size(size)
            case ast.Call() | ast.Expr():
                return self.record(node)
        expected("a value", node)

    def record(self, node: ast.AST, **given: Any) -> Any:
        """The record that a call stands for. `given` supplies the fields that its text omits."""
        cls = self.classes.get(called(node)) or expected(f"one of {', '.join(self.classes)}", node)
        written = {label: field for label, field in stored_form(cls).fields.items() if field not in given}
        values = {written[label]: self.value(argument) for label, argument in Arguments(node, *written).items()}
        try:
            return cls(**given, **values)
        except TypeError:
            fail(node, f"{called(node)} takes {', '.join(written)}")

    def read(self, cls: type[T], node: ast.AST, **given: Any) -> T:
        """The value of a node, once the codec has checked it against the type."""
        value = self.record(node, **given) if given else self.value(node)
        try:
            return decode(cls, encode(value))
        except FormatError as error:
            fail(node, str(error))


PLAIN = Records()


def read_reduction(node: ast.expr) -> Reduction:
    return cast(Reduction, PLAIN.read(cast(Any, Reduction), node))


def read_dtype(node: ast.expr) -> DType:
    if isinstance(node, ast.Name) and node.id in BY_NAME:
        return BY_NAME[node.id]
    expected("an element type", node)


def subscripts(node: ast.Subscript) -> list[ast.expr]:
    return list(node.slice.elts) if isinstance(node.slice, ast.Tuple) else [node.slice]


def read_size(node: ast.expr) -> Count:
    """A number, or a formula of free sizes. Its quotients stay as they are written."""
    match node:
        case ast.Name(id=name) | ast.Constant(value=str(name)) if name in FREE_SIZES.get():
            return FREE_SIZES.get()[name]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -read_size(operand)
        case ast.Call(func=ast.Name(id="max"), args=[operand, ast.Constant(value=0)]):
            return formula(Positive(of)) if is_free(of := read_size(operand)) else max(of, 0)
        case ast.BinOp(op=ast.FloorDiv()):
            of, by = read_size(node.left), read_size(node.right)
            if not _is_divisor(by):
                expected("a divisor", node.right)
            return formula(Floor(of, by)) if is_free(of, by) else of // by
        case ast.BinOp(op=ast.Add()):
            return read_size(node.left) + read_size(node.right)
        case ast.BinOp(op=ast.Sub()):
            return read_size(node.left) - read_size(node.right)
        case ast.BinOp(op=ast.Mult()):
            return read_size(node.left) * read_size(node.right)
    return PLAIN.read(int, node)


def _is_divisor(size: Count) -> bool:
    return is_free(size) or size > 0


def read_shape(node: ast.expr) -> tuple[Count, ...]:
    return tuple(map(read_size, node.elts)) if isinstance(node, ast.List) else expected("a list of sizes", node)


def read_type(node: ast.expr) -> TensorType:
    if not isinstance(node, ast.Subscript):
        expected("a type and a shape, such as f32[2, 3]", node)
    return TensorType(read_dtype(node.value), tuple(map(read_size, subscripts(node))))


def show_access(tensor: Ref, index: Iterable[object]) -> str:
    return f"{tensor}[{', '.join(map(str, index)) or '()'}]"


def show_target(tensor: Ref, rank: int) -> str:
    return show_access(tensor, (RESULT.axis(position) for position in range(rank)))


def read_target(target: ast.expr, rank: int) -> Ref:
    """The name in `name[i0, i1, ...]`."""
    if not isinstance(target, ast.Subscript):
        return PLAIN.read(Ref, target)
    name = PLAIN.read(Ref, target.value)
    if show_access(name, map(ast.unparse, subscripts(target))) != show_target(name, rank):
        expected(show_target(name, rank), target)
    return name


def read_index(node: ast.expr, axis_named: AxisLookup) -> Index:
    match node:
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            return Index((), value)
        case ast.Name(id=name) | ast.Constant(value=str(name)) if name in FREE_SIZES.get():
            return Index((), read_size(node))
        case ast.Call(func=ast.Name(id="max")):
            return Index((), read_size(node))
        case ast.Name(id=name):
            return axis_named(AxisName(name)) or fail(node, f"there is no axis {name} here")
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return read_index(operand, axis_named) * -1
        case ast.BinOp(op=op):
            left, right = read_index(node.left, axis_named), read_index(node.right, axis_named)
            if isinstance(op, ast.Add | ast.Sub):
                return left + right if isinstance(op, ast.Add) else left - right
            if isinstance(op, ast.Mult) and not (left.terms and right.terms):
                return left * right.offset if left.terms else right * left.offset
            if isinstance(op, ast.FloorDiv) and not (left.terms or right.terms) and is_free(left.offset, right.offset):
                return Index((), read_size(node))
            if isinstance(op, ast.FloorDiv | ast.Mod) and not right.terms and _is_divisor(right.offset):
                return left // right.offset if isinstance(op, ast.FloorDiv) else left % right.offset
    fail(node, f"`{ast.unparse(node):.60}` is not an affine index")


def read_access(node: ast.expr, axis_named: AxisLookup) -> tuple[Ref, tuple[Index, ...]]:
    if not isinstance(node, ast.Subscript):
        expected("a tensor with subscripts", node)
    return PLAIN.read(Ref, node.value), tuple(read_index(part, axis_named) for part in subscripts(node))


# function: (its operator, how tightly that binds, its syntax node)
INFIX: dict[str, tuple[str, int, type[ast.AST]]] = {
    "eq": ("==", 1, ast.Eq),
    "ne": ("!=", 1, ast.NotEq),
    "lt": ("<", 1, ast.Lt),
    "le": ("<=", 1, ast.LtE),
    "or": ("|", 2, ast.BitOr),
    "xor": ("^", 3, ast.BitXor),
    "and": ("&", 4, ast.BitAnd),
    "shl": ("<<", 5, ast.LShift),
    "shr": (">>", 5, ast.RShift),
    "add": ("+", 6, ast.Add),
    "sub": ("-", 6, ast.Sub),
    "mul": ("*", 7, ast.Mult),
    "div": ("/", 7, ast.Div),
    "floordiv": ("//", 7, ast.FloorDiv),
    "mod": ("%", 7, ast.Mod),
}
TIGHTEST = 9
_BY_NODE = {node: function for function, (_, _, node) in INFIX.items()}

Phrase = tuple[str, int]
"""Text, and how tightly its outermost operator binds."""


def show_function(function: str, operands: list[Phrase]) -> Phrase:
    def bound(phrase: Phrase, least: int) -> str:
        return phrase[0] if phrase[1] >= least else f"({phrase[0]})"

    if function == "not":
        return f"~{bound(operands[0], TIGHTEST)}", TIGHTEST
    if function not in INFIX or len(operands) != 2:
        return f"{function}({', '.join(text for text, _ in operands)})", TIGHTEST
    symbol, level, _ = INFIX[function]
    return f"{bound(operands[0], max(level, 2))} {symbol} {bound(operands[1], level + 1)}", level


def read_function(node: ast.AST) -> tuple[str, list[ast.expr]] | None:
    """The function and operands of an operator, or of a call with no keywords."""
    match node:
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _BY_NODE:
            return _BY_NODE[type(op)], [left, right]
        case ast.Compare(left=left, ops=[compare], comparators=[right]) if type(compare) in _BY_NODE:
            return _BY_NODE[type(compare)], [left, right]
        case ast.UnaryOp(op=ast.Invert(), operand=operand):
            return "not", [operand]
        case ast.Call(func=ast.Name(id=name), args=operands, keywords=[]):
            return name, operands
    return None


def read_limit(node: ast.expr) -> tuple[ast.expr, ast.expr]:
    """The two sides of a reduction's `where=index < limit`."""
    match node:
        case ast.Compare(left=index, ops=[ast.Lt()], comparators=[limit]):
            return index, limit
    expected("`where=index < limit`", node)


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" if line else "" for line in lines)
