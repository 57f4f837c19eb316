"""The helpers that kernels call. They take the same steps as the CPU's code, and so give the same bits.

In a body, `$name` is another helper, or else the f32 function of the dialect's maths library.
"""

import math
import re
from collections.abc import Sequence

from ocannlc.formats.ir.dtypes import DType
from ocannlc.passes.codegen.cpu import vector_math as fits
from ocannlc.passes.codegen.gpu.printer import Printer, float_literal


def _polynomial(x: str, coefficients: Sequence[float]) -> str:
    total = float_literal(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = f"$fma({total}, {x}, {float_literal(coefficient)})"
    return total


def _in_powers_of_two(x: str, bias: int) -> str:
    rounder = float_literal(fits.ROUNDER + bias)
    return f"rounded = $fma({x}, {float_literal(1 / _LN2)}, {rounder}), n = rounded - {rounder}"


def _to_byte(dtype: DType) -> str:
    encoding = dtype.encoding
    rebias, dropped = 127 - encoding.bias << 23, 23 - encoding.fraction_bits
    return f"""const u32 size = $bits_of(x) & 0x7fffffff, moved = size - {rebias:#x};
const u32 normal = (moved + {(1 << dropped - 1) - 1:#x} + (moved >> {dropped} & 1)) >> {dropped};
const u32 subnormal = $bits_of($from_bits(size) + {float_literal(encoding.size_of(1) * 2.0**23)}) & 0x7fff;
const u32 capped = normal < {encoding.overflow} ? normal : {encoding.overflow};
const u32 finite = size < {rebias + (1 << 23):#x} ? subnormal : capped;
return (u8)((x != x ? {encoding.nan} : finite) | $bits_of(x) >> 31 << 7);"""


_LN2 = math.log(2)
_HIGH, _LOW = map(float_literal, (fits.LN2_HIGH, fits.LN2_LOW))
_INFINITY, _NAN = "$from_bits(0x7f800000)", "$from_bits(0x7fc00000)"

# name: (result, parameters, body). An empty body is the dialect's to give.
_HELPERS = {
    "bits_of": ("u32", "f32 x", ""),
    "from_bits": ("f32", "u32 x", ""),
    "from_f16": ("f32", "u16 x", ""),
    "to_f16": ("u16", "f32 x", ""),
    "from_bf16": ("f32", "u16 x", "return $from_bits((u32)x << 16);"),
    "to_bf16": (
        "u16",
        "f32 x",
        "const u32 bits = $bits_of(x);\nreturn (u16)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);",
    ),
    "from_e5m2": ("f32", "u8 x", "return $from_f16((u16)(x << 8));"),
    "to_e5m2": ("u8", "f32 x", _to_byte(DType.E5M2)),
    "from_e4m3": (
        "f32",
        "u8 x",
        "const u32 bits = (u32)(i32)(i8)x << 7;\n"
        "return $times($from_f16((u16)(bits ^ ((bits + 0x80) & 0x4000))), 256.0f);",
    ),
    "to_e4m3": ("u8", "f32 x", _to_byte(DType.E4M3)),
    "rounded_to_odd": (
        "f32",
        "f64 x",
        """const f32 near = (f32)x;
const f64 back = (f64)near;
const u32 overshot = x < 0 ? back < x : back > x;
return back < x || back > x ? $from_bits(($bits_of(near) - overshot) | 1) : near;""",
    ),
    "times": ("f32", "f32 x, f32 y", "return x * y;"),
    "exp_mantissa": (
        "f32",
        "f32 x, f32 n",
        f"""const f32 r = $fma(n, -({_LOW}), $fma(n, -{_HIGH}, x));
return {_polynomial("r", (1.0, 1.0, *fits.EXP))};""",
    ),
    "exp_f32": (
        "f32",
        "f32 x",
        f"""const f32 y = x > 89.0f ? 89.0f : x, {_in_powers_of_two("y", 2 * fits.BIAS)};
const u32 both = $bits_of(rounded), part = both >> 1;
const f32 power = $times($times($exp_mantissa(y, n), $from_bits(part << 23)), $from_bits((both - part) << 23));
return x < -104.0f ? 0.0f : power;""",
    ),
    "one_plus_exp": (
        "f32",
        "f32 x",
        f"""const f32 {_in_powers_of_two("x", fits.BIAS)};
return $fma($exp_mantissa(x, n), $from_bits($bits_of(rounded) << 23), 1.0f);""",
    ),
    "sigmoid_f32": ("f32", "f32 x", "return 1.0f / $one_plus_exp(x < -89.0f ? 89.0f : x > 20.0f ? -20.0f : -x);"),
    "log_f32": (
        "f32",
        "f32 x",
        f"""const bool subnormal = x < {float_literal(2.0**-126)};
const u32 bits = $bits_of(subnormal ? $times(x, 8388608.0f) : x);
const i32 exponent = (i32)(bits - 0x3f3504f3) >> 23;
const f32 f = $from_bits(bits - ((u32)exponent << 23)) - 1.0f, n = (f32)(subnormal ? exponent - 23 : exponent);
const f32 small = $fma($times(f, f), {_polynomial("f", fits.LOG)}, $times(n, {_LOW}));
const f32 y = x == {_INFINITY} ? x : $fma(n, {_HIGH}, small + f);
return x > 0.0f ? y : x == 0.0f ? -{_INFINITY} : {_NAN};""",
    ),
    "log1p_f32": (
        "f32",
        "f32 x",
        """const f32 rounded = x + 1.0f, lost = (x - (rounded - 1.0f)) / rounded;
return $log_f32(rounded) + (lost == lost ? lost : 0.0f);""",
    ),
    "tanh_f32": (
        "f32",
        "f32 x",
        f"""const f32 size = $fabs(x) > 10.0f ? 10.0f : $fabs(x), square = $times(size, size);
const f32 near = $fma($times(size, square), {_polynomial("square", fits.TANH)}, size);
const f32 far = 1.0f - 2.0f / $one_plus_exp(size + size);
return $copysign(size < 0.625f ? near : far, x);""",
    ),
    "erf_f32": (
        "f32",
        "f32 x",
        f"""const f32 size = $fabs(x) > 4.0f ? 4.0f : $fabs(x), z = $fma(size, {_polynomial("size", fits.ERF)}, -size);
const f32 {_in_powers_of_two("z", fits.BIAS)}, power = $from_bits($bits_of(rounded) << 23);
const f32 r = $fma(n, -{float_literal(_LN2)}, z), excess = $fma($times(r, r), {_polynomial("r", fits.EXP)}, r);
return $copysign($fma(-power, excess, 1.0f - power), x);""",
    ),
}


def helper(p: Printer, name: str) -> str:
    """Defines a helper after those that it calls, and gives the name to call it by."""
    if name == "times" and "mulf" in p.dialect.renamed:
        return p.dialect.renamed["mulf"]
    if name not in _HELPERS:
        return math_function(p, name, DType.F32)
    if name not in p.definitions:
        result, parameters, body = _HELPERS[name]
        body = re.sub(r"\$(\w+)", lambda called: helper(p, called[1]), p.dialect.bodies.get(name, body))
        p.helper(name, result, parameters, body)
    return name


def math_function(p: Printer, name: str, dtype: DType) -> str:
    """The name to call for a function of floats, which is given by its name in C."""
    if dtype is DType.F32 and f"{name}_f32" in _HELPERS:
        return helper(p, f"{name}_f32")
    suffix = "f" if dtype is DType.F32 else ""
    spelled = p.dialect.renamed.get(name + suffix) or p.dialect.math.format(name=name, f=suffix)
    if spelled.startswith("__ocml"):
        parameters = ", ".join([str(dtype)] * (2 if name in ("pow", "fmod") else 1))
        p.define(spelled, f'extern "C" __attribute__((device)) {dtype} {spelled}({parameters});')
    return spelled
