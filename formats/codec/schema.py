"""What IR files call each record and its fields, in binary and in text. The classes' own names never reach a file.

Each line is a record's tag, and then its fields in the order in which they are stored.

- To rename a class or a field in the code, write `name_in_files=name_in_code` here. Files do not change.
- A new field goes last, and has a default, which is what older files then give it.
- Any other change needs a new `FORMAT_VERSION`, and a step in `migration`.
"""

from functools import cache
from typing import NamedTuple

FORMAT_VERSION = 2

# By the module that defines them, within `formats`.
RECORDS = {
    "config.settings": ("Setting: key value rank source used_by",),
    "ir.affine": (
        "Affine: weights entries",
        "Entry: name inputs stages outputs updates checks role",
        "Stage: name shape body",
        "Const: dtype value",
        "Load: dtype tensor index",
        "IndexValue: index dtype",
        "Within: index extent dtype",
        "Position: operand extent dtype",
        "Apply: dtype function operands",
        "Reduce: dtype reduction term extents lanes limit span",
        "Limit: index bound",
        "Span: index first end",
        "Dot: dtype operands extents lanes limit span pairs",
        "Scatter: dtype reduction term extents into onto",
        "Check: tensor message",
    ),
    "ir.data": (
        "Inline: cells",
        "Stored: path offset digest",
        "Filled: value",
        "Drawn: distribution scale centre per_fan_in key",
    ),
    "ir.gpu": (
        "Blocking: across down width depth buffers instruction swizzled",
        "Gpu: backend arch warp most_threads shared_bytes has_f64",
        "Launch: symbol blocks threads shared_bytes arguments",
    ),
    "ir.graph": (
        "Graph: nodes outputs updates",
        "Node: name dtype operation origin",
        "Input: name batch input output explicit",
        "Param: name data input output trainable explicit given_shape storage",
        "Literal: cells shape",
        "Iota: size explicit",
        "Contract: shape operands over reduction result",
        "Read: tensor subscripts",
        "Gather: shape table indices extent wrap",
        "Scatter: shape base values indices over reduction",
        "Reshape: source shape rank",
        "Concat: shape operands axis",
        "Require: shape source condition message",
        "Caveat: shape source occasion message",
        "Random: like stream step",
        "Pointwise: function operands",
        "Compose: left right",
        "Transpose: source",
        "Stretch: source",
        "Einsum: spec operands call dims along limit",
        "Origin: place code",
    ),
    "ir.index": (
        "Index: terms offset",
        "Axis: name extent",
        "Quotient: of by",
        "Remainder: of by",
    ),
    "ir.layout": ("Layout: order down across width margins multiple",),
    "ir.objects": (
        "Object: source plans placements weight_bytes code system target threads search compute",
        "Plan: kernels arena_bytes scratch_bytes constant_bytes checks kept launches",
        "Kept: name kernel dtype shape space place target",
        "Placement: offset layout",
    ),
    "ir.program": (
        "Update: weight tensor",
        "Weight: name tensor dtype shape rows data trainable storage given_as scale",
        "Port: name tensor dtype shape rows",
    ),
    "ir.rows": ("Dim: size basis",),
    "ir.scheduled": (
        "Scheduled: weights layouts entries target threads search",
        "Entry: name inputs kernels outputs updates checks role",
        "Kernel: name grid nests setup cycles threads",
        "Nest: stage bound tiling storage inlined blocking",
        "Tiling: across vectors down rows rows_outside unroll rolled prefetch run conditional",
        "Storage: space layout offset over",
        "Search: chosen_by space expanded scored fathomed refuted timed cost seconds",
        "KernelInfo: name stages instructions tasks flops setup cycles bytes weight_bytes origins weights",
    ),
    "ir.shaped": (
        "Shaped: weights entries",
        "Entry: name inputs nodes outputs updates role",
        "Node: name dtype shape operation",
        "Constant: value",
        "Iota:",
        "Random: key step",
        "Pointwise: function operands",
        "Access: tensor index",
        "Contract: loops result operands reduction combine limit",
        "Limit: index tensor",
        "Gather: table indices extent wrap origin",
        "Scatter: base loops values indices reduction wrap origin",
        "Require: source condition message",
        "Caveat: source occasion message",
        "Reshape: source",
        "Concat: operands axis",
    ),
    "ir.sizes": (
        "Named: name",
        "Extent: tensor axis",
        "Captured: tensor label",
        "Loop: name",
        "Calc: function operands",
    ),
    "targets.machine": ("Cpu: architecture features tune vector_bytes registers has_fma l1_bytes l2_bytes",),
    "ir.text.scheduled": (
        "Target: machine threads search",
        "Packed: tensor layout",
    ),
}


class StoredForm(NamedTuple):
    tag: str
    # For each field in order, its name in files and its name in the code.
    fields: dict[str, str]


def _both_names(text: str) -> tuple[str, str]:
    in_files, _, in_code = text.partition("=")
    return in_files, in_code or in_files


@cache
def stored_form(cls: type) -> StoredForm:
    for line in RECORDS.get(cls.__module__.removeprefix("ocannlc.formats."), ()):
        names, _, fields = line.partition(":")
        tag, class_name = _both_names(names)
        form = StoredForm(tag, dict(map(_both_names, fields.split())))
        if class_name == cls.__name__ and set(form.fields.values()) == set(vars(cls)["__match_args__"]):
            return form
    raise TypeError(f"formats/codec/schema.py has no line for {cls.__name__} that lists all its fields")
