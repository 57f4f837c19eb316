"""What the text forms share: literals, records, types and index expressions."""

import ast
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, fields
from enum import Enum
from functools import cache
from typing import Any, NoReturn, TypeVar

from ocannlc.formats.codec.records import Ref, decode, encode, field_names
from ocannlc.formats.codec.schema import stored_form
from ocannlc.formats.errors import Error, FormatError
from ocannlc.formats.ir.axes import RESULT, AxisName
from ocannlc.formats.ir.dtypes import BY_NAME, DType, Number
from ocannlc.formats.ir.index import Index, axis
from ocannlc.formats.ir.program import TensorType

T = TypeVar("T")


class LineError(FormatError):
    """A format error that already names its line."""


def fail(node: ast.AST, problem: str) -> NoReturn:
    raise LineError(f"line {getattr(node, 'lineno', 1)}: {problem}")


@contextmanager
def located(node: ast.AST) -> Iterator[None]:
    try:
        yield
    except LineError:
        raise
    except Error as error:
        fail(node, str(error))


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

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.UnaryOp(op=ast.USub()) if isinstance(number := self.value(node.operand), int | float):
                return -number
            case ast.Name(id=name):
                return float(name) if name in ("inf", "nan") else Ref(name)
            case ast.List(elts=items):
                return tuple(map(self.value, items))
            case ast.Call():
                return self.record(node)
        fail(node, f"cannot read `{ast.unparse(node):.60}`")

    def record(self, node: ast.expr, **given: Any) -> Any:
        """The record that a call stands for. `given` supplies the fields that its text omits."""
        name = called(node)
        if not isinstance(node, ast.Call) or name not in self.classes:
            fail(node, f"expected one of {', '.join(self.classes)}, found `{ast.unparse(node):.60}`")
        cls = self.classes[name]
        written = {label: field for label, field in stored_form(cls).fields.items() if field not in given}
        try:
            by_position = dict(zip([*written.values()][: len(node.args)], map(self.value, node.args), strict=True))
            by_keyword = {written[str(keyword.arg)]: self.value(keyword.value) for keyword in node.keywords}
            return cls(**given, **by_position, **by_keyword)
        except (KeyError, TypeError, ValueError):
            fail(node, f"{name} takes {', '.join(written)}")

    def read(self, cls: type[T], node: ast.expr, **given: Any) -> T:
        with located(node):
            return decode(cls, encode(self.record(node, **given) if given else self.value(node)))


PLAIN = Records()


def called(node: ast.AST) -> str:
    """The name that a call, a call statement or a `with` block calls, or "" for anything else."""
    match node:
        case ast.Call(func=ast.Name(id=name)):
            return name
        case ast.Expr(value=call) | ast.With(items=[ast.withitem(context_expr=call)]):
            return called(call)
    return ""


def keyword(call: ast.Call, name: str, cls: type[T], default: T | None = None) -> T:
    for item in call.keywords:
        if item.arg == name:
            return PLAIN.read(cls, item.value)
    return fail(call, f"{called(call)} needs {name}=") if default is None else default


def only_keywords(call: ast.Call, *names: str) -> None:
    for item in call.keywords:
        if item.arg not in names:
            fail(call, f"{called(call)} does not take {item.arg}=")


def read_dtype(node: ast.expr) -> DType:
    if isinstance(node, ast.Name) and node.id in BY_NAME:
        return BY_NAME[node.id]
    fail(node, f"expected an element type, found `{ast.unparse(node):.60}`")


def subscripts(node: ast.Subscript) -> list[ast.expr]:
    return list(node.slice.elts) if isinstance(node.slice, ast.Tuple) else [node.slice]


def read_type(node: ast.expr) -> TensorType:
    if not isinstance(node, ast.Subscript):
        fail(node, "expected a type and a shape, such as f32[2, 3]")
    return TensorType(read_dtype(node.value), tuple(PLAIN.read(int, size) for size in subscripts(node)))


def show_access(tensor: Ref, index: Iterable[object]) -> str:
    return f"{tensor}[{', '.join(map(str, index)) or '()'}]"


def show_target(tensor: Ref, rank: int) -> str:
    return show_access(tensor, (RESULT.axis(position) for position in range(rank)))


def read_target(target: ast.expr, rank: int) -> Ref:
    """The name in `name[i0, i1, ...]`."""
    name = PLAIN.read(Ref, target.value if isinstance(target, ast.Subscript) else target)
    if isinstance(target, ast.Subscript):
        written = [ast.unparse(part) for part in subscripts(target)]
        if show_access(name, written) != show_target(name, rank):
            fail(target, f"expected {show_target(name, rank)}")
    return name


def read_index(node: ast.expr, extents: Mapping[AxisName, int | Index]) -> Index:
    match node:
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            return Index((), value)
        case ast.Name(id=name):
            try:
                found = extents[AxisName(name)]
            except KeyError:
                fail(node, f"there is no axis {name} here")
            return axis(name, found) if isinstance(found, int) else found
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return read_index(operand, extents) * -1
        case ast.BinOp(op=op):
            left, right = read_index(node.left, extents), read_index(node.right, extents)
            if isinstance(op, ast.Add | ast.Sub):
                return left + right if isinstance(op, ast.Add) else left - right
            if isinstance(op, ast.Mult) and not (left.terms and right.terms):
                return left * right.offset if left.terms else right * left.offset
            if isinstance(op, ast.FloorDiv | ast.Mod) and not right.terms and right.offset > 0:
                return left // right.offset if isinstance(op, ast.FloorDiv) else left % right.offset
    fail(node, f"`{ast.unparse(node):.60}` is not an affine index")


def read_access(node: ast.expr, extents: Mapping[AxisName, int | Index]) -> tuple[Ref, tuple[Index, ...]]:
    if not isinstance(node, ast.Subscript):
        fail(node, f"expected a tensor with subscripts, found `{ast.unparse(node):.60}`")
    return PLAIN.read(Ref, node.value), tuple(read_index(part, extents) for part in subscripts(node))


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


def read_function(node: ast.expr) -> tuple[str, list[ast.expr]] | None:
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


def read_limit(call: ast.Call) -> list[ast.expr]:
    """The two sides of a reduction's `where=index < limit`, if it has one."""
    for given in (given.value for given in call.keywords if given.arg == "where"):
        function, sides = read_function(given) or ("", [])
        return sides if function == "lt" and len(sides) == 2 else fail(given, "expected `where=index < limit`")
    return []


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" if line else "" for line in lines)
