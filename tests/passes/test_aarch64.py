"""NEON code, run under qemu from a C program that knows only the frame."""

import numpy as np
import pytest

import ocannlc as oc
from ocannlc.formats.host import architecture
from ocannlc.formats.objects import WORDS_PER_LINE, Frame
from ocannlc.harness import pipeline
from tests.programs import random_model
from tests.support import shell, stages, tool, write

HOST = """
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
int64_t step_0(uint64_t *frame, int64_t first, int64_t last);

int main(int count, char **names) {
    static uint64_t frame[FRAME_WORDS] = {[THREADS] = 1}, buffers[64];
    long sizes[64];
    for (int n = 1; n < count; n++) {
        FILE *file = fopen(names[n], "rb");
        buffers[n] = (uint64_t)calloc(1, 1 << 24);
        sizes[n] = fread((void *)buffers[n], 1, 1 << 24, file);
    }
    frame[WEIGHTS] = buffers[1];
    frame[PORTS] = (uint64_t)&buffers[2];
    frame[CONSTANTS] = (uint64_t)malloc(1 << 24);
    frame[ARENA] = (uint64_t)malloc(1 << 24);
    frame[SCRATCH] = (uint64_t)malloc(1 << 24);
    int64_t status = step_0(frame, 0, INT64_MAX);
    for (int n = 2; n < count; n++) fwrite((void *)buffers[n], 1, sizes[n], fopen(names[n], "wb"));
    return status;
}
"""


@pytest.mark.parametrize("seed", range(500, 510))
def test_neon_gives_the_hosts_bits_under_the_reproducible_order(seed, tmp_path):
    emulated = architecture() != "aarch64"
    compiler, runner = (tool("aarch64-linux-gnu-gcc"), tool("qemu-aarch64")) if emulated else (tool("cc"), "")
    model, inputs = random_model(seed)
    units, settings = stages(model, cpu_target="aarch64", numerics_reorder=False, threads=4)
    unit = pipeline.codegen(units[-1], settings)
    wanted = oc.compile(model, profile="reproducible")(**inputs)
    arrays = [unit.weights, *inputs.values(), *map(np.zeros_like, wanted.values())]
    for number, array in enumerate(arrays):
        (tmp_path / f"{number}.bin").write_bytes(array.tobytes())
    for number, code in enumerate(unit.program.code):
        (tmp_path / f"{number}.o").write_bytes(code)
    words = " ".join(f"-D{word.name}={word.value}" for word in Frame)
    shell(f"{compiler} -static {words} -DFRAME_WORDS={Frame.SEATS + WORDS_PER_LINE} {write('host.c', HOST)} *.o -lm")
    shell(f"{runner} ./a.out {' '.join(f'{number}.bin' for number in range(len(arrays)))}")
    for number, values in enumerate(wanted.values(), len(arrays) - len(wanted)):
        np.testing.assert_array_equal(np.fromfile(f"{number}.bin", np.float32), values.ravel())
