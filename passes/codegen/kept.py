"""Says where an entry's stages can be read after their kernels have run, so that a check can follow a call."""

from collections.abc import Iterator

from ocannlc.formats.ir.affine import Stage
from ocannlc.formats.ir.objects import Kept, Placement
from ocannlc.formats.ir.scheduled import Entry


def _skips_cells(stage: Stage) -> bool:
    """Those that nothing needs may then hold anything, so the stage cannot be compared with the model's tensor."""
    span = stage.span
    return span is not None and all(name.is_result for name in span.index.names())


def kept_by(entry: Entry) -> Iterator[Kept]:
    targets = {port.tensor: port.name for port in entry.outputs} | {u.tensor: str(u.weight) for u in entry.updates}
    for number, launch in enumerate(entry.launches()):
        temporaries = {name for kernel in launch for name in kernel.temporaries()}
        for stage, storage in ((nest.stage, nest.storage) for kernel in launch for nest in kernel.nests):
            is_readable = stage.name not in temporaries and (stage.name in targets or not _skips_cells(stage))
            if is_readable and storage.space != "scratch":
                place, target = Placement(storage.offset, storage.layout), targets.get(stage.name, "")
                yield Kept(stage.name, number, stage.dtype, stage.shape, storage.space, place, target)
