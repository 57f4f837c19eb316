"""The text form of the affine stage. Shared or long values get a line of their own before their stage."""

import ast
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, cast

from ocannlc.formats.ir import affine
from ocannlc.formats.ir.affine import Apply, Const, Dot, Load, Position, Reduce, Reducing, Scatter, Stage, Step
from ocannlc.formats.ir.body import BodyBuilder
from ocannlc.formats.ir.dtypes import BY_NAME, DType, Number
from ocannlc.formats.ir.functions import FUNCTIONS
from ocannlc.formats.ir.indexing.axes import LOOKUP, REDUCED, RESULT, AxisName
from ocannlc.formats.ir.indexing.index import Index, axes, axis, named
from ocannlc.formats.ir.program import Shape, Types
from ocannlc.formats.ir.text import syntax
from ocannlc.formats.ir.text.control import is_control, read_control, show_control
from ocannlc.formats.ir.text.program import read_program, show_entry, show_weight
from ocannlc.formats.ir.text.syntax import PLAIN, Arguments, Phrase, Records, called, expected, fail, read_index

CHECKS = Records(affine.Check)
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
        case Apply(dtype, "cast" | "bitcast" as function):
            text = f"{function}({texts[0]}, {dtype})"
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
            if isinstance(step, Dot) and step.quads:
                options.append("quads=True")
            if isinstance(step, Dot) and step.groups:
                scale, start = texts.pop(), texts.pop()
                options.append(f"groups=[{start}, {scale}]")
            if step.span:
                end, first = texts.pop(), texts.pop()
                options.append(f"span=[{step.span.index}, {first}, {end}]")
            if step.limit:
                options.append(f"where={step.limit.index} < ({texts.pop()})")
            text = f"{'dot' if isinstance(step, Dot) else step.reduction}({', '.join(texts + options)})"
    return text, syntax.TIGHTEST


def show_stage(stage: Stage) -> Iterator[str]:
    uses = Counter(operand for step in stage.body for operand in affine.inputs(step))
    phrases: list[Phrase] = []
    for position, step in enumerate(stage.body):
        phrase = _phrase(step, [phrases[operand] for operand in affine.inputs(step)])
        shared = uses[position] > 1 and not isinstance(step, Const)
        if uses[position] and (shared or len(phrase[0]) > _LONG or isinstance(step, Position | Reducing)):
            letter = LOOKUP if isinstance(step, Position) else "v"
            name = "total" if isinstance(step, Reducing) else f"{letter}{position}"
            yield f"{name} = {phrase[0]}"
            phrase = name, syntax.TIGHTEST
        phrases.append(phrase)
    yield f"{syntax.show_target(stage.name, len(stage.shape))}: {stage.type} = {phrases[-1][0]}"


def show(program: affine.Affine) -> Iterator[str]:
    yield from map(show_weight, program.weights)
    for entry in program.entries:
        lines = [line for stage in entry.stages for line in show_stage(stage)]
        yield from show_entry(entry, [*lines, *map(CHECKS.show, entry.checks), *show_control(entry.control)])


class _BodyReader:
    """Reads one stage's expression. A definition is read when it is first used, since it may need the reduced axes."""

    def __init__(self, shape: Shape, definitions: dict[str, ast.expr], types: Types) -> None:
        self.axes = named(RESULT, axes(RESULT, shape))
        self.definitions, self.types = definitions, types
        self.builder = BodyBuilder()
        self.defined: dict[str, int] = {}

    def axis(self, name: AxisName) -> Index | None:
        if name not in self.axes and called(self.definitions.get(name)) == "position":
            position = self.definition(name)
            return axis(LOOKUP.axis(position), cast(Position, self.builder.steps[position]).extent)
        return self.axes.get(name)

    def definition(self, name: str) -> int:
        if name not in self.defined:
            self.defined[name] = self.step(self.definitions[name])
        return self.defined[name]

    def constant(self, node: ast.expr, dtype: DType | None = None) -> int:
        value: Number = PLAIN.read(cast(Any, Number), node)
        dtype = dtype or _BARE_TYPES[type(value)]
        return self.builder.add(Const(dtype, dtype.convert(value) if dtype.is_float else value))

    def span(self, node: ast.expr) -> affine.Span:
        match node:
            case ast.List(elts=[index, first, end]):
                return affine.Span(read_index(index, self.axis), self.step(first), self.step(end))
        expected("`span=[index, first, end]`", node)

    def groups(self, node: ast.expr) -> affine.Groups:
        match node:
            case ast.List(elts=[start, scale]):
                return affine.Groups(self.step(start), self.step(scale))
        expected("`groups=[start, scale]`", node)

    def limit(self, node: ast.expr) -> affine.Limit:
        index, bound = syntax.read_limit(node)
        return affine.Limit(read_index(index, self.axis), self.step(bound))

    def reducing(self, call: ast.Call) -> Reducing:
        if called(call) == "dot":
            given = Arguments(call, "term", "factor", "over", "lanes", "where", "span", "pairs", "quads", "groups")
        elif any(keyword.arg in ("into", "onto") for keyword in call.keywords):
            given = Arguments(call, "term", "over", "into", "onto")
        else:
            given = Arguments(call, "term", "over", "lanes", "where", "span")
        extents = syntax.read_shape(given["over"])
        self.axes |= named(REDUCED, axes(REDUCED, extents))
        term, factor = self.step(given["term"]), self.step(given["factor"]) if called(call) == "dot" else None
        dtype = self.builder.steps[term].dtype
        if "into" in given or "onto" in given:
            into, onto = self.step(given["into"]), self.step(given["onto"])
            return Scatter(dtype, syntax.read_reduction(call.func), term, extents, into, onto)
        lanes, pairs = given.read("lanes", int, 1), given.read("pairs", bool, False)
        limit = self.limit(given["where"]) if "where" in given else None
        span = self.span(given["span"]) if "span" in given else None
        if factor is None:
            return Reduce(dtype, syntax.read_reduction(call.func), term, extents, lanes, limit, span)
        quads, groups = given.read("quads", bool, False), self.groups(given["groups"]) if "groups" in given else None
        dtype = DType.F32 if pairs or groups else DType.I32 if quads else dtype
        return Dot(dtype, (term, factor), extents, lanes, limit, span, pairs, quads, groups)

    def step(self, node: ast.expr) -> int:
        add = self.builder.add
        if isinstance(node, ast.Name) and node.id in self.definitions:
            return self.definition(node.id)
        if isinstance(node, ast.Subscript):
            tensor, index = syntax.read_access(node, self.axis)
            if tensor not in self.types:
                fail(node, f"{tensor} is not defined before it")
            return add(Load(self.types[tensor].dtype, tensor, index))
        if isinstance(node, ast.Call) and node.keywords:
            return add(self.reducing(node))
        match syntax.read_function(node):
            case None:
                return self.constant(node)
            case "index", [value]:
                return add(affine.IndexValue(read_index(value, self.axis)))
            case "within", [value, extent]:
                return add(affine.Within(read_index(value, self.axis), syntax.read_size(extent)))
            case "position", [value, extent]:
                return add(Position(self.step(value), syntax.read_size(extent)))
            case "cast" | "bitcast" as function, [value, dtype]:
                return add(Apply(syntax.read_dtype(dtype), function, (self.step(value),)))
            case "pair", [low, high]:
                return add(Apply(DType.U32, "pair", (self.step(low), self.step(high))))
            case "quad", [_, _, _, _] as cells:
                parts = tuple(map(self.step, cells))
                return add(affine.quad_of(parts, self.builder.steps[parts[0]].dtype))
            case name, [value] if name in BY_NAME:
                return self.constant(value, BY_NAME[name])
            case name, [_, *_] as operands if name in FUNCTIONS:
                return self.builder.apply(name, *map(self.step, operands))
        expected("an expression", node)


def read_stages(statements: Iterable[ast.stmt], types: Types) -> Iterator[Stage]:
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
            case _:
                fail(statement, "expected `name[i0, ...]: type = expression`, or a new `name = expression`")


def read_checks(statements: Iterable[ast.stmt]) -> tuple[affine.Check, ...]:
    return tuple(CHECKS.read(affine.Check, statement) for statement in statements if isinstance(statement, ast.Expr))


def _read_entry(statements: list[ast.stmt], types: Types, **shared: Any) -> affine.Entry:
    if any(map(is_control, statements)):
        return affine.Entry(stages=(), control=read_control(statements), **shared)
    stages = read_stages((statement for statement in statements if not isinstance(statement, ast.Expr)), types)
    return affine.Entry(stages=tuple(stages), checks=read_checks(statements), **shared)


def read(statements: list[ast.stmt]) -> affine.Affine:
    return affine.Affine(*read_program(statements, _read_entry))
