"""The text form of the affine stage. Shared or long values get a line of their own before their stage."""

import ast
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, cast

from ocannlc.formats.ir import affine
from ocannlc.formats.ir.affine import (
    Affine,
    Apply,
    Check,
    Const,
    Dot,
    Entry,
    Limit,
    Load,
    Position,
    Reduce,
    Reducing,
    Scatter,
    Span,
    Stage,
    Step,
)
from ocannlc.formats.ir.axes import LOOKUP, REDUCED, RESULT, AxisName
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import BY_NAME, DType, Number
from ocannlc.formats.ir.functions import FUNCTIONS, Reduction
from ocannlc.formats.ir.index import Index, axis, extents_of
from ocannlc.formats.ir.program import Shape, Types
from ocannlc.formats.ir.text import syntax
from ocannlc.formats.ir.text.program import read_program, show_entry, show_weight
from ocannlc.formats.ir.text.syntax import PLAIN, TIGHTEST, Phrase, Records, called, fail, keyword

CHECKS = Records(Check)
_BARE_TYPES = {float: DType.F32, int: DType.I64, bool: DType.BOOL}
_LONG = 60


def _phrase(step: Step, operands: list[Phrase]) -> Phrase:
    texts = [text for text, _ in operands]
    match step:
        case Const(dtype, value):
            number = syntax.show_number(value, dtype)
            text = number if dtype in _BARE_TYPES.values() else f"{dtype}({number})"
        case Load(_, tensor, index):
            text = syntax.show_access(tensor, index)
        case affine.IndexValue(index):
            text = f"index({index})"
        case affine.Within(index, extent):
            text = f"within({index}, {extent})"
        case Position(_, extent):
            text = f"position({texts[0]}, {extent})"
        case Apply(dtype, "cast"):
            text = f"cast({texts[0]}, {dtype})"
        case Apply(_, function):
            return syntax.show_function(function, operands)
        case Scatter(_, reduction, _, extents):
            text = f"{reduction}({texts[0]}, over={list(extents)}, into={texts[1]}, onto={texts[2]})"
        case Reduce() | Dot():
            options = [f"over={list(step.extents)}"]
            if step.lanes > 1:
                options.append(f"lanes={step.lanes}")
            if isinstance(step, Dot) and step.pairs:
                options.append("pairs=True")
            if step.span:
                end, first = texts.pop(), texts.pop()
                options.append(f"span=[{step.span.index}, {first}, {end}]")
            if step.limit:
                options.append(f"where={step.limit.index} < ({texts.pop()})")
            text = f"{'dot' if isinstance(step, Dot) else step.reduction}({', '.join(texts + options)})"
    return text, TIGHTEST


def show_stage(stage: Stage) -> Iterator[str]:
    uses = Counter(operand for step in stage.body for operand in affine.inputs(step))
    phrases: list[Phrase] = []
    for position, step in enumerate(stage.body):
        phrase = _phrase(step, [phrases[operand] for operand in affine.inputs(step)])
        shared = uses[position] > 1 and not isinstance(step, Const)
        if uses[position] and (shared or len(phrase[0]) > _LONG or isinstance(step, Position | Reducing)):
            name = "total" if isinstance(step, Reducing) else f"{'vp'[isinstance(step, Position)]}{position}"
            yield f"{name} = {phrase[0]}"
            phrase = name, TIGHTEST
        phrases.append(phrase)
    yield f"{syntax.show_target(stage.name, len(stage.shape))}: {stage.type} = {phrases[-1][0]}"


def show(program: Affine) -> Iterator[str]:
    yield from map(show_weight, program.weights)
    for entry in program.entries:
        lines = [line for stage in entry.stages for line in show_stage(stage)]
        yield from show_entry(entry, [*lines, *map(CHECKS.show, entry.checks)])


def _reduction(call: ast.Call) -> Reduction:
    return cast(Reduction, PLAIN.read(cast(Any, Reduction), call.func))


class _BodyReader(dict[AxisName, int | Index]):
    """Reads one stage's expression. As a mapping it gives the axes, reading positions on demand."""

    def __init__(self, shape: Shape, definitions: dict[str, ast.expr], types: Types) -> None:
        super().__init__(extents_of(RESULT, shape))
        self.definitions, self.types = definitions, types
        self.builder = BodyBuilder()
        self.defined: dict[str, int] = {}

    def __missing__(self, name: str) -> Index:
        if called(self.definitions[name]) != "position":
            raise KeyError(name)
        position = self.definition(name)
        return axis(LOOKUP.axis(position), cast(Position, self.builder.steps[position]).extent)

    def definition(self, name: str) -> int:
        if name not in self.defined:
            self.defined[name] = self.step(self.definitions[name])
        return self.defined[name]

    def constant(self, node: ast.expr, dtype: DType | None = None) -> int:
        value: Number = PLAIN.read(cast(Any, Number), node)
        dtype = dtype or _BARE_TYPES[type(value)]
        return self.builder.add(Const(dtype, dtype.convert(value) if dtype.is_float else value))

    def span(self, call: ast.Call) -> Span | None:
        match next((given.value for given in call.keywords if given.arg == "span"), None):
            case None:
                return None
            case ast.List(elts=[index, first, end]):
                return Span(syntax.read_index(index, self), self.step(first), self.step(end))
            case given:
                fail(given, "expected `span=[index, first, end]`")

    def reduce(self, call: ast.Call) -> int:
        syntax.only_keywords(call, "over", "lanes", "into", "onto", "where", "pairs", "span")
        extents = keyword(call, "over", Shape)
        self.update(extents_of(REDUCED, extents))
        if len(call.args) != (2 if called(call) == "dot" else 1):
            fail(call, "dot takes two operands, and other reductions take one")
        operands, given = list(map(self.step, call.args)), {item.arg: item.value for item in call.keywords}
        dtype = self.builder.steps[operands[0]].dtype
        if "into" in given or "onto" in given:
            if given.keys() != {"over", "into", "onto"} or len(operands) != 1:
                fail(call, "a scatter has one operand, and needs both `into` and `onto` and nothing but `over`")
            into, onto = self.step(given["into"]), self.step(given["onto"])
            return self.builder.add(Scatter(dtype, _reduction(call), operands[0], extents, into, onto))
        lanes, sides = keyword(call, "lanes", int, 1), syntax.read_limit(call)
        limit = Limit(syntax.read_index(sides[0], self), self.step(sides[1])) if sides else None
        span, pairs = self.span(call), keyword(call, "pairs", bool, False)
        if len(operands) == 2:
            left, right = operands
            return self.builder.add(
                Dot(DType.F32 if pairs else dtype, (left, right), extents, lanes, limit, span, pairs)
            )
        if pairs:
            fail(call, "a dot of pairs takes two u32 operands")
        return self.builder.add(Reduce(dtype, _reduction(call), operands[0], extents, lanes, limit, span))

    def step(self, node: ast.expr) -> int:
        add = self.builder.add
        if isinstance(node, ast.Name) and node.id in self.definitions:
            return self.definition(node.id)
        if isinstance(node, ast.Subscript):
            tensor, index = syntax.read_access(node, self)
            if tensor not in self.types:
                fail(node, f"{tensor} is not defined before it")
            return add(Load(self.types[tensor].dtype, tensor, index))
        if isinstance(node, ast.Call) and node.keywords:
            return self.reduce(node)
        match syntax.read_function(node):
            case None:
                return self.constant(node)
            case "index", [value]:
                return add(affine.IndexValue(syntax.read_index(value, self)))
            case "within", [value, extent]:
                return add(affine.Within(syntax.read_index(value, self), PLAIN.read(int, extent)))
            case "position", [value, extent]:
                return add(Position(self.step(value), PLAIN.read(int, extent)))
            case "cast", [value, dtype]:
                return add(Apply(syntax.read_dtype(dtype), "cast", (self.step(value),)))
            case "pair", [low, high]:
                return add(Apply(DType.U32, "pair", (self.step(low), self.step(high))))
            case name, [value] if name in BY_NAME:
                return self.constant(value, BY_NAME[name])
            case name, [_, *_] as operands if name in FUNCTIONS:
                return self.builder.apply(name, *map(self.step, operands))
        fail(node, f"cannot read `{ast.unparse(node):.60}`")


def read_stages(statements: Iterable[ast.stmt], types: Types) -> Iterator[Stage | ast.Expr]:
    """The stages, and between them the call statements, which are the caller's to read."""
    definitions: dict[str, ast.expr] = {}
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if name not in definitions:
                definitions[name] = value
            case ast.AnnAssign(target=target, annotation=annotation, value=ast.expr() as value):
                kind = syntax.read_type(annotation)
                reader = _BodyReader(kind.shape, definitions, types)
                body = reader.builder.finish(reader.step(value))
                stage = Stage(syntax.read_target(target, len(kind.shape)), kind.shape, body)
                if stage.dtype is not kind.dtype:
                    fail(statement, f"{stage.name} is declared {kind.dtype}, and its value is {stage.dtype}")
                types[stage.name], definitions = kind, {}
                yield stage
            case ast.Expr():
                yield statement
            case _:
                fail(statement, "expected `name[i0, ...]: type = expression`, or a new `name = expression`")


def read(statements: list[ast.stmt]) -> Affine:
    weights, texts = read_program(statements)
    entries = []
    for text in texts:
        items = list(read_stages(text.statements, text.types))
        stages = tuple(item for item in items if isinstance(item, Stage))
        checks = tuple(CHECKS.read(Check, item.value) for item in items if isinstance(item, ast.Expr))
        entries.append(Entry(text.name, text.inputs, stages, text.outputs, text.updates, checks, text.role))
    return Affine(weights, tuple(entries))
