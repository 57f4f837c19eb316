"""The scalar functions and reductions that every stage shares, and their typing rules."""

from collections.abc import Sequence
from typing import Literal

from ocannlc.formats.ir.dtypes import DType, Number

Reduction = Literal["sum", "max", "min", "prod", "last"]
"""Only a scatter, whose terms come in order, may keep the `last`."""

Occasion = Literal["value", "gradient", "parameters", "notice"]
"""When `grad` gives a caveat's message.

It refuses if the loss depends on the tensor's `value`, if a `gradient` passes through the tensor, or if the gradient of
`parameters` does. A `notice` only comes with the list of what will be trained.
"""

_FLOATS = frozenset(dtype for dtype in DType if dtype.is_float and not dtype.is_narrow)
_INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer)
_NUMBERS = _FLOATS | _INTEGERS
_BITS = _INTEGERS | {DType.BOOL}
_ANY = frozenset(DType)

COMPARISONS = ("eq", "ne", "lt", "le")
# These give the type that is asked of them. A bitcast keeps the bits, and so the size.
CASTS = ("cast", "bitcast")

PARTS_OF_WORDS = {"nibble": 4, "byte": 8, "nibbles": 4}
"""Functions of a word and a number `n`, each with the bits between one part and the next.

`nibble` and `byte` give the nth from the low end, which is signed if the word is. `nibbles` gives the nth of each byte,
unsigned. Only the low bits of `n` count, so it cannot leave the word.
"""

# name: (number of operands, the types that they may have). docs/guides/add-an-operator.md shows how to add one.
FUNCTIONS: dict[str, tuple[int, frozenset[DType]]] = {
    **dict.fromkeys(("exp", "log", "log1p", "tanh", "erf", "sigmoid", "sin", "cos"), (1, _FLOATS)),
    **dict.fromkeys(("sqrt", "floor", "ceil", "round"), (1, _FLOATS)),
    **dict.fromkeys(("neg", "abs", "relu"), (1, _NUMBERS)),
    **dict.fromkeys(("add", "sub", "mul", "div", "rem"), (2, _NUMBERS)),
    **dict.fromkeys(("max", "min", *COMPARISONS), (2, _NUMBERS | _BITS)),
    **dict.fromkeys(("and", "or", "xor"), (2, _BITS)),
    **dict.fromkeys(("shl", "shr", *PARTS_OF_WORDS), (2, _INTEGERS)),
    "pow": (2, _FLOATS),
    "not": (1, _BITS),
    "cast": (1, _ANY),
    "bitcast": (1, _NUMBERS | {DType.F16}),
    "where": (3, _ANY),
    "second": (2, _ANY),
    "detach": (1, _ANY),
    "scale_up": (1, _FLOATS),
    "scale_down": (1, _FLOATS),
    "unless_evaluating": (2, _ANY),
    "unless_training": (2, _ANY),
    "unless_differentiating": (2, _ANY),
}

MARKERS = ("detach", "unless_evaluating", "unless_training", "unless_differentiating", "scale_up", "scale_down")
"""Functions that give their first operand, and that `lower` removes.

Only `grad` tells the first four from a copy. It writes the others where gradients start and where an optimizer takes
them, so that `lower` can scale what lies between.
"""

ACCUMULATE: dict[Reduction, str] = {"sum": "add", "max": "max", "min": "min", "prod": "mul", "last": "second"}


def result_type(function: str, operands: Sequence[DType], cast_to: DType) -> DType | str:
    """The type that a function gives, or the reason why it cannot take these operands."""
    if function not in FUNCTIONS:
        return f"there is no function {function!r}"
    arity, allowed = FUNCTIONS[function]
    if len(operands) != arity:
        return f"{function} takes {arity} operands, not {len(operands)}"
    if function == "where":
        if operands[0] is not DType.BOOL:
            return f"the condition of where must be bool, not {operands[0]}"
        operands = operands[1:]
    if any(dtype is not operands[0] for dtype in operands):
        return f"{function} needs operands of one type, not {' and '.join(map(str, operands))}"
    if operands[0] not in allowed:
        return f"{function} does not take {operands[0]}"
    if function == "bitcast" and (cast_to.size != operands[0].size or cast_to is DType.BOOL):
        return f"the bits of {operands[0]} are no {cast_to}"
    if function in CASTS:
        return cast_to
    return DType.BOOL if function in COMPARISONS else operands[0]


def neutral(reduction: Reduction, dtype: DType) -> Number:
    return dtype.convert({"sum": 0, "last": 0, "prod": 1, "max": dtype.lowest, "min": dtype.highest}[reduction])
