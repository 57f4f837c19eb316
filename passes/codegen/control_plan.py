"""The plan of an entry with control. Its blocks have none of their own, because no host calls them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ocannlc.formats.ir.calls import decided_in, specialised
from ocannlc.formats.ir.control import statements as control
from ocannlc.formats.ir.control.needs import sorting_bytes, transient_bytes, usual_trips, variable_bytes
from ocannlc.formats.ir.control.statements import Statement
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.layout import row_major
from ocannlc.formats.ir.indexing.symbolic import Count, is_plural, typical
from ocannlc.formats.ir.objects import WORKING, Kept, Placement, Plan
from ocannlc.formats.ir.origins import Origins, places_of
from ocannlc.formats.ir.refs import Namer, Ref
from ocannlc.formats.ir.scheduled import KernelInfo, Scheduled
from ocannlc.passes.codegen.cpu.control import ControlWriter
from ocannlc.passes.codegen.kept import kept_by
from ocannlc.passes.common.describe import describe_kernels

Described = Mapping[str, Sequence[KernelInfo]]
"""Each block's kernels."""


def _in_call(statements: Sequence[Statement], described: Described, times: Count) -> Iterator[tuple[KernelInfo, Count]]:
    """Each kernel, and how often it runs. Of a branch, only the body with more to do counts."""
    for statement in statements:
        match statement:
            case control.Run(block):
                yield from ((kernel, times) for kernel in described[block] if not kernel.setup)
            case control.While(_, body):
                yield from _in_call(body, described, times * usual_trips(statement))
            case control.If(_, then, otherwise):
                sides = (list(_in_call(side, described, times)) for side in (then, otherwise))
                yield from max(sides, key=lambda side: sum(kernel.cycles * typical(n) for kernel, n in side))


def _depends_on_data(statement: Statement) -> bool:
    if isinstance(statement, control.While):
        scans = any(isinstance(each, control.Row) for each in statement.body)
        return bool(statement.condition) or (isinstance(statement.count, Ref) and not scans)
    return isinstance(statement, control.If)


def _as_one(statement: control.While | control.If | control.Sort, described: Described, origins: Origins) -> KernelInfo:
    name = {control.While: "loop", control.If: "branch", control.Sort: "sort"}[type(statement)]
    tensor = statement.condition if isinstance(statement, control.If) else control.written_by(statement)[0]
    counted, inner = list(_in_call([statement], described, 1)), control.all_of([statement])
    kernels = [kernel for each in inner if isinstance(each, control.Run) for kernel in described[each.block]]
    is_parallel = isinstance(statement, control.Sort) or any(is_plural(kernel.tasks) for kernel in kernels)
    return KernelInfo(
        f"{tensor}_{name}",
        stages=(str(tensor),),
        instructions=", ".join(dict.fromkeys([name, *(kernel.instructions for kernel, _ in counted if kernel.flops)])),
        tasks=max([1 + is_parallel, *(typical(kernel.tasks) for kernel, _ in counted)]),
        flops=sum(kernel.flops * times for kernel, times in counted),
        cycles=min(sum(kernel.cycles * typical(times) for kernel, times in counted), 1 << 62),
        bytes=sum(kernel.bytes for kernel, _ in counted),
        weight_bytes=sum(kernel.weight_bytes for kernel, _ in counted),
        origins=tuple(
            dict.fromkeys([*places_of([tensor], origins), *(x for kernel in kernels for x in kernel.origins)])
        ),
        weights=tuple(dict.fromkeys(weight for kernel in kernels for weight in kernel.weights)),
        depends_on_data=any(map(_depends_on_data, control.all_of([statement]))),
    )


def _at_usual_data(kernel: KernelInfo) -> KernelInfo:
    """Hosts know only the sizes that inputs give."""
    usual = specialised(kernel, {symbol.name: symbol.typical for symbol in decided_in(kernel)})
    usual = replace(usual, depends_on_data=kernel.depends_on_data or bool(decided_in(kernel)))
    return replace(usual, tasks=2) if is_plural(kernel.tasks) and not is_plural(usual.tasks) else usual


def _kept(program: Scheduled, code: ControlWriter, statement: Statement, kernel: int) -> Iterator[Kept]:
    """What an outermost statement leaves, under the names that the model's tensors have."""
    if isinstance(statement, control.Run):
        block = code.blocks[statement.block]
        first = kernel + 1 - len(block.kernels)
        yield from (replace(x, kernel=first + x.kernel, space="working") for x in kept_by(block) if x.space == "arena")
    if isinstance(statement, control.Run) and statement is code.entry.control[-1]:
        weights = {weight.tensor: weight for weight in program.weights}
        for port in block.outputs:
            yield Kept(port.tensor, kernel, port.dtype, (), "output", Placement(0, row_major(0)), port.name)
        for update, weight in ((update, weights[update.weight]) for update in block.updates):
            place = Placement(0, row_major(len(weight.shape)))
            yield Kept(update.tensor, kernel, weight.dtype, weight.shape, "weight", place, str(weight.tensor))
        return
    if isinstance(statement, control.Run):
        names = {Ref(p.name): x for p, x in zip(code.blocks[statement.block].outputs, statement.outputs, strict=True)}
    else:
        inner = control.all_of([statement])
        names = {s.target: s.target for s in inner if isinstance(s, control.Copy | control.Append | control.Sort)}
    for name, variable in names.items():
        yield Kept(name, kernel, DType.U8, (), "variable", Placement(code.variables[variable], row_major(0)))


def control_plan(program: Scheduled, number: int, origins: Origins) -> Plan:
    code = ControlWriter(program, number)
    described = {name: describe_kernels(program, block, origins) for name, block in code.blocks.items()}
    kernels = [kernel for block in described.values() for kernel in block if kernel.setup]
    kept: list[Kept] = []
    for statement in code.entry.control:
        if isinstance(statement, control.Run):
            kernels += (kernel for kernel in described[statement.block] if not kernel.setup)
        elif isinstance(statement, control.While | control.If | control.Sort):
            kernels.append(_as_one(statement, described, origins))
        kept += _kept(program, code, statement, len(kernels) - 1) if code.kernels_of(statement) else ()
    namer, blocks = Namer(), code.blocks.values()
    sizes = {code.variables[x]: found for x, found in variable_bytes(code.entry.control, code.entry, blocks).items()}
    sizes[WORKING] = [block.bytes_in("arena") for block in blocks]
    sorts = (each for each in control.all_of(code.entry.control) if isinstance(each, control.Sort))
    scratch = [*(block.bytes_in("scratch") for block in blocks), *map(sorting_bytes, sorts)]
    return Plan(
        tuple(_at_usual_data(replace(kernel, name=str(namer(kernel.name)))) for kernel in kernels),
        arena_bytes=code.arena_bytes,
        scratch_bytes=0,
        constant_bytes=code.constant_bytes,
        checks=tuple((0, message) for message in code.faults),
        kept=tuple(kept),
        usual_bytes=transient_bytes(program, code.entry, typical),
        variables=code.variable_count,
        variable_bytes=tuple(tuple(dict.fromkeys(sizes.get(n, ()))) for n in range(code.variable_count)),
        block_scratch=tuple(dict.fromkeys(scratch)),
        size_words=tuple(code.words.items()),
    )
