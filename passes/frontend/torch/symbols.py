"""PyTorch's symbolic sizes, which are SymPy expressions, as size expressions."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import sympy
import torch

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.sizes import Size, calc

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# SymPy's name: ours
_FUNCTIONS = {
    **{name: name.lower() for name in ("Add", "Mul", "Max", "Min", "And", "Or", "Abs", "Where")},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floordiv"),
    **dict.fromkeys(("Mod", "PythonMod"), "mod"),
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "FloatTrueDiv": "div",
    "FloatPow": "pow",
    "OpaqueUnaryFn_sqrt": "sqrt",
    "ToFloat": "f64",
    "TruncToInt": "i64",
}
_REVERSED = {"StrictGreaterThan": "lt", "GreaterThan": "le"}


def expression_of(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


class Symbols(dict[Any, Size]):
    """What each of PyTorch's symbols stands for."""

    def size(self, number: Any) -> Size:
        return self.of_expression(number.node.expr) if isinstance(number, SYMBOLIC) else number

    def shape(self, example: torch.Tensor) -> list[Size]:
        return [self.size(size) for size in example.shape]

    def of_expression(self, expression: Any) -> Size:
        if expression in self:
            return self[expression]
        if expression in (sympy.true, sympy.false):
            return bool(expression)
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if isinstance(expression, sympy.Piecewise):
            (chosen, condition), *others = expression.args
            return calc("where", *map(self.of_expression, (condition, chosen, sympy.Piecewise(*others))))
        name, operands = type(expression).__name__, [self.of_expression(part) for part in expression.args]
        match name, operands:
            case "Pow" | "PowByNatural", [base, int(times)] if times > 0:
                return reduce(lambda a, b: a * b, [base] * times)
            case "IntTrueDiv", [over, under]:
                return calc("div", calc("f64", over), calc("f64", under))
            case "FloorToInt" | "CeilToInt", [real]:
                return calc("i64", calc("floor" if name == "FloorToInt" else "ceil", real))
            case "Not", [truth]:
                return calc("xor", truth, True)
            case "Add" | "Mul" | "Max" | "Min" | "And" | "Or", _:
                return reduce(lambda a, b: calc(_FUNCTIONS[name], a, b), operands)
            case _ if name in _FUNCTIONS:
                return calc(_FUNCTIONS[name], *operands)
            case _ if name in _REVERSED:
                return calc(_REVERSED[name], *reversed(operands))
        raise UnsupportedError(f"the size {expression} is not supported")

    def define(self, number: Any, size: Size) -> None:
        """A truth that is read from a tensor is an equation, which says that a symbol of its own is 1."""
        expression = expression_of(number)
        if not expression.free_symbols <= self.keys():
            self[expression.lhs if isinstance(expression, sympy.Eq) else expression] = size

    def bind(self, shape: Sequence[Any], sizes: Sequence[Size]) -> None:
        """Each symbol of a traced shape that has no meaning yet gets it from these sizes."""
        for expression, size in zip(map(expression_of, shape), sizes, strict=True):
            if not (unknown := expression.free_symbols - self.keys()) or expression in self:
                continue
            self[expression] = size
            # `torch.export` allows a size such as `2*n + 1`, with no axis of `n` itself.
            if len(unknown) == 1 and (slope := expression.diff(symbol := unknown.pop())).is_Integer and slope > 0:
                self[symbol] = (size - self.of_expression(expression - slope * symbol)) // int(slope)
