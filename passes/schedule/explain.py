"""A schedule in a few lines, for `--explain`."""

from collections.abc import Iterator

from ocannlc.formats.scheduled import Nest, Scheduled


def _nest(nest: Nest) -> str:
    stage, tiling = nest.stage, nest.tiling
    parts = [f"{stage.name}: {stage.type} in {nest.storage.space}"]
    if stage.reduce:
        parts.append(
            f"{'dot' if len(stage.reduce.operands) == 2 else stage.reduce.reduction} over {list(stage.reduce.extents)}"
        )
    parts.append(f"{tiling.vectors} vectors across {' '.join(tiling.across)}" if tiling.across else "scalar")
    parts += [f"{tiling.rows} rows down {' '.join(tiling.down)}"] if tiling.down else []
    parts += [f"in panels of {nest.storage.layout.width}"] if nest.storage.layout.width else []
    parts += [f"{len(nest.inlined)} inlined"] if nest.inlined else []
    return ", ".join(parts)


def explanation(program: Scheduled) -> Iterator[str]:
    search = program.search
    yield (
        f"for {program.cpu.tune} on {program.threads} threads: {search.scored} candidates scored, "
        f"{search.refuted} refuted, {search.timed} timed; about {search.cost} cycles"
    )
    for entry in program.entries:
        arena, scratch = entry.bytes_in("arena"), entry.bytes_in("scratch")
        yield f"{entry.name}: an arena of {arena} bytes, and {scratch} for each thread"
        for kernel in entry.kernels:
            grid = " x ".join(f"{extent} by {tile}" for extent, tile in kernel.grid)
            tasks = f"{kernel.tasks} tasks, {grid}" if grid else "one task"
            yield f"  {kernel.name}: {'setup, ' * kernel.setup}{tasks}"
            yield from (f"    {_nest(nest)}" for nest in kernel.nests)
