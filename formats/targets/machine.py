"""Machine descriptions. Passes read their fields, and never branch on a machine's name."""

from collections.abc import Container
from dataclasses import replace
from typing import Literal

from ocannlc.formats.frozen import frozen
from ocannlc.formats.ir.dtypes import DType

CACHE_LINE_BYTES = 64
PAGE_BYTES = 4096
ALIASING_BYTES = 4096
"""Addresses that are a multiple of this apart fall in one set of the first-level cache, and so evict each other."""


@frozen
class Cpu:
    """`features` are all that generated code may use. `tune` only guides instruction scheduling."""

    architecture: Literal["x86_64", "aarch64"]
    features: tuple[str, ...]
    tune: str
    vector_bytes: int
    registers: int
    has_fma: bool
    l1_bytes: int
    l2_bytes: int

    @property
    def backend(self) -> Literal["cpu"]:
        return "cpu"

    def lanes(self, dtype: DType) -> int:
        # Narrow types keep f32's lane count, because they are widened as soon as they are used.
        return self.vector_bytes // max(dtype.size, 4)

    def multiplies(self, dtype: DType) -> bool:
        """Whether it has instructions for sums of products of this 16-bit type."""
        return any(each.dtype is dtype and each.feature in self.features for each in EXTENSIONS)

    @property
    def quad_instruction(self) -> "QuadInstruction | None":
        """Without one, bytes are multiplied as 16-bit numbers."""
        usable = (each for each in QUAD_INSTRUCTIONS if each.vector_bytes == self.vector_bytes)
        return next((each for each in usable if each.feature in self.features), None)

    def with_extensions(self, features: Container[str]) -> "Cpu":
        """With just those extensions of its level that are among these features."""
        level = tuple(name for name in self.features if all(name != each.feature for each in EXTENSIONS))
        added = (each.feature for each in EXTENSIONS if each.needs in level and each.feature in features)
        return replace(self, features=(*level, *added))


@frozen
class Extension:
    """Arithmetic on a narrow type, which a processor may have on top of a level with the feature `needs`."""

    feature: str
    needs: str
    dtype: DType


@frozen
class QuadInstruction:
    """Adds the products of four pairs of bytes to each i32 lane. The second operand's bytes are signed."""

    name: str
    feature: str
    needs: str
    vector_bytes: int
    is_first_signed: bool
    intrinsic: str


# The first that a processor has is the one that it uses.
QUAD_INSTRUCTIONS = (
    QuadInstruction("dpbusd", "avx512vnni", "avx512f", 64, False, "llvm.x86.avx512.vpdpbusd.512"),
    QuadInstruction("dpbusd", "avxvnni", "avx2", 32, False, "llvm.x86.avx512.vpdpbusd.256"),
    QuadInstruction("usdot", "i8mm", "neon", 16, False, "llvm.aarch64.neon.usdot.v4i32.v16i8"),
    QuadInstruction("sdot", "dotprod", "neon", 16, True, "llvm.aarch64.neon.sdot.v4i32.v16i8"),
)
WITHOUT_QUAD_INSTRUCTION = "madd16"
"""The name of a product of bytes that is done as one of 16-bit numbers."""

EXTENSIONS = (
    Extension("avx512bf16", "avx512f", DType.BF16),
    Extension("avx512fp16", "avx512f", DType.F16),
    Extension("fullfp16", "neon", DType.F16),
    *(Extension(each.feature, each.needs, DType.I8) for each in QUAD_INSTRUCTIONS),
)

_V2 = ("cx16", "popcnt", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# From the most capable to the least, with cache sizes that are typical of each.
LEVELS = {
    "x86-64-v4": Cpu("x86_64", _V4, "x86-64-v4", 64, 32, True, 32 << 10, 1 << 20),
    "x86-64-v3": Cpu("x86_64", _V3, "x86-64-v3", 32, 16, True, 32 << 10, 512 << 10),
    "x86-64-v2": Cpu("x86_64", _V2, "x86-64-v2", 16, 16, False, 32 << 10, 256 << 10),
    "aarch64": Cpu("aarch64", ("neon",), "generic", 16, 32, True, 64 << 10, 1 << 20),
}
