// AMD's 16 x 16 x 16 matrix instructions, by the lane and the item that hold each cell in its ISA guides.
#pragma once
#include "fibers.h"

namespace amd {
inline float widened(_Float16 cell) { return cell; }
inline float widened(short cell) { return __builtin_bit_cast(float, (uint32_t)(uint16_t)cell << 16); }
template <class V> struct Operands { V a, b; };

// CDNA: A[i][k] is item k % 4 of lane i + 16 * (k / 4), B likewise, and D[i][j] is item i % 4 of lane j + 16 * (i / 4).
template <class V, class S> S mfma(V a, V b, S d, int cbsz, int abid, int blgp) {
  emu::require(emu::WARP == 64 && sizeof a == 8 && sizeof d == 16 && !(cbsz | abid | blgp), "no mfma has this form");
  const Operands<V>* wave = emu::exchange(Operands<V>{a, b});
  for (int i = 0, j = emu::lane() % 16; i < 16; i++)
    for (int k = 0; k < 16 && j + 16 * (i / 4) == emu::lane(); k++)
      d[i % 4] += widened(wave[i + 16 * (k / 4)].a[k % 4]) * widened(wave[j + 16 * (k / 4)].b[k % 4]);
  return d;
}

// RDNA 3: A[i][k] is item k of lanes i and i + 16, B likewise, and D[i][j] is item i / 2 of lane j + 16 * (i % 2).
template <class V, class S> S wmma(V a, V b, S d) {
  emu::require(emu::WARP == 32 && sizeof a == 32 && sizeof d == 32, "no wmma has this form");
  const Operands<V>* wave = emu::exchange(Operands<V>{a, b});
  const int j = emu::lane() % 16;
  emu::require(!memcmp(wave + j, wave + j + 16, sizeof *wave), "the halves of a wave give wmma different operands");
  for (int i = emu::lane() / 16; i < 16; i += 2)
    for (int k = 0; k < 16; k++) d[i / 2] += widened(wave[i].a[k]) * widened(wave[j].b[k]);
  return d;
}
}  // namespace amd

#define __builtin_amdgcn_mfma_f32_16x16x16f16 amd::mfma
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k amd::mfma
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 amd::wmma
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 amd::wmma
