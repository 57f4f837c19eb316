// PTX instructions, from the manual's description and not from the compiler's table. `emulator.py` turns each `asm`
// statement into one of these calls.
#pragma once
#include <math.h>

#include <deque>
#include <vector>

#include "fibers.h"

namespace ptx {
namespace {

struct Format { int bits, fraction, bias; bool infinite; };
const Format f16 = {16, 10, 15, true}, bf16 = {16, 7, 127, true}, tf32 = {32, 23, 127, true};
const Format e4m3 = {8, 3, 7, false}, e5m2 = {8, 2, 15, true};

double decode(uint32_t bits, Format format) {
  if (format.bits == 32) bits &= ~0x1fffu;
  const uint32_t sign = 1u << (format.bits - 1), size = bits & (sign - 1), one = 1u << format.fraction;
  const int exponent = size / one;
  double value = ldexp(size % one + (exponent ? one : 0), (exponent ? exponent : 1) - format.bias - format.fraction);
  if (format.infinite ? size >= sign - one : size == sign - 1) value = size % one ? NAN : INFINITY;
  return bits & sign ? -value : value;
}

// To nearest even, for the two 16-bit formats.
uint16_t encode(double value, Format format) {
  const int sign = signbit(value) ? 0x8000 : 0, infinity = 0x8000 - (1 << format.fraction);
  if (!isfinite(value)) return isnan(value) ? 0x7fff : sign | infinity;
  const int exponent = value && ilogb(value) + format.bias > 1 ? ilogb(value) + format.bias : 1;
  const long bits = lrint(ldexp(fabs(value), format.bias + format.fraction - exponent)) + ((exponent - 1L) << format.fraction);
  return sign | (bits < infinity ? bits : infinity);
}

// To nearest, and away from zero on a tie.
uint32_t to_tf32(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return isnan(value) ? 0x7fffffff : (bits + 0x1000) & ~0x1fffu;
}

// To bf16, towards zero. Saturation turns an infinity into the largest number.
uint32_t truncated(float value, bool saturates) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return isnan(value) ? 0x7fff : (bits >> 16) - (saturates && isinf(value));
}

float flushed(float value) { return fabsf(value) < 0x1p-126f ? 0 : value; }

float extreme(float (*of)(float, float), float x, float y) { return isnan(x) || isnan(y) ? NAN : of(x, y); }

// The running kernel's array.
char* shared_start;

char* shared(uint32_t address, uint32_t bytes) {
  emu::require(address + bytes <= __stop_emu_shared - shared_start, "an address outside shared memory");
  emu::require((uintptr_t)(shared_start + address) % bytes == 0, "a misaligned address in shared memory");
  return shared_start + address;
}

struct Operands { uint32_t a[4], b[2]; };

// "Matrix Fragments for mma.m16n8k8", "m16n8k16" and "m16n8k32". The product is formed once, by the first lane to ask.
void mma(int k, Format of_a, Format of_b, float* const (&d)[4], Operands mine, const float (&c)[4]) {
  static double matrix_a[16][32], matrix_b[32][8];
  static int left;
  const Operands* warp = emu::exchange(mine);
  const int per = 32 / of_a.bits;
  emu::require(k == 8 * per && of_a.bits == of_b.bits, "no mma has this shape for these types");
  for (int lane = 0; lane < 32 && !left; lane++) {
    const int group = lane >> 2, within = lane % 4;
    for (int i = 0; i < 4 * per; i++) {
      int row, column;
      if (k == 8) row = group + (i == 0 || i == 2 ? 0 : 8), column = within + (i < 2 ? 0 : 4);
      else if (k == 16) row = group + (i < 2 || (4 <= i && i < 6) ? 0 : 8), column = within * 2 + (i & 1) + (i < 4 ? 0 : 8);
      else row = group + (i < 4 || (8 <= i && i < 12) ? 0 : 8), column = within * 4 + (i & 3) + (i < 8 ? 0 : 16);
      matrix_a[row][column] = decode(warp[lane].a[i / per] >> i % per * of_a.bits, of_a);
    }
    for (int i = 0; i < 2 * per; i++) {
      int row;
      if (k == 8) row = within + (i == 0 ? 0 : 4);
      else if (k == 16) row = within * 2 + (i & 1) + (i < 2 ? 0 : 8);
      else row = within * 4 + (i & 3) + (i < 4 ? 0 : 16);
      matrix_b[row][group] = decode(warp[lane].b[i / per] >> i % per * of_b.bits, of_b);
    }
  }
  left = (left + 31) % 32;
  for (int i = 0; i < 4; i++) {
    const int row = (emu::lane() >> 2) + (i < 2 ? 0 : 8), column = emu::lane() % 4 * 2 + (i & 1);
    double sum = c[i];
    for (int term = 0; term < k; term++) sum += matrix_a[row][term] * matrix_b[term][column];
    *d[i] = sum;
  }
}

// Lanes 8n to 8n + 7 give the rows of matrix n. Each four lanes then hold a row or, if transposed, a column.
template <int N> void ldmatrix(bool transposed, uint32_t* const (&d)[N], uint32_t address) {
  const uint32_t* rows = emu::exchange(address);
  const int line = emu::lane() / 4, first = emu::lane() % 4 * 2;
  for (int n = 0; n < N; n++) {
    // A GPU would only be slower, but the compiler promises to lay its tiles out so that this never happens.
    unsigned banks = 0;
    for (int row = 0; row < 8; row++) banks |= 1 << rows[8 * n + row] / 16 % 8;
    emu::require(banks == 0xff, "a bank conflict in ldmatrix");
    auto cell = [&](int row, int column) -> uint32_t { return ((uint16_t*)shared(rows[8 * n + row], 16))[column]; };
    *d[n] = transposed ? cell(first, line) | cell(first + 1, line) << 16 : cell(line, first) | cell(line, first + 1) << 16;
  }
}

// A copy may land at any time until its wait, so its target is poison from the start and right only at the end.
struct Copy { char* to; const void* from; int size, given; unsigned group; };
const unsigned MOST_COPIES = 512;
struct Queue { unsigned first, end, groups; Copy copies[MOST_COPIES]; } queues[emu::MOST_THREADS];

// A wgmma may read its operands at any time until its wait, so here it does so at the last moment.
// If its first operand is in registers, `rows` has the two rows of that which this thread's sums need.
struct Product {
  Format format; std::vector<float*> sums; uint64_t matrices[2]; bool transposed[2], keeps; unsigned group;
  std::vector<uint16_t> rows;
};
struct Products { std::deque<Product> pending; unsigned groups; bool fenced, published; } products[emu::MOST_THREADS];

const bool starts_empty = emu::at_start = [] {
  Queue& queue = queues[emu::thread.x];
  queue.first = queue.end = queue.groups = 0;
  products[emu::thread.x] = {};
};

void copy_async(bool global_only, uint32_t to, const void* from, int size, int given) {
  Queue& queue = queues[emu::thread.x];
  emu::require((size == 16 || (!global_only && (size == 4 || size == 8))) && given <= size, "no cp.async has this size");
  emu::require((uintptr_t)from % size == 0, "a misaligned source of cp.async");
  emu::require(from < __start_emu_shared || from >= __stop_emu_shared, "the source of cp.async is in shared memory");
  emu::require(queue.end - queue.first < MOST_COPIES, "too many copies are pending");
  queue.copies[queue.end++ % MOST_COPIES] = {shared(to, size), from, size, given, queue.groups};
  memset(shared(to, size), emu::POISON, size);
}

void commit_group() { queues[emu::thread.x].groups++; }

void wait_group(unsigned pending) {
  Queue& queue = queues[emu::thread.x];
  for (; queue.first < queue.end; queue.first++) {
    const Copy& copy = queue.copies[queue.first % MOST_COPIES];
    if (copy.group + pending >= queue.groups) break;
    memset(copy.to, 0, copy.size);
    memcpy(copy.to, copy.from, copy.given);
    products[emu::thread.x].published = false;
  }
}

// "Shared Memory Matrix Layout", for 16-bit cells. Eight lines make a pattern, which the address's own bits swizzle.
uint16_t described(uint64_t descriptor, bool transposed, int outer, int term) {
  const uint32_t start = (descriptor & 0x3fff) << 4, mode = descriptor >> 62, line = 256 >> mode, cells = line / 2;
  const uint32_t leading = (descriptor >> 16 & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
  emu::require(mode && start % (8 * line) < line, "a matrix is not swizzled, or starts within a pattern");
  const uint32_t address = start + (transposed ? outer % cells * 2 + outer / cells * leading + term % 8 * line + term / 8 * stride
                                               : term * 2 + outer % 8 * line + outer / 8 * stride);
  return *(uint16_t*)shared(address ^ (address >> 7) % (line / 16) << 4, 2);
}

void wgmma(Format format, std::vector<float*> sums, uint64_t a, uint64_t b, bool keeps, bool turn_a, bool turn_b) {
  Products& own = products[emu::thread.x];
  emu::require(own.fenced && own.published, "a wgmma lacks a fence");
  own.pending.push_back({format, sums, {a, b}, {turn_a, turn_b}, keeps, own.groups});
}

// "Register Fragments for wgmma.m64nNk16": four lanes hold two rows, and a register holds two neighbouring terms.
void wgmma(Format format, std::vector<float*> sums, Operands mine, uint64_t b, bool keeps, bool turn_b) {
  const Operands* four = emu::exchange(mine) + emu::lane() / 4 * 4;
  wgmma(format, sums, 0, b, keeps, false, turn_b);
  for (int row = 0; row < 2; row++)
    for (int term = 0; term < 16; term++)
      products[emu::thread.x].pending.back().rows.push_back(four[term % 8 / 2].a[term / 8 * 2 + row] >> term % 2 * 16);
}

void wait_for_products(unsigned pending) {
  Products& own = products[emu::thread.x];
  for (; own.pending.size() && own.pending[0].group + pending < own.groups; own.pending.pop_front()) {
    const Product& next = own.pending[0];
    auto cell = [&](int side, int outer, int term) {
      if (!side && next.rows.size()) return decode(next.rows[outer / 8 % 2 * 16 + term], next.format);
      return decode(described(next.matrices[side], next.transposed[side], outer, term), next.format);
    };
    const int top = emu::thread.x % 128 / 32 * 16 + emu::lane() / 4, left = emu::lane() % 4 * 2;
    double rows[2][16], column[16];
    for (int n = 0; n < 32; n++) rows[n / 16][n % 16] = cell(0, top + n / 16 * 8, n % 16);
    for (size_t own = 0; own < next.sums.size() / 2; own++) {
      for (int term = 0; term < 16; term++) column[term] = cell(1, own / 2 * 8 + left + own % 2, term);
      for (int half = 0; half < 2; half++) {
        float* const total = next.sums[own / 2 * 4 + half * 2 + own % 2];
        double sum = next.keeps ? *total : 0;
        for (int term = 0; term < 16; term++) sum += rows[half][term] * column[term];
        *total = sum;
      }
    }
  }
}

}  // namespace
}  // namespace ptx
