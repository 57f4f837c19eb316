// The AMD built-in functions that the kernels use, and the device library's.
#pragma once
#include "amd_matrices.h"

inline unsigned __builtin_amdgcn_workitem_id_x() { return emu::thread.x; }
inline unsigned __builtin_amdgcn_workgroup_id_x() { return emu::block.x; }
inline void __builtin_amdgcn_fence(int, const char*) {}
inline void __builtin_amdgcn_s_barrier() { emu::barrier(); }
// The lane to read is given as an address in bytes.
inline int __builtin_amdgcn_ds_bpermute(int address, int value) { return emu::shuffle(value, address / 4); }

#define OCML(name)                                                                             \
  template <class... T> float __ocml_##name##_f32(T... x) { return __builtin_##name##f(x...); } \
  template <class... T> double __ocml_##name##_f64(T... x) { return __builtin_##name(x...); }
OCML(exp) OCML(log) OCML(log1p) OCML(tanh) OCML(erf) OCML(sin) OCML(cos) OCML(pow) OCML(fmod)
