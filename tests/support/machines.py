"""Runs a schedule for any target, whatever this machine is.

AArch64 objects run under qemu. qemu has no AVX-512, so there the generator's own LLVM IR is compiled for a processor
that can be run, with its x86 intrinsics defined from Intel's description. That tests every loop, mask and address
that the generator wrote, but not LLVM's choice of AVX-512 instructions.
"""

import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from unittest.mock import patch

import numpy as np
import pytest

from ocannlc import driver
from ocannlc.formats.ir.calls import sizes_from, specialised
from ocannlc.formats.ir.dtypes import DType
from ocannlc.formats.ir.objects import WORDS_PER_LINE, Frame
from ocannlc.formats.targets.host import architecture, features, host_cpu
from ocannlc.formats.targets.machine import LEVELS
from ocannlc.formats.tensors.weights import fetch
from ocannlc.passes.codegen.cpu.driver import Module
from ocannlc.passes.codegen.cpu.emitter import attributes
from ocannlc.passes.codegen.cpu.native import object_files
from ocannlc.passes.codegen.cpu.pool import pool_module
from tests.support import shell, tool

# It knows only the frame. Its arguments are a number of calls, and the files of weights, free sizes and ports.
HOST = """
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
int64_t step_0(uint64_t *frame, int64_t first, int64_t last);

int main(int count, char **names) {
    static uint64_t frame[FRAME_WORDS] = {[THREADS] = 1}, buffers[256];
    long sizes[256];
    for (int n = 2; n < count; n++) {
        FILE *file = fopen(names[n], "rb");
        buffers[n] = (uint64_t)calloc(1, 1 << 22);
        sizes[n] = fread((void *)buffers[n], 1, 1 << 22, file);
    }
    frame[WEIGHTS] = buffers[2];
    frame[SIZES] = buffers[3];
    frame[PORTS] = (uint64_t)&buffers[4];
    frame[CONSTANTS] = (uint64_t)malloc(1 << 24);
    frame[ARENA] = (uint64_t)malloc(1 << 24);
    frame[SCRATCH] = (uint64_t)malloc(1 << 24);
    int64_t status = 0;
    for (int call = atoi(names[1]); call > 0; call--) status |= step_0(frame, 0, INT64_MAX);
    for (int n = 2; n < count; n++) fwrite((void *)buffers[n], 1, sizes[n], fopen(names[n], "wb"));
    return status;
}
"""

# VDPBF16PS: two fused multiply-adds, of the high halves and then of the low, with subnormals in and out as zero.
# VSCALEFPS: a product with a power of two, rounded once.
PORTABLE = """
define internal FLOATS @flushed(WORDS %bits) {
  %exponent = and WORDS %bits, splat (i32 u0x7F800000)
  %tiny = icmp eq WORDS %exponent, zeroinitializer
  %sign = and WORDS %bits, splat (i32 u0x80000000)
  %kept = select <16 x i1> %tiny, WORDS %sign, WORDS %bits
  %value = bitcast WORDS %kept to FLOATS
  ret FLOATS %value
}
define internal FLOATS @accumulated(FLOATS %total, WORDS %a, WORDS %b) {
  %a.high = and WORDS %a, splat (i32 u0xFFFF0000)
  %b.high = and WORDS %b, splat (i32 u0xFFFF0000)
  %total.bits = bitcast FLOATS %total to WORDS
  %x = call FLOATS @flushed(WORDS %a.high)
  %y = call FLOATS @flushed(WORDS %b.high)
  %z = call FLOATS @flushed(WORDS %total.bits)
  %sum = call FLOATS @llvm.fma.v16f32(FLOATS %x, FLOATS %y, FLOATS %z)
  %sum.bits = bitcast FLOATS %sum to WORDS
  %result = call FLOATS @flushed(WORDS %sum.bits)
  ret FLOATS %result
}
define internal FLOATS @portable.avx512bf16.dpbf16ps.512(FLOATS %total, <32 x i16> %a, <32 x i16> %b) noinline {
  %a.words = bitcast <32 x i16> %a to WORDS
  %b.words = bitcast <32 x i16> %b to WORDS
  %a.low = shl WORDS %a.words, splat (i32 16)
  %b.low = shl WORDS %b.words, splat (i32 16)
  %first = call FLOATS @accumulated(FLOATS %total, WORDS %a.words, WORDS %b.words)
  %second = call FLOATS @accumulated(FLOATS %first, WORDS %a.low, WORDS %b.low)
  ret FLOATS %second
}
define internal FLOATS @portable.avx512.mask.scalef.ps.512(FLOATS %x, FLOATS %n, FLOATS %old, i16 %chosen, i32 %m) {
  %whole = call WORDS @llvm.fptosi.sat.v16i32.v16f32(FLOATS %n)
  %long = sext WORDS %whole to <16 x i64>
  %biased = add <16 x i64> %long, splat (i64 1023)
  %bits = shl <16 x i64> %biased, splat (i64 52)
  %power = bitcast <16 x i64> %bits to <16 x double>
  %wide = fpext FLOATS %x to <16 x double>
  %exact = fmul <16 x double> %wide, %power
  %result = fptrunc <16 x double> %exact to FLOATS
  %lanes = bitcast i16 %chosen to <16 x i1>
  %merged = select <16 x i1> %lanes, FLOATS %result, FLOATS %old
  ret FLOATS %merged
}
""".replace("FLOATS", "<16 x float>").replace("WORDS", "<16 x i32>")


def _portable_sums(name, lanes, cell, total):
    """Products of neighbouring cells, added to each wider one. The first operand's bytes are unsigned.

    VPMADDUBSW would saturate, which it must never come to.
    """
    parts, sums = lanes * total // cell, f"<{lanes} x i{total}>"
    narrow, wide, adds = f"<{parts} x i{cell}>", f"<{parts} x i{total}>", "vpdpbusd" in name
    lines = [
        f"define internal {sums} @portable.{name}({f'{sums} %sum0, ' * adds}{narrow} %a, {narrow} %b) noinline {{",
        f"  %x = {'zext' if cell == 8 else 'sext'} {narrow} %a to {wide}",
        f"  %y = sext {narrow} %b to {wide}",
        f"  %products = mul {wide} %x, %y",
        "" if adds else f"  %sum0 = bitcast {sums} zeroinitializer to {sums}",
    ]
    for n in range(count := total // cell):
        picked = ", ".join(f"i32 {lane * count + n}" for lane in range(lanes))
        lines.append(f"  %part{n} = shufflevector {wide} %products, {wide} poison, <{lanes} x i32> <{picked}>")
        lines.append(f"  %sum{n + 1} = add {sums} %sum{n}, %part{n}")
    return "\n".join([*lines, f"  ret {sums} %sum{count}", "}", ""])


PORTABLE += "".join(
    _portable_sums(*row)
    for row in [
        ("avx512.vpdpbusd.512", 16, 8, 32),
        ("avx512.vpdpbusd.256", 8, 8, 32),
        ("avx512.pmaddw.d.512", 16, 16, 32),
        ("avx2.pmadd.wd", 8, 16, 32),
        ("avx512.pmaddubs.w.512", 32, 8, 16),
        ("avx2.pmadd.ub.sw", 16, 8, 16),
    ]
)


def _portable_permute(name, lanes, cell, tables):
    """Each lane takes the cell that its index's low bits name. The indices are the second operand."""
    kind, words = f"<{lanes} x {cell}>", f"<{lanes} x i32>"
    every = ", ".join(f"i32 {n}" for n in range(lanes * tables))
    lines = [
        f"define internal {kind} @portable.{name}({kind} %t1, {words} %at{f', {kind} %t2' * (tables - 1)}) noinline {{",
        f"  %table = shufflevector {kind} %t1, {kind} %t{tables}, <{lanes * tables} x i32> <{every}>",
        f"  %low = and {words} %at, splat (i32 {lanes * tables - 1})",
        f"  %v0 = bitcast {kind} zeroinitializer to {kind}",
    ]
    for n in range(lanes):
        lines.append(f"  %i{n} = extractelement {words} %low, i32 {n}")
        lines.append(f"  %x{n} = extractelement <{lanes * tables} x {cell}> %table, i32 %i{n}")
        lines.append(f"  %v{n + 1} = insertelement {kind} %v{n}, {cell} %x{n}, i32 {n}")
    return "\n".join([*lines, f"  ret {kind} %v{lanes}", "}", ""])


PORTABLE += "".join(
    _portable_permute(*row)
    for row in [
        ("avx512.permvar.sf.512", 16, "float", 1),
        ("avx512.vpermi2var.d.512", 16, "i32", 2),
        ("avx2.permd", 8, "i32", 1),
    ]
)


def _portable(module, old, new):
    # A barrier names the old processor's registers.
    text = re.sub(r".*asm sideeffect.*", "", module.write().replace(attributes(old), attributes(new)))
    if "@llvm.x86." not in text:
        return text
    lines = (line for line in text.splitlines() if not (line.startswith("declare") and "@llvm.x86." in line))
    return "\n".join(lines).replace("@llvm.x86.", "@portable.").replace("x bfloat>", "x i16>") + PORTABLE


def _with_stand_in(unit, settings):
    """The object of a schedule for x86, with code for this processor or, if it has f16 arithmetic, for AArch64."""
    program = unit.program
    cpu = LEVELS["aarch64"].with_extensions(["fullfp16"]) if program.target.multiplies(DType.F16) else host_cpu()

    def compiled(modules, _, *options):
        *own, _pool = (_portable(module, program.target, cpu) for module in modules)
        # The stand-ins are functions, which LLVM has to inline.
        routines = [Module(partial(str, text), text, "all") for text in (*own, pool_module(cpu))]
        return object_files(routines, cpu, *options)

    with patch("ocannlc.passes.codegen.cpu.native.object_files", compiled):
        made = driver.codegen(unit, settings)
    return replace(made, program=replace(made.program, target=cpu))


def _can_run(cpu):
    return cpu.architecture == architecture() and features().issuperset(cpu.features)


def _under_qemu(unit, inputs, calls, cache):
    if sys.platform != "linux":
        pytest.skip("qemu-user needs Linux")
    program, folder, (entry, *_) = unit.program, Path(mkdtemp(dir=".")), unit.program.source.entries
    compiler = tool("cc" if architecture() == "aarch64" else "aarch64-linux-gnu-gcc")
    if not (host := cache / "host.o").exists():
        (folder / "host.c").write_text(HOST)
        words = " ".join(f"-D{word.name}={word.value}" for word in Frame)
        shell(f"{compiler} -c {words} -DFRAME_WORDS={Frame.SEATS + WORDS_PER_LINE} {folder}/host.c -o {host}")
    sizes = sizes_from(entry, {name: np.shape(values) for name, values in inputs.items()})
    arrays = [unit.weights, np.array([sizes[name] for name in sorted(sizes)], np.int64)]
    entry = specialised(entry, sizes)
    arrays += [np.asarray(inputs[port.name], port.dtype.numpy) for port in entry.inputs]
    arrays += [np.zeros(port.shape, port.dtype.numpy) for port in entry.outputs]
    files = [folder / f"{number}.bin" for number in range(len(arrays))]
    for file, array in zip(files, arrays, strict=True):
        file.write_bytes(array.tobytes())
    for number, code in enumerate(program.code):
        (folder / f"{number}.o").write_bytes(code)
    # The plain Armv8.0 core stops at any instruction that the object has not asked for.
    asked = {*program.target.features}
    core = "max" if {"fullfp16", "i8mm"} & asked else "neoverse-n1" if "dotprod" in asked else "cortex-a53"
    shell(f"{compiler} -static {host} {folder}/*.o -lm -o {folder}/step")
    shell(f"{tool('qemu-aarch64')} -cpu {core} {folder}/step {calls} {' '.join(map(str, files))}")
    outputs = zip(entry.outputs, files[2 + len(entry.inputs) :], strict=True)
    results = {port.name: np.fromfile(file, port.dtype.numpy).reshape(port.shape) for port, file in outputs}
    weights, placed = memoryview(files[0].read_bytes()), zip(program.source.weights, program.placements, strict=True)
    return results | {weight.name: fetch(weight, place, weights) for weight, place in placed if weight.name}


def run_scheduled(unit, settings, inputs, calls=1):
    """The outputs of the last call, and the named weights after it."""
    cpu = unit.program.target
    stands_in = cpu.architecture == "x86_64" and not _can_run(cpu)
    unit = _with_stand_in(unit, settings) if stands_in else driver.codegen(unit, settings)
    if not _can_run(unit.program.target):
        return _under_qemu(unit, inputs, calls, settings.cache)
    program = driver.runnable(unit, settings)
    return [program(**inputs) for _ in range(calls)][-1] | dict(program.weights)


def inner_loops(assembly):
    """The text of each block that jumps back to its own start."""
    blocks = re.findall(r"^(\.LBB\w+):(.*?)(?=^\.L)", assembly, re.DOTALL | re.MULTILINE)
    return [text[: jump.start()] for label, text in blocks if (jump := re.search(rf"{label}\b", text))]
