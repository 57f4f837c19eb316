"""The code of a resident kernel, in which every stage is a few variables of each thread."""

from ocannlc.formats.ir.scheduled import Kernel
from ocannlc.passes.codegen.gpu.functions import GpuPrinter
from ocannlc.passes.codegen.gpu.resident.loops import ResidentLoop
from ocannlc.passes.codegen.gpu.resident.nests import BodyOf, ResidentNests


def write_resident_task(out: GpuPrinter, kernel: Kernel, body_of: BodyOf) -> None:
    nests = ResidentNests(out, kernel, body_of)
    for loop in kernel.loops():
        if loop[0].turn:
            with out.own_shared():
                ResidentLoop(nests, loop).write()
        else:
            nests.compute(loop[0])
