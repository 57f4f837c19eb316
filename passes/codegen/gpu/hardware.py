"""Scalar functions that use NVIDIA's own instructions, in kernels where they would otherwise hold up the tensor cores.

Such a kernel's sums have the hardware's order and rounding already, so its bits never were those of other targets.
"""

from collections.abc import Mapping

from ocannlc.formats.ir.gpu import Gpu
from ocannlc.formats.ir.scheduled import Kernel

_EXTREME = 'f32 z;\nasm("{}.NaN.f32 %0, %1, %2;" : "=f"(z) : "f"(x), "f"(y));\nreturn z;'
# CUDA's library is within 2 ulps for `exp`, `tanh`, `erf` and the quick division.
_BESIDE_MATRICES = {
    **{name: f"return {name}f(x);" for name in ("exp", "tanh", "erf")},
    "sigmoid": "return __fdividef(1.0f, 1.0f + expf(-x));",
    **{name: _EXTREME.format(name) for name in ("max", "min")},
}
# Those that lose nothing beside ours, and so suit sums that keep all of f32.
_AS_ACCURATE = ("tanh", "erf", "max", "min")
# Rounding the product costs no more than rounding a score did. Results below 1.2e-38 are zero.
_OF_SCORES = {"exp": 'f32 y;\nasm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * 1.44269502f));\nreturn y;'}


def hardware_functions(kernel: Kernel, gpu: Gpu) -> Mapping[str, str]:
    units = [unit for nest in kernel.nests if nest.blocking and (unit := nest.blocking.unit)]
    if gpu.backend != "cuda" or not units:
        return {}
    if all(unit.pieces > 1 for unit in units):
        return {name: _BESIDE_MATRICES[name] for name in _AS_ACCURATE}
    return _BESIDE_MATRICES | (_OF_SCORES if kernel.is_resident else {})
