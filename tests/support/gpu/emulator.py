"""Compiles GPU source for the CPU under the headers of this folder, and launches its kernels."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from tests.support import tool

HERE = Path(__file__).parent
FLAGS = "-std=c++17 -O0 -w -fPIC -ffp-contract=off -fno-strict-aliasing -fsanitize=alignment -U_FORTIFY_SOURCE"
ASM = re.compile(r'\basm\s*(?:volatile\s*)?\(\s*"([^"]*)"(.*?)\);', re.DOTALL)
FUNCTIONS = {
    "cvt.rna.tf32.f32": "ptx::to_tf32({})",
    "cvt.f32.f16": "ptx::decode({}, ptx::f16)",
    "cvt.rn.f16.f32": "ptx::encode({}, ptx::f16)",
    "cvt.rn.f16.f64": "ptx::encode({}, ptx::f16)",
    "cvt.rn.bf16.f32": "ptx::encode({}, ptx::bf16)",
    "ex2.approx.ftz.f32": "ptx::flushed(exp2f({}))",
    "max.NaN.f32": "ptx::extreme(fmaxf, {})",
    "min.NaN.f32": "ptx::extreme(fminf, {})",
}
EFFECTS = {
    "bar.sync": "emu::barrier({1})",
    "wgmma.fence.sync.aligned": "ptx::products[emu::thread.x].fenced = true",
    "fence.proxy.async.shared::cta": "ptx::products[emu::thread.x].published = true",
    "wgmma.commit_group.sync.aligned": "ptx::products[emu::thread.x].groups++",
    "wgmma.wait_group.sync.aligned": "ptx::wait_for_products({})",
    # Launches do not overlap here.
    "griddepcontrol.wait": "",
}


class Fault(Exception):
    """What a GPU would trap on, or leave undefined."""


def _call(name, operands):
    """`operands` has a list of C++ expressions for each of the instruction's own."""
    given = [", ".join(values) for values in operands]
    written = ", ".join(f"&{value}" for values in operands[:1] for value in values)
    if name in FUNCTIONS:
        return f"{given[0]} = {FUNCTIONS[name].format(', '.join(given[1:]))}"
    if found := re.fullmatch(r"cvt\.rn\.(b?f16)x2\.f32", name):
        high, low = (f"(uint32_t)ptx::encode({value}, ptx::{found[1]})" for value in given[1:])
        return f"{given[0]} = {high} << 16 | {low}"
    if found := re.fullmatch(r"cvt\.rz(\.satfinite)?\.bf16x2\.f32", name):
        high, low = (f"ptx::truncated({value}, {int(bool(found[1]))})" for value in given[1:])
        return f"{given[0]} = {high} << 16 | {low}"
    if found := re.fullmatch(r"mma\.sync\.aligned\.m16n8k(\d+)\.row\.col\.f32\.(\w+)\.(\w+)\.f32", name):
        shape = "{}, ptx::{}, ptx::{}".format(*found.groups())
        return f"ptx::mma({shape}, {{{written}}}, {{{{{given[1]}}}, {{{given[2]}}}}}, {{{given[3]}}})"
    if found := re.fullmatch(r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared\.b16", name):
        return f"ptx::ldmatrix<{found[1]}>({int(bool(found[2]))}, {{{written}}}, {given[1]})"
    if found := re.fullmatch(r"cp\.async\.c([ag])\.shared\.global", name):
        return f"ptx::copy_async({int(found[1] == 'g')}, {', '.join(given[:3])}, {given[-1]})"
    if found := re.fullmatch(r"cp\.async\.(commit_group|wait_group)", name):
        return f"ptx::{found[1]}({', '.join(given)})"
    if found := re.fullmatch(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(\w+)\.\2", name):
        assert int(found[1]) == 2 * len(operands[0]) and given[4:6] == ["1"] * 2
        first = f"ptx::Operands{{{{{given[1]}}}}}" if len(operands[1]) > 1 else given[1]
        return f"ptx::wgmma(ptx::{found[2]}, {{{written}}}, {', '.join([first, *given[2:4], *given[6:]])})"
    if name in EFFECTS:
        return EFFECTS[name].format(*given)
    raise NotImplementedError(f"the emulator lacks {name}")


def _without_asm(statement):
    values = re.findall(r'"[=+]?\w"\s*(\((?:[^()]|\([^()]*\))*\))', statement[2])
    name, _, rest = statement[1].strip(" ;").partition(" ")
    operands = [
        [values[int(word[1:])] if word[0] == "%" else word for word in re.findall(r"%?\d+", operand)]
        for operand in re.findall(r"\{.*?\}|[^,\s]+", rest)
    ]
    return f"{_call(name, operands)};"


def as_cpp(source):
    """CUDA or HIP source, with what C++ cannot spell replaced by calls."""
    source = re.sub(r'extern "C" (?=__global__)', "", ASM.sub(_without_asm, source))
    source = re.sub(r"__shared__ .* (\w+)\[\d*\];", r"\g<0> ptx::shared_start = (char*)\1;", source)
    dynamic = r"extern __shared__ (?:__align__\(\d+\) |__attribute__\(\(aligned\(\d+\)\)\) )?([\w ]+) (\w+)\[\];"
    return re.sub(dynamic, r"\1* const \2 = (\1*)emu::dynamic_shared;", source)


def _compile(*arguments):
    done = subprocess.run([tool("g++"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]


@cache
def _precompiled(header, *options):
    """A folder with the header's compiled form. Parsing it would be most of a small module's time."""
    folder = tempfile.TemporaryDirectory()
    _compile(*options, "-x", "c++-header", HERE / header, "-o", f"{folder.name}/{header}.gch")
    return folder


class Module:
    """Kernels that take only pointers. Another dialect brings its own `header` and `translate`."""

    def __init__(self, source, symbols, header="cuda.h", translate=as_cpp, warp=32):
        entries = "".join(f"\nEMU_KERNEL({symbol})" for symbol in dict.fromkeys(symbols))
        with tempfile.TemporaryDirectory() as folder:
            text, code, library = (Path(folder, f"kernels.{ending}") for ending in ("cpp", "o", "so"))
            text.write_text(f'#include "{header}"\n{translate(source)}{entries}\n')
            options = [*FLAGS.split(), f"-DEMU_WARP={warp}"]
            _compile(*options, f"-I{_precompiled(header, *options).name}", f"-I{HERE}", "-c", text, "-o", code)
            # Linked apart, so that the header's handler takes the place of the sanitizer's library.
            _compile("-shared", code, "-o", library)
            self._library = ctypes.CDLL(str(library))

    def launch(self, symbol, blocks, threads, shared_bytes, addresses):
        function = self._library[f"launch_{symbol}"]
        function.restype = ctypes.c_char_p
        if fault := function(blocks, threads, shared_bytes, (ctypes.c_void_p * len(addresses))(*addresses)):
            raise Fault(f"{symbol}: {fault.decode()}")
