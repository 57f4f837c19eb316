"""The PTX that CUDA's staged products use, each instruction as a helper around one `asm` statement."""

import re
from collections.abc import Sequence

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.codegen.common.values import Value
from ocannlc.passes.codegen.gpu.printer import Printer

_SHARED = "const u32 address = (u32)__cvta_generic_to_shared(cells);\n"
AFTER_THE_LAST_LAUNCH = 'asm volatile("griddepcontrol.wait;" ::: "memory");'
"""Waits until all that the last launch wrote can be read.

No kernel lets the next one start before its own blocks end. Those that start early crowd onto whichever units have
room, and on an H100 whole models then took up to 1.9 times as long.
"""


def registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + number}" for number in range(count)) + "}"


def copy_async(out: Printer, target: str, source: str, offset: str, size: int, given: str, *, reread: bool) -> None:
    """Where `given` fails, it reads nothing and writes zeros.

    Whole chunks bypass the first cache, unless they are `reread`: copies of one line would then queue for it.
    """
    cache = "cg" if size == 16 and not reread else "ca"
    text = f"cp.async.{cache}.shared.global [%0], [%1], {size}, %2;"
    body = f'{_SHARED}asm volatile("{text}" :: "r"(address), "l"(from), "r"(bytes) : "memory");'
    name = out.helper(f"copy_async_{cache}_{size}", "void", "void* cells, const void* from, u32 bytes", body)
    if given:
        holds = out.let(DType.BOOL, given)
        out.line(f"{name}({target}, {source} + ({holds} ? {offset} : 0), {holds} ? {size} : 0);")
    else:
        out.line(f"{name}({target}, {source} + {offset}, {size});")


def commit_copies(out: Printer) -> None:
    out.line('asm volatile("cp.async.commit_group;" ::: "memory");')


def wait_for_copies(out: Printer, pending: int) -> None:
    """Waits until at most that many of this thread's latest groups are unfinished."""
    out.line(f'asm volatile("cp.async.wait_group {pending};" ::: "memory");')


def load_matrices(out: Printer, line: str, count: int, transposed: bool) -> list[Value]:
    """A register of each of `count` matrices, whose lines of 16 bytes the lanes point to in turn."""
    names, turn = [f"x{number}" for number in range(count)], ".trans" if transposed else ""
    text = f"ldmatrix.sync.aligned.m8n8.x{count}{turn}.shared.b16 {registers(0, count)}, [%{count}];"
    outputs = ", ".join(f'"=r"({name})' for name in names)
    body = f'{_SHARED}asm volatile("{text}" : {outputs} : "r"(address) : "memory");'
    parameters = ", ".join(["const void* cells", *(f"u32& {name}" for name in names)])
    name = out.helper(f"load_matrices_{count}{'_transposed' if transposed else ''}", "void", parameters, body)
    words = [out.fresh("v") for _ in names]
    out.line(f"u32 {', '.join(words)};")
    out.line(f"{name}({line}, {', '.join(words)});")
    return [Value(out, word, DType.U32) for word in words]


def rounded_to_tf32(out: Printer, words: Sequence[Value]) -> list[Value]:
    """Rounds to nearest, since the matrix instruction itself would only drop the low bits."""
    body = "const f32 x = __uint_as_float(bits);\nu32 y;\n"
    body += 'asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(y) : "f"(x));\nreturn y;'
    name = out.helper("to_tf32", "u32", "u32 bits", body)
    return [out.now(DType.U32, f"{name}({word})") for word in words]


def rounded_in_pairs(out: Printer, values: Sequence[Value], dtype: DType) -> list[Value]:
    """Rounds f32 to 16 bits, two at a time. A NaN gets other bits than a cast's."""
    body = f'u32 y;\nasm("cvt.rn.{dtype}x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low));\nreturn y;'
    name = out.helper(f"to_two_{dtype}", "u32", "f32 low, f32 high", body)
    words = [out.now(DType.U32, f"{name}({low}, {high})") for low, high in zip(values[::2], values[1::2], strict=False)]
    return [out.now(dtype, f"(u16)({word} >> {shift})") for word in words for shift in (0, 16)]


def split_in_pairs(out: Printer, values: Sequence[Value], pieces: int) -> list[list[Value]]:
    """For each piece, its bf16 of these f32, two to a word. Each piece takes the leading bits of what is left.

    So all have their number's sign, and no product overflows the wrong way. Only the last may be infinite, because it
    meets only the other operand's first, which is no zero unless that operand is.
    """

    def leading(modifier: str, low: Value, high: Value) -> Value:
        body = f'u32 y;\nasm("cvt.rz{modifier}.bf16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low));\nreturn y;'
        name = out.helper(f"leading_bits{modifier.replace('.', '_')}", "u32", "f32 low, f32 high", body)
        return out.now(DType.U32, f"{name}({low}, {high})")

    found = [list[Value]() for _ in range(pieces)]
    for first in range(0, len(values), 2):
        left = values[first : first + 2]
        for piece in found:
            piece.append(word := leading("" if piece is found[-1] else ".satfinite", left[0], left[-1]))
            if piece is not found[-1]:
                taken = (out.builtin("from_bits", bits) for bits in (f"{word} << 16", f"{word} & 0xffff0000u"))
                left = [out.now(DType.F32, f"{x} - {y}") for x, y in zip(left, taken, strict=False)]
    return found


def descriptor(out: Printer, buffer: str, offset: str, line_bytes: int, lines: int) -> str:
    """Tells `wgmma` where a matrix lies in swizzled slabs, each of so many lines. `offset` and the fields count chunks.

    Written as two words, the descriptors within one buffer differ by one addition.
    """
    high, low = {128: 1, 64: 2, 32: 3}[line_bytes] << 30 | 8 * line_bytes >> 4, lines * line_bytes >> 4 << 16
    body = f"{_SHARED}return (u64)high << 32 | (address >> 4) + low;"
    name = out.helper("describe", "u64", "const void* cells, u32 low, u32 high", body)
    return f"{name}({buffer}, {low:#x}u + {offset}, {high:#x}u)"


def multiply_shared(
    out: Printer,
    spelling: str,
    sums: Sequence[Value],
    descriptors: Sequence[str],
    transposed: Sequence[bool],
    words: Sequence[Value] = (),
    *,
    keeps: bool = True,
) -> None:
    """With `words`, those are the first operand. Unless it `keeps` the sums, it overwrites them."""
    count, text = len(sums), spelling.format(2 * len(sums))
    c, a, b = (
        [f"{x}{n}" for n in range(len(group))] for x, group in zip("cab", (sums, words, descriptors), strict=True)
    )
    outputs = ", ".join(f'"{"+" if keeps else "="}f"({name})' for name in c)
    given = ", ".join([*(f'"r"({name})' for name in a), *(f'"l"({name})' for name in b)])
    matrices = [*([registers(count, len(a))] if a else []), *(f"%{count + len(a) + n}" for n in range(len(b)))]
    # The two ones keep the signs of both operands.
    options = ", ".join(str(int(each)) for each in (keeps, 1, 1, *transposed))
    operands = ", ".join([registers(0, count), *matrices, options])
    body = f'asm volatile("{text} {operands};"\n    : {outputs} : {given} : "memory");'
    parameters = ", ".join([*(f"f32& {x}" for x in c), *(f"u32 {x}" for x in a), *(f"u64 {x}" for x in b)])
    name = out.helper(re.sub(r"\W+", "_", f"{text} {options}"), "void", parameters, body)
    out.line(f"{name}({', '.join(map(str, (*sums, *words, *descriptors)))});")


def publish_shared(out: Printer) -> None:
    """What this thread has put in shared memory can be read by `wgmma` after the next barrier."""
    out.line('asm volatile("fence.proxy.async.shared::cta;" ::: "memory");')


def begin_products(out: Printer) -> None:
    out.line('asm volatile("wgmma.fence.sync.aligned;" ::: "memory");')


def commit_products(out: Printer) -> None:
    out.line('asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");')


def wait_for_products(out: Printer, pending: int, sums: Sequence[Value]) -> None:
    """It names the sums, or else the compiler could read them before it."""
    outputs = ", ".join(f'"+f"({total})' for total in sums)
    out.line(f'asm volatile("wgmma.wait_group.sync.aligned {pending};" : {outputs} :: "memory");')
