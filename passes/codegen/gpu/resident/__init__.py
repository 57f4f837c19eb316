"""The code of a resident kernel, in which every stage is a few variables of each thread."""

from ocannlc.formats.ir.scheduled import Kernel
from ocannlc.passes.codegen.gpu.functions import GpuPrinter
from ocannlc.passes.codegen.gpu.resident.loops import ResidentLoop
from ocannlc.passes.codegen.gpu.resident.nests import BodyOf, ResidentNests
from ocannlc.passes.common.running_peak import passes_of


def write_resident_task(out: GpuPrinter, kernel: Kernel, body_of: BodyOf) -> None:
    nests = ResidentNests(out, kernel, body_of)
    for each in passes_of(kernel):
        if each.nests[0].turn:
            with out.own_shared():
                ResidentLoop(nests, each).write()
        else:
            nests.compute(each.nests[0])
