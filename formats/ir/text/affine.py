"""The text form of the affine stage. Shared or long values get a line of their own before their stage."""

import ast
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, cast

from ocannlc.formats.ir import affine
from ocannlc.formats.ir.affine import Affine, Apply, Check, Const, Entry, Load, Position, Reduce, Stage, Step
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
        case Reduce(_, reduction, _, extents, lanes, into, _, limit):
            options = f"over={list(extents)}" + (f", lanes={lanes}" if lanes > 1 else "") + ", pairs=True" * step.pairs
            if step.span:
                end, first = texts.pop(), texts.pop()
                options += f", span=[{step.span[0]}, {first}, {end}]"
            if limit:
                options += f", where={limit[0]} < ({texts.pop()})"
            if into is not None:
                options += f", into={texts.pop(1)}, onto={texts.pop(1)}"
            text = f"{'dot' if len(texts) == 2 else reduction}({', '.join(texts)}, {options})"
    return text, TIGHTEST


def show_stage(stage: Stage) -> Iterator[str]:
    uses = Counter(operand for step in stage.body for operand in affine.inputs(step))
    phrases: list[Phrase] = []
    for position, step in enumerate(stage.body):
        phrase = _phrase(step, [phrases[operand] for operand in affine.inputs(step)])
        shared = uses[position] > 1 and not isinstance(step, Const)
        if uses[position] and (shared or len(phrase[0]) > _LONG or isinstance(step, Position | Reduce)):
            name = "total" if isinstance(step, Reduce) else f"{'vp'[isinstance(step, Position)]}{position}"
            yield f"{name} = {phrase[0]}"
            phrase = name, TIGHTEST
        phrases.append(phrase)
    yield f"{syntax.show_target(stage.name, len(stage.shape))}: {stage.type} = {phrases[-1][0]}"


def show(program: Affine) -> Iterator[str]:
    yield from map(show_weight, program.weights)
    for entry in program.entries:
        lines = [line for stage in entry.stages for line in show_stage(stage)]
        yield from show_entry(entry, [*lines, *map(CHECKS.show, entry.checks)])


class _BodyReader(dict[str, int | Index]):
    """Reads one stage's expression. As a mapping it gives the axes, reading positions on demand."""

    def __init__(self, shape: Shape, definitions: dict[str, ast.expr], types: Types) -> None:
        super().__init__(extents_of("i", shape))
        self.definitions, self.types = definitions, types
        self.builder = BodyBuilder()
        self.defined: dict[str, int] = {}

    def __missing__(self, name: str) -> Index:
        if called(self.definitions[name]) != "position":
            raise KeyError(name)
        position = self.definition(name)
        return axis(f"p{position}", cast(Position, self.builder.steps[position]).extent)

    def definition(self, name: str) -> int:
        if name not in self.defined:
            self.defined[name] = self.step(self.definitions[name])
        return self.defined[name]

    def constant(self, node: ast.expr, dtype: DType | None = None) -> int:
        value: Number = PLAIN.read(cast(Any, Number), node)
        dtype = dtype or _BARE_TYPES[type(value)]
        return self.builder.add(Const(dtype, dtype.convert(value) if dtype.is_float else value))

    def span(self, call: ast.Call) -> tuple[Index, int, int] | None:
        match next((given.value for given in call.keywords if given.arg == "span"), None):
            case None:
                return None
            case ast.List(elts=[index, first, end]):
                return syntax.read_index(index, self), self.step(first), self.step(end)
            case given:
                fail(given, "expected `span=[index, first, end]`")

    def reduce(self, call: ast.Call) -> int:
        syntax.only_keywords(call, "over", "lanes", "into", "onto", "where", "pairs", "span")
        extents = keyword(call, "over", Shape)
        self.update(extents_of("k", extents))
        if len(call.args) != (2 if called(call) == "dot" else 1):
            fail(call, "dot takes two operands, and other reductions take one")
        reduction: Any = "sum" if called(call) == "dot" else PLAIN.read(cast(Any, Reduction), call.func)
        operands = tuple(map(self.step, call.args))
        pairs = keyword(call, "pairs", bool, False)
        dtype = DType.F32 if pairs else self.builder.steps[operands[0]].dtype
        steps = {given.arg: self.step(given.value) for given in call.keywords if given.arg in ("into", "onto")}
        lanes = keyword(call, "lanes", int, 1)
        sides = syntax.read_limit(call)
        limit = (syntax.read_index(sides[0], self), self.step(sides[1])) if sides else None
        into, onto = steps.get("into"), steps.get("onto")
        return self.builder.add(
            Reduce(dtype, reduction, operands, extents, lanes, into, onto, limit, pairs, self.span(call))
        )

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
        entries.append(Entry(text.name, text.inputs, stages, text.outputs, text.updates, checks))
    return Affine(weights, tuple(entries))
