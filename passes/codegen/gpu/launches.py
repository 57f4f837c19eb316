"""A launch's function: its parameters, its shared memory, and the range of blocks that each of its kernels has."""

from collections.abc import Iterator, Sequence
from typing import Literal

from ocannlc.formats.errors import UnsupportedError
from ocannlc.formats.ir.data import digest
from ocannlc.formats.ir.gpu import Gpu, Launch
from ocannlc.formats.ir.refs import Ref
from ocannlc.formats.ir.scheduled import Entry, Kernel
from ocannlc.formats.ir.verifiers.gpu_legality import has_barriers
from ocannlc.passes.codegen.common.jobs import EntryTensors
from ocannlc.passes.codegen.gpu import ptx
from ocannlc.passes.codegen.gpu.kernels import KernelWriter
from ocannlc.passes.common.staging import generation

Place = tuple[Literal["weight", "constant", "arena", "port"], int]

_MOST_BLOCKS = (1 << 31) - 1
_NAME = "KERNEL"
_FIRST_TO_OVERLAP = 90


class LaunchWriter:
    def __init__(
        self, gpu: Gpu, definitions: dict[str, str], entry: Entry, known: EntryTensors, kernels: Sequence[Kernel]
    ) -> None:
        self.known, self.name, self.threads = known, kernels[0].name, max(kernel.threads for kernel in kernels)
        self.tensors: list[Ref] = []
        self.written_by_calls = {known.updated.get(n.stage.name, n.stage.name) for k, n in entry.nests() if not k.setup}
        self.overlaps = gpu.backend == "cuda" and generation(gpu) >= _FIRST_TO_OVERLAP
        writers = [KernelWriter(gpu, definitions, entry, known, kernel, self.tensors) for kernel in kernels]
        # Each kernel that has something to compute, with its own number of blocks.
        self.parts = [(writer, blocks) for writer in writers if (blocks := writer.body())]
        self.out, self.outputs = writers[0].out, {name for writer in writers for name in writer.outputs}

    def _blocks(self, writer: KernelWriter, blocks: int) -> int:
        """Smaller blocks share one of the launch's, unless they have barriers."""
        if has_barriers(writer.kernel, writer.out.gpu):
            return blocks
        return -(-blocks * writer.out.threads // self.threads)

    def _code(self) -> Iterator[str]:
        dialect, start = self.out.dialect, 0
        if len(self.parts) == 1 and self.parts[0][0].out.threads == self.threads:
            yield f"  const i32 tid = (i32){dialect.thread}, bid = (i32){dialect.block};"
            yield from self.parts[0][0].out.finish()
            return
        yield f"  const i32 in_block = (i32){dialect.thread}, in_launch = (i32){dialect.block};"
        for writer, blocks in self.parts:
            own, end = writer.out.threads, start + self._blocks(writer, blocks)
            place = f"(in_launch - {start}) * {self.threads // own} + in_block / {own}"
            yield f"  {'else ' if start else ''}if (in_launch < {end}) {{"
            if own == self.threads or has_barriers(writer.kernel, writer.out.gpu):
                yield f"    const i32 tid = in_block, bid = in_launch - {start};"
                if own < self.threads:
                    yield f"    if (tid >= {own}) return;"
            else:
                yield from (
                    f"    const i32 tid = in_block % {own}, bid = {place};",
                    f"    if (bid >= {blocks}) return;",
                )
            yield from (*(f"  {line}" for line in writer.out.finish()), "  }")
            start = end

    def signature(self) -> tuple[tuple[Place, ...], list[str], list[str]]:
        """The launch's arguments, the parameters, and the declarations that make the tensors' pointers of them."""
        dialect, places = self.out.dialect, [self.known.places[tensor] for tensor in self.tensors]
        cells = {tensor: self.out.cell_type(self.known.slots[tensor].dtype) for tensor in self.tensors}
        kinds = [cell if tensor in self.outputs else f"const {cell}" for tensor, cell in cells.items()]
        # Threads of a block read what others wrote, which a compiler may reorder if it is promised no other pointer.
        fused = (nest for writer, _ in self.parts if len(writer.nests) > 1 for nest in writer.nests)
        reread = {load.tensor for nest in fused for load in nest.stage.loads}
        changing = reread & self.outputs
        if self.overlaps:
            # So may it move a load above the wait for the launch that writes the tensor.
            changing |= {tensor for tensor in self.tensors if tensor in self.written_by_calls}
        restricts = ["" if tensor in changing else f"{dialect.restrict} " for tensor in self.tensors]
        given = [{"name": f"t{n}", "type": kind, "restrict": restricts[n]} for n, kind in enumerate(kinds)]
        derived = []
        if len(places) > dialect.most_parameters:
            parts = [((space, at), 0) if space == "port" else ((space, 0), at) for space, at in places]
            places = list(dict.fromkeys(base for base, _ in parts))
            given = [{"name": f"s{n}", "type": "u8", "restrict": ""} for n in range(len(places))]
            for n, (kind, (base, offset)) in enumerate(zip(kinds, parts, strict=True)):
                pointer = f"{dialect.global_space}{kind}*"
                derived.append(f"{pointer} const t{n} = ({pointer})(s{places.index(base)} + {offset});")
        parameters = [dialect.parameter.format(number=n, **fields) for n, fields in enumerate(given)]
        return tuple(places), parameters, [*(dialect.pointer.format(**f) for f in given if dialect.pointer), *derived]

    def written(self) -> tuple[str, Launch]:
        gpu, dialect, blocks = self.out.gpu, self.out.dialect, sum(self._blocks(*part) for part in self.parts)
        if not blocks:
            return "", Launch("", 0, self.threads, 0, ())
        arguments, parameters, pointers = self.signature()
        shared_bytes = max(writer.out.shared_bytes for writer, _ in self.parts)
        for what, needed, most in (
            ("blocks", blocks, min(_MOST_BLOCKS, dialect.most_threads_in_all // self.threads)),
            ("bytes of shared memory", shared_bytes, gpu.shared_bytes),
            ("buffers", len(arguments), dialect.most_parameters),
        ):
            if needed > most:
                limit = f"{gpu.backend} allows {most} here"
                raise UnsupportedError(f"the kernel {self.name} needs {needed} {what}, and {limit}")
        supplied = shared_bytes if shared_bytes > dialect.most_declared_bytes else 0
        shared = dialect.supplied_array if supplied else dialect.shared_array.format(bytes=shared_bytes)
        start = [
            *([shared] if shared_bytes else []),
            *pointers,
            *([ptx.AFTER_THE_LAST_LAUNCH] if self.overlaps else ()),
        ]
        head = dialect.kernel.format(name=_NAME, threads=self.threads, parameters=", ".join(parameters))
        text = "\n".join([f"{head} {{", *(f"  {line}" for line in start), *self._code(), "}"])
        symbol = f"kernel_{digest(text.encode())[:16]}"
        launch = Launch(symbol, blocks, self.threads, supplied, arguments, self.overlaps)
        return text.replace(_NAME, symbol, 1), launch
