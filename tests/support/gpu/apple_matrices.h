// Metal's 8 x 8 simdgroup matrices. Its specification leaves open which lane holds a cell; this is what Apple's GPUs do.
#pragma once
#include "fibers.h"

struct bfloat {
  uint16_t bits;
  operator float() const { return __builtin_bit_cast(float, (uint32_t)bits << 16); }
};

namespace metal {
template <class T, int Rows, int Columns> struct simdgroup_matrix {
  static_assert(Rows == 8 && Columns == 8);
  T cells[2];
  T* thread_elements() { return cells; }
};

// From the lowest, a lane's bits are bit 1 of the column, bits 0 and 1 of the row, and bit 2 of the column and the row.
inline int holder(int row, int column) { return (column >> 1 & 1) | (row & 3) << 1 | (column >> 2) << 3 | (row >> 2) << 4; }

template <class S, class M> void simdgroup_multiply_accumulate(S& d, M a, M b, S c) {
  struct Operands { M a, b; };
  const Operands* group = emu::exchange(Operands{a, b});
  d = c;
  for (int cell = 0; cell < 64; cell++)
    for (int i = cell / 8, j = cell % 8, k = 0; k < 8 && holder(i, j) == emu::lane(); k++)
      d.cells[j % 2] += (float)group[holder(i, k)].a.cells[k % 2] * (float)group[holder(k, j)].b.cells[j % 2];
}
}  // namespace metal
