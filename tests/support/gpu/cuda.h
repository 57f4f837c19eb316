// What NVRTC declares before it reads a source. HIP's names are the same.
#pragma once
#include "ptx.h"

#define __global__ static
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ EMU_SHARED
#define __align__(bytes) __attribute__((aligned(bytes)))
#define threadIdx emu::thread
#define blockIdx emu::block
#define blockDim emu::threads
#define gridDim emu::blocks

#define VECTORS(name, type)                                                                \
  struct alignas(2 * sizeof(type)) name##2 { type x, y; };                                 \
  struct alignas(4 * sizeof(type) < 16 ? 4 * sizeof(type) : 16) name##4 { type x, y, z, w; }; \
  inline name##2 make_##name##2(type x, type y) { return {x, y}; }                         \
  inline name##4 make_##name##4(type x, type y, type z, type w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(double, double) VECTORS(int, int) VECTORS(uint, unsigned)
VECTORS(ushort, unsigned short) VECTORS(uchar, unsigned char)

#define BITS_AS(name, from, to) \
  inline to name(from value) { to same; memcpy(&same, &value, sizeof same); return same; }
BITS_AS(__float_as_uint, float, unsigned) BITS_AS(__uint_as_float, unsigned, float)
BITS_AS(__float_as_int, float, int) BITS_AS(__int_as_float, int, float)
BITS_AS(__double_as_longlong, double, long long) BITS_AS(__longlong_as_double, long long, double)

inline void __syncthreads() { emu::barrier(); }
inline void __syncwarp(unsigned = ~0u) { emu::exchange(0); }
template <class T> T __shfl_sync(unsigned, T value, int from) { return emu::shuffle(value, from); }
template <class T> T __shfl_xor_sync(unsigned, T value, int mask) { return emu::shuffle(value, emu::lane() ^ mask); }
template <class T> T __shfl_down_sync(unsigned, T value, int by, int width = emu::WARP) {
  return emu::shuffle(value, emu::lane() + (emu::lane() % width + by < width ? by : 0));
}
inline unsigned __ballot_sync(unsigned, bool holds) {
  const bool* warp = emu::exchange(holds);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; lane++) bits |= (unsigned)warp[lane] << lane;
  return bits;
}
#define __ffs __builtin_ffs
inline size_t __cvta_generic_to_shared(const void* pointer) { return (const char*)pointer - ptx::shared_start; }

inline float __fdividef(float x, float y) { return fabsf(y) > 0x1p126f && isfinite(y) ? 0 : x / y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline double __dmul_rn(double x, double y) { return x * y; }
