"""What an export has assumed of its sizes. Its graph may hold only one side of a branch on them."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

from torch.export import ExportedProgram

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.sizes import Named, Size, calc
from ocannlc.passes.frontend.torch.symbols import Symbols

_FUNCTIONS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.And: "and",
    ast.Or: "or",
}
_EXTENT = re.compile(r"L(\[.*\])\.size\(\)\[(\d+)\]")


def _size(code: ast.expr, shapes: Mapping[str, Sequence[Size]]) -> Size:
    """PyTorch keeps a guard as Python's text, which is read here and never run."""

    def applied(function: str, *operands: ast.expr) -> Size:
        return reduce(lambda a, b: calc(function, a, b), (_size(operand, shapes) for operand in operands))

    match code:
        case ast.Constant(int(number)):
            return number
        case ast.Subscript() if extent := _EXTENT.fullmatch(ast.unparse(code)):
            if (name := "_".join(re.findall(r"\w+", extent[1])).lower()) in shapes:
                return shapes[name][int(extent[2])]
        case ast.UnaryOp(ast.USub(), operand):
            return -_size(operand, shapes)
        case ast.UnaryOp(ast.Not(), operand):
            return calc("xor", _size(operand, shapes), True)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int(times))) if times > 0:
            return applied("mul", *[base] * times)
        case ast.Compare(left, [ast.Gt() | ast.GtE() as relation], [right]):
            return applied("lt" if isinstance(relation, ast.Gt) else "le", right, left)
        case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]) if type(kind) in _FUNCTIONS:
            return applied(_FUNCTIONS[type(kind)], left, right)
        case ast.BoolOp(connective, operands):
            return applied(_FUNCTIONS[type(connective)], *operands)
        case ast.Call(ast.Name("max" | "min" as function), operands):
            return applied(function, *operands)
    raise UnsupportedError(f"the export assumes something of {ast.unparse(code)}; export it with that size fixed")


def assumptions(
    program: ExportedProgram, symbols: Symbols, shapes: Mapping[str, Sequence[Size]]
) -> Iterator[tuple[Size, str]]:
    """Each must hold, or else the call fails with its message. PyTorch writes a least size of 2 where it means any."""
    for expression, bounds in program.range_constraints.items():
        if (size := symbols.get(expression)) is not None:
            name = size.name if isinstance(size, Named) else expression
            if bounds.lower.is_Integer and bounds.lower > 2:
                yield calc("le", int(bounds.lower), size), f"{name} was exported as at least {bounds.lower}"
            if bounds.upper.is_Integer:
                yield calc("le", size, int(bounds.upper)), f"{name} was exported as at most {bounds.upper}"
    for expression in (each for each in symbols if not each.is_Symbol and each.free_symbols <= symbols.keys()):
        from_parts = Symbols((symbol, symbols[symbol]) for symbol in expression.free_symbols).of_expression(expression)
        yield calc("eq", symbols[expression], from_parts), f"a size was exported as {expression}"
    for guard in (guard for guard in program._guards_code if ".size()" in guard and ".stride()" not in guard):
        yield _size(ast.parse(guard, mode="eval").body, shapes), f"the model was exported only for {guard}"
