"""From the `cpu.target` setting to a machine description."""

import re
import subprocess
import sys
from dataclasses import replace
from functools import cache

from ocannlc.formats.errors import ConfigError
from ocannlc.formats.targets.host import host_cpu
from ocannlc.formats.targets.machine import LEVELS, Cpu

# In a process of its own, because LLVM aborts on a processor that it does not know.
_PROBE = """
import sys
from llvmlite import binding as llvm
llvm.initialize_all_targets(); llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(sys.argv[1] + "-unknown-linux-gnu").create_target_machine(cpu=sys.argv[2])
print(machine.emit_assembly(llvm.parse_assembly('''
define void @probe(ptr %p, ptr %q, ptr %r, ptr %s) "prefer-vector-width"="512" "min-legal-vector-width"="512" {
  %bytes = load <64 x i8>, ptr %p
  %doubled = add <64 x i8> %bytes, %bytes
  store <64 x i8> %doubled, ptr %p
  %words = load <2 x i64>, ptr %q
  %signs = icmp sgt <2 x i64> %words, splat (i64 3)
  %masks = sext <2 x i1> %signs to <2 x i64>
  store <2 x i64> %masks, ptr %q
  %halves = load <8 x half>, ptr %r
  %sums = fadd <8 x half> %halves, %halves
  store <8 x half> %sums, ptr %r
  %floats = load <16 x float>, ptr %s
  %rounded = fptrunc <16 x float> %floats to <16 x bfloat>
  store <16 x bfloat> %rounded, ptr %s
  ret void
}
define i32 @signed(<16 x i8> %a, <16 x i8> %b) {
  %left = sext <16 x i8> %a to <16 x i32>
  %right = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %left, %right
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
define i32 @unsigned_by_signed(<16 x i8> %a, <16 x i8> %b) {
  %left = zext <16 x i8> %a to <16 x i32>
  %right = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %left, %right
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}''')))
"""

# level: what its assembly of the probe holds
_SIGNS = {"x86-64-v4": r"vpaddb.*zmm", "x86-64-v3": r"vpaddb.*ymm", "x86-64-v2": r"pcmpgtq", "aarch64": r"\.16b"}
_EXTENSION_SIGNS = {
    "avx512bf16": r"vcvtneps2bf16.*, %ymm",
    "avx512fp16": r"vaddph",
    "fullfp16": r"fadd\s+v\d+\.8h",
    "avx512vnni": r"vpdpbusd",
    "avxvnni": r"\{vex\}\s+vpdpbusd",
    "i8mm": r"\busdot",
    "dotprod": r"\bsdot",
}


@cache
def _named_processor(name: str) -> Cpu | None:
    """The highest level that LLVM's processor of this name reaches, with its extensions, and tuned for it."""
    for architecture in dict.fromkeys(level.architecture for level in LEVELS.values()):
        probe = subprocess.run([sys.executable, "-c", _PROBE, architecture, name], capture_output=True, text=True)
        if probe.returncode == 0 and "not a recognized processor" not in probe.stderr:
            found = (level for level, sign in _SIGNS.items() if re.search(sign, probe.stdout))
            extensions = [feature for feature, sign in _EXTENSION_SIGNS.items() if re.search(sign, probe.stdout)]
            return next((replace(LEVELS[level].with_extensions(extensions), tune=name) for level in found), None)
    return None


def describe_target(name: str) -> Cpu:
    if name == "host":
        return host_cpu()
    cpu = LEVELS.get(name) or (_named_processor(name) if re.fullmatch(r"[a-z][a-z0-9.-]{1,40}", name) else None)
    if cpu is None:
        raise ConfigError(
            f"cpu.target: {name!r} is not a processor of x86-64-v2 or later, or of AArch64; "
            f"choose host, aarch64, or from the most portable x86-64-v2 up to x86-64-v4"
        )
    return cpu
