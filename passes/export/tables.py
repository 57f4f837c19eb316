"""The C that describes one object to the library's runtime. `library/internal.h` declares its records."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, starmap
from math import prod

from ocannlc.formats.config.keys import MAX_THREADS
from ocannlc.formats.errors import InputError
from ocannlc.formats.ir import program
from ocannlc.formats.ir.calls import accepted, decided_in, example_sizes, joined, specialised, symbols_for
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.indexing.layout import Layout, row_major
from ocannlc.formats.ir.indexing.symbolic import is_free, is_plural
from ocannlc.formats.ir.objects import (
    NOT_GRANTED,
    WORDS_PER_LINE,
    WORKING,
    Frame,
    Object,
    Placement,
    Plan,
    Seat,
    Variable,
)
from ocannlc.formats.ir.program import AnyEntry, Port, Role, Shape, Weight, without_blocks
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import ALIGNMENT, aligned
from ocannlc.formats.ir.verifiers.legality import MAX_TASKS
from ocannlc.formats.tensors import checkpoints, safetensors
from ocannlc.passes.export import weights_file
from ocannlc.passes.export.c_text import array, record, string, utf8
from ocannlc.passes.export.folder import MARK, library_mark
from ocannlc.passes.export.formulas import Formulas


def constants() -> str:
    values: dict[str, int | str] = {
        **{f"FRAME_{word.name}": word.value for word in Frame},
        **{f"SEAT_{word.name}": word.value for word in Seat},
        **{f"VARIABLE_{word.name}": word.value for word in Variable},
        "VARIABLE_WORDS": len(Variable),
        "WORKING_VARIABLE": WORKING,
        "NOT_GRANTED": NOT_GRANTED,
        "WORDS_PER_LINE": WORDS_PER_LINE,
        "ALIGNMENT": ALIGNMENT,
        "MAX_RANK": program.MAX_RANK,
        "MAX_TASKS": MAX_TASKS,
        "MAX_THREADS": MAX_THREADS,
        "MARK": MARK,
        "WEIGHTS_VERSION": weights_file.VERSION,
        "WEIGHTS_HEADER_BYTES": weights_file.HEADER_BYTES,
        "TRAINING_PREFIX": program.TRAINING_PREFIX,
        "STEP": program.STEP,
        "TOTAL_STEPS": program.TOTAL_STEPS,
        "SUMMED_LOSS_WEIGHT": program.GRADIENT_SUMS + program.LOSS_WEIGHT,
        "METADATA": safetensors.METADATA,
        "CHECKSUM_PREFIX": safetensors.CHECKSUM_PREFIX,
        "CHECKPOINT_VERSION_KEY": checkpoints.VERSION_KEY,
        "CHECKPOINT_VERSION": str(checkpoints.CHECKPOINT_VERSION),
    }
    return "".join(f"#define {name} {string(v) if isinstance(v, str) else v}\n" for name, v in values.items())


def _type(dtype: DType) -> str:
    return f"MODEL_TYPE_{dtype.name}"


def _tensor(name: str, dtype: DType, shape: Shape) -> str:
    cells, extents = 0 if is_free(*shape) else prod(shape), (-1 if is_free(size) else size for size in shape)
    return record(string(name), _type(dtype), len(shape), array("int64_t", extents), cells, cells * dtype.size)


def _ports(ports: Sequence[Port]) -> str:
    return array("model_tensor", (_tensor(port.name, port.dtype, port.shape) for port in ports))


def _check(offset: str, message: str) -> str:
    before, has_value, after = message.partition("{}")
    return record(offset, string(before), string(after) if has_value else "NULL")


def _example_shapes(entry: AnyEntry) -> str:
    try:
        inputs = specialised(entry.inputs, example_sizes(entry))
    except InputError:
        return "NULL"
    return array("int64_t const *", (array("int64_t", port.shape) for port in inputs))


def _plan(number: int, entry: AnyEntry, plan: Plan, constants_offset: int) -> str:
    formulas = Formulas(entry)
    ports = len(entry.inputs), len(entry.outputs), _ports(entry.inputs), _ports(entry.outputs)
    free_tasks = dict.fromkeys(kernel.tasks for kernel in plan.kernels if is_free(kernel.tasks))
    traits = _example_shapes(entry), bool(decided_in(entry.outputs))
    fields = {
        "described": record(string(entry.name), entry.role is Role.EVALUATION, *ports, *traits),
        "accepted": string(accepted(entry)),
        "step": f"step_{number}",
        "setup_kernels": sum(kernel.setup for kernel in plan.kernels),
        "kernels": len(plan.kernels),
        "constants_offset": constants_offset,
        "checks": array("struct check", (_check(formulas.of(offset), text) for offset, text in plan.checks)),
        "demands": formulas.demands(),
        "output_shapes": formulas.shapes(entry.outputs),
        "arena_bytes": formulas.of(plan.arena_bytes),
        "scratch_bytes": formulas.of(plan.scratch_bytes),
        "free_task_count": len(free_tasks),
        "free_tasks": array("struct formula", map(formulas.of, free_tasks)),
        "variable_count": plan.variables,
        "variable_bytes": array("struct formula", map(formulas.largest, plan.variable_bytes or [()] * plan.variables)),
        "block_scratch": formulas.largest(plan.block_scratch),
    }
    return record(*(f"\n.{name} = {value}" for name, value in fields.items()))


def _joint_demands(entries: Sequence[AnyEntry], role: Role) -> str:
    whole = joined([entry for entry in entries if entry.role is role])
    return f"&(const struct demands){Formulas(whole).demands()}" if whole else "NULL"


def _strides(axes: Sequence[int], shape: Shape, unit: int) -> dict[int, int]:
    return {axis: unit * prod(shape[inner] for inner in axes[n + 1 :]) for n, axis in enumerate(axes)}


def _arrangement(layout: Layout, shape: Shape) -> tuple[str, int, int, bool]:
    """A weight's axes, the width and the cells of a panel, and whether it is simply in row-major order."""
    inner = layout.physical_shape(shape)[len(layout.order) :]
    strides = _strides(layout.order, shape, prod(inner)) | _strides(layout.down, shape, layout.width)
    columns = _strides(layout.across, shape, 1)
    axes = (record(strides.get(axis, 0), columns.get(axis, 0)) for axis in range(len(shape)))
    return array("struct axis", axes), layout.width, prod(inner[1:]), layout == row_major(len(shape))


def _described_type(weight: Weight) -> DType:
    return DType.F32 if weight.scale else weight.dtype


def _weight(name: str, weight: Weight, places: Mapping[Ref, Placement], is_updated: bool) -> str:
    place, described = places[weight.tensor], _tensor(name, _described_type(weight), weight.shape)
    scale = (True, places[weight.scale].offset) if weight.scale else (False, 0)
    arrangement = _arrangement(place.layout, weight.shape)
    return record(described, _type(weight.dtype), place.offset, *arrangement, is_updated, *scale)


def _type_row(code: str, dtype: DType) -> str:
    return f"[{_type(dtype)}] = {record(string(code), dtype.size, *dtype.encoding[1:] if dtype.is_narrow else ())}"


def source(made: Object, library: str, stored: weights_file.WeightsFile, threads: int) -> str:
    every: Sequence[AnyEntry] = made.source.entries
    entries, plans, weights = without_blocks(every), made.plans, made.source.weights
    places = dict(zip((weight.tensor for weight in weights), made.placements, strict=True))
    updated = {update.weight for entry in every for update in entry.updates}
    # The library cannot quantize, so integer weights stay as they were compiled.
    named = sorted(((w.name, w) for w in weights if w.name and not w.grouping), key=lambda pair: utf8(pair[0]))
    *offsets, constant_bytes = accumulate((aligned(plan.constant_bytes) for plan in plans), initial=0)
    fields = {
        "features": array("char const *", map(string, made.cpu.features)),
        "plan_count": len(plans),
        "plans": array("struct plan", map(_plan, range(len(plans)), entries, plans, offsets)),
        "weight_count": len(named),
        "weights": array("struct weight", (_weight(name, w, places, w.tensor in updated) for name, w in named)),
        "most_ports": max(len(entry.inputs) + len(entry.outputs) for entry in entries),
        "most_sizes": max(len(symbols_for(entry)) for entry in entries),
        "most_variables": max(plan.variables for plan in plans),
        "joint_demands": record(*(_joint_demands(entries, role) for role in (Role.CALL, Role.EVALUATION))),
        "weight_bytes": stored.size,
        "largest_weight_bytes": max((prod(w.shape) * _described_type(w).size for _, w in named), default=0),
        "constant_bytes": constant_bytes,
        "identity": hex(stored.identity),
        "checksum": hex(stored.checksum),
        "default_threads": threads,
        "is_parallel": int(any(is_plural(kernel.tasks) for plan in plans for kernel in plan.kernels)),
        "has_state": int(bool(updated)),
    }
    lines = [
        '#include "internal.h"',
        f"__attribute__((used)) static const char mark[] = {string(library_mark(library))};",
        *(f"int64_t step_{number}(uint64_t *, int64_t, int64_t);" for number in range(len(plans))),
        f"const struct type types[] = {record(*starmap(_type_row, safetensors.TYPES.items()))};",
        *("const struct program program = {", *(f".{name} = {value}," for name, value in fields.items()), "};\n"),
    ]
    return "\n".join(lines)
