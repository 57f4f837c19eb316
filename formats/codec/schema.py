"""What IR files call each record and its fields, in binary and in text. The classes' own names never reach a file.

Each line has the module that defines a record, its tag, and its fields in the order in which they are stored.

- To rename a class or a field in the code, write `name_in_files=name_in_code` here. Files do not change.
- A new field goes last, and has a default, which is what older files then give it.
- Any other change needs a new `FORMAT_VERSION`, and a step in `migration`.
"""

from functools import cache
from typing import NamedTuple

FORMAT_VERSION = 2

RECORDS = (
    "settings.Setting: key value rank source used_by",
    "affine.Affine: weights entries",
    "affine.Entry: name inputs stages outputs updates checks role requirements control sizes",
    "affine.Stage: name shape body",
    "affine.Const: dtype value",
    "affine.Load: dtype tensor index",
    "affine.IndexValue: index dtype",
    "affine.Within: index extent dtype",
    "affine.Position: operand extent dtype",
    "affine.Apply: dtype function operands",
    "affine.Reduce: dtype reduction term extents lanes limit span",
    "affine.Limit: index bound",
    "affine.Span: index first end",
    "affine.Dot: dtype operands extents lanes limit span pairs quads groups",
    "affine.Groups: start scale",
    "affine.Scatter: dtype reduction term extents into onto",
    "affine.Check: tensor message",
    "bodies.Body: origin within explicit",
    "bodies.Entered: body source",
    "bodies.Carried: body initial",
    "bodies.Scanned: body source reverse",
    "bodies.Repeat: body carried count condition",
    "bodies.Final: loop carried",
    "bodies.Stacked: loop source joined",
    "bodies.Branch: condition then otherwise",
    "bodies.Chosen: branch then otherwise",
    "data.Inline: cells",
    "data.Stored: path offset digest",
    "data.Filled: value",
    "data.Drawn: distribution scale centre per_fan_in key",
    "gpu.Blocking: across down width depth buffers instruction swizzled resident rides",
    "gpu.Gpu: backend arch warp most_threads shared_bytes has_f64",
    "gpu.Launch: symbol blocks threads shared_bytes arguments overlaps",
    "graph.Graph: nodes outputs updates",
    "graph.Node: name dtype operation origin",
    "graph.Input: name batch input output explicit fixed",
    "graph.Param: name data input output trainable explicit given_shape storage kept",
    "graph.Literal: cells shape",
    "graph.Iota: size explicit",
    "graph.Contract: shape operands over reduction result",
    "graph.Read: tensor subscripts",
    "graph.Gather: shape table indices extent wrap",
    "graph.Scatter: shape base values indices over reduction",
    "graph.Reshape: source shape rank",
    "graph.Concat: shape operands axis",
    "graph.Require: shape source condition message",
    "graph.Caveat: shape source occasion message",
    "graph.Random: like stream step",
    "graph.Pointwise: function operands",
    "graph.Compose: left right",
    "graph.Transpose: source",
    "graph.Stretch: source",
    "graph.Einsum: spec operands call dims along limit",
    "graph.AsSize: source",
    "graph.Sort: shape source descending",
    "graph.Origin: place code",
    "index.Index: terms offset",
    "index.Axis: name extent",
    "index.Quotient: of by",
    "index.Remainder: of by",
    "layout.Layout: order down across width margins multiple",
    "objects.Object: source plans placements weight_bytes code system target threads search compute",
    "objects.Plan: kernels arena_bytes scratch_bytes constant_bytes checks kept launches variables "
    "variable_bytes block_scratch usual_bytes size_words",
    "objects.Kept: name kernel dtype shape space place target",
    "objects.Placement: offset layout",
    "program.Update: weight tensor",
    "program.Weight: name tensor dtype shape rows data trainable storage given_as scale grouping kept",
    "words.Grouping: part axis size",
    "program.Requirement: left right is_equation origin",
    "program.Port: name tensor dtype shape rows",
    "rows.Dim: size basis",
    "scheduled.Scheduled: weights layouts entries target threads search",
    "scheduled.Entry: name inputs kernels outputs updates checks role requirements control sizes",
    "scheduled.Kernel: name grid nests setup cycles threads beside",
    "scheduled.Nest: stage bound tiling storage inlined blocking turn",
    "scheduled.Needed: axis first end",
    "scheduled.Border: operand axis first end",
    "scheduled.Tiling: across vectors down rows rows_outside unroll rolled prefetch run conditional needed borders",
    "scheduled.Storage: space layout offset over",
    "scheduled.Search: chosen_by space expanded scored fathomed refuted timed cost seconds",
    "scheduled.KernelInfo: name stages instructions tasks flops setup cycles bytes weight_bytes origins weights "
    "depends_on_data",
    "shaped.Shaped: weights entries",
    "shaped.Entry: name inputs nodes outputs updates role requirements",
    "shaped.Node: name dtype shape operation",
    "shaped.Constant: value",
    "shaped.Iota:",
    "shaped.Random: key step",
    "shaped.Pointwise: function operands",
    "shaped.Access: tensor index",
    "shaped.Contract: loops result operands reduction combine limit",
    "shaped.Limit: index tensor",
    "shaped.Gather: table indices extent wrap origin",
    "shaped.Scatter: base loops values indices reduction wrap origin",
    "shaped.Require: source condition message",
    "shaped.Caveat: source occasion message",
    "shaped.Reshape: source",
    "shaped.Concat: operands axis",
    "shaped.Measure: source size origin",
    "shaped.Sort: source descending",
    "statements.Run: block inputs outputs",
    "statements.Bind: sizes values defines origin requirements",
    "statements.Copy: target source take",
    "statements.Append: target source",
    "statements.Row: target source rows bytes origin reverse",
    "statements.Sort: target source dtype lines length count descending",
    "statements.Loop=While: trip body count condition",
    "statements.When=If: condition then otherwise",
    "symbolic.Formula: terms",
    "symbolic.Symbol: name least most typical decided",
    "symbolic.Floor: of by",
    "symbolic.Positive: of",
    "sizes.Named: name",
    "sizes.Extent: tensor axis",
    "sizes.Captured: tensor label",
    "sizes.Cell: tensor",
    "sizes.Inner: size body",
    "sizes.Loop: name",
    "sizes.Calc: function operands",
    "machine.Cpu: architecture features tune vector_bytes registers has_fma l1_bytes l2_bytes",
)


class StoredForm(NamedTuple):
    tag: str
    # For each field in order, its name in files and its name in the code.
    fields: dict[str, str]


def _both_names(text: str) -> tuple[str, str]:
    in_files, _, in_code = text.partition("=")
    return in_files, in_code or in_files


@cache
def stored_form(cls: type) -> StoredForm:
    prefix = cls.__module__.rpartition(".")[2] + "."
    for line in (line.removeprefix(prefix) for line in RECORDS if line.startswith(prefix)):
        names, _, fields = line.partition(":")
        tag, class_name = _both_names(names)
        form = StoredForm(tag, dict(map(_both_names, fields.split())))
        if class_name == cls.__name__ and set(form.fields.values()) == set(vars(cls)["__match_args__"]):
            return form
    raise TypeError(f"formats/codec/schema.py has no line for {cls.__name__} that lists all its fields")
