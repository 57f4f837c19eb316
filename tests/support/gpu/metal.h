// What the kernels use of Metal's language and library. `dialects.py` rewrites what C++ cannot spell.
#pragma once
#include "apple_matrices.h"

#define __METAL_VERSION__ 310
#define device
#define threadgroup
typedef _Float16 half;

template <class To, class From> To as_type(From value) { return __builtin_bit_cast(To, value); }

namespace metal {
enum mem_flags { mem_device = 1, mem_threadgroup = 2 };
inline void threadgroup_barrier(int) { emu::barrier(); }
template <class T> T simd_shuffle_xor(T value, unsigned short mask) { return emu::shuffle(value, emu::lane() ^ mask); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }

// Metal has no f64, and of its library only these are defined.
namespace precise {
#define UNARY(name) inline float name(float x) { return __builtin_##name##f(x); }
#define BINARY(name) inline float name(float x, float y) { return __builtin_##name##f(x, y); }
UNARY(sin) UNARY(cos) UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(fabs)
BINARY(pow) BINARY(fmod) BINARY(copysign)
}  // namespace precise
}  // namespace metal
