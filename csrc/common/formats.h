// The smaller forms of masters and moments, for both libraries. shardwise_kernels/_formats.py is their twin in torch.
// F, I and U are float, int32_t and uint32_t on CUDA, and SIMD vectors of those on the CPU.
#pragma once

#include <string.h>

#include "maths.h"

namespace shardwise {

template <class To, class From>
SW_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Whether a job has anything but float32 state and, for 16-bit weights, a plain float32 master.
static inline bool is_compact(const Update& job) {
  return job.state_form != kStateFloat32 || (job.weight_dtype != kFloat32 && job.master_form != kMasterFloat32);
}

SW_INLINE bool is_stochastic(const Update& job) {
  return job.state_form != kStateFloat32 || (job.weight_dtype != kFloat32 && job.master_form == kMasterNone);
}

// Stochastic rounding. An element's counter is its index plus its row's seed, which has a hash of the step in it. So
// its noise is new and uniform in each step, and depends on no thread, tile or earlier call. Each of its three
// roundings multiplies the counter by a number of its own, and takes the highest bits of that word.
constexpr uint32_t kWeightNoise = 0x9e3779b1u, kFirstNoise = 0x85ebca6bu, kSecondNoise = 0xc2b2ae35u;

// These give a float that the 16-bit type holds exactly, or that is beyond its range.
template <class F, class U>
SW_INLINE F dithered(BFloat16, F x, U word) {
  return x == x ? bit_cast<F>((bit_cast<U>(x) + (word >> 16)) & 0xffff0000u) : x;
}

template <class F, class U>
SW_INLINE F dithered(Float16, F x, U word) {
  const U sign = bit_cast<U>(x) & 0x80000000u;
  const F magnitude = bit_cast<F>(bit_cast<U>(x) ^ sign), zero{};
  // Subnormal halves are as far apart as those of the first normal binade.
  const F lift = magnitude < 0x1p-14f ? zero + 0x1p-14f : zero;
  const F kept = bit_cast<F>((bit_cast<U>(magnitude + lift) + (word >> 19)) & 0xffffe000u) - lift;
  return x == x ? bit_cast<F>(bit_cast<U>(kept) | sign) : x;
}

// A remainder is the difference between the bits of a master and those of the bfloat16 that it rounds to.
// As an int16 it has the same bits as the master's lower half.

// An even weight has 65,537 masters. The one that does not fit becomes its neighbour, which has the same weight.
template <class U, class F>
SW_INLINE F splittable(F master) {
  const U bits = bit_cast<U>(master);
  return bit_cast<F>((bits & 0x1ffffu) == 0x8000u ? bits - 1u : bits);
}

// Pass the result through `refreshed`, since the weight may be newer than the remainder, and not finite.
template <class F, class U>
SW_INLINE F joined(F weight, U remainder) {
  return weight == 0.0f ? weight : bit_cast<F>(bit_cast<U>(weight) + remainder);
}

// A block of 8-bit codes. Its magnitudes are consecutive floats of 3 to 7 fraction bits, up to its largest value. The
// grid is the finest that also reaches the smallest. All grids lie on each other, so packing what was unpacked changes
// no value. Level 0 is zero. A block in which no sign is set uses the sign's bit for the level too.
struct Grid {
  int32_t origin;  // The bits of the float below the smallest magnitude.
  int32_t shift;   // Neighbours differ by 2^shift in their bits.
  int32_t sign;    // 0x80, or 0 if there is none.
};

struct Block {
  int8_t codes[kBlock];
  int32_t grid;
};
static_assert(sizeof(Block) == kBlock + 4, "Python lays it out so");

constexpr int32_t kFinestShift = 16, kCoarsestShift = 20;
constexpr int32_t kQuietNan = 0x7fc00000;  // It lies on every grid.

SW_INLINE int32_t pack_grid(Grid grid) { return grid.origin | grid.sign | grid.shift; }
SW_INLINE Grid unpack_grid(int32_t bits) { return {bits & ~0xffff, bits & 0x1f, bits & 0x80}; }

// The carry of a rounding could make another NaN into something else.
template <class I, class F>
SW_INLINE F with_quiet_nans(F x) {
  return x == x ? x : bit_cast<F>(I{} + kQuietNan);
}

template <class I, class F>
SW_INLINE I magnitude_of(F x) {
  return bit_cast<I>(x) & 0x7fffffff;
}

// `least` is the smallest magnitude that is not zero, or zero if all are.
SW_INLINE Grid grid_for(int32_t least, int32_t most, bool has_negatives) {
  const int32_t levels = has_negatives ? 127 : 255;
  int32_t shift = kFinestShift;
  for (int32_t s = kFinestShift; s < kCoarsestShift; ++s) {
    shift += ((most + (1 << s) - 1) >> s) - (least >> s) >= levels;
  }
  const int32_t below = ((most + (1 << shift) - 1) >> shift) - levels;
  return {(below > 0 ? below : 0) << shift, shift, has_negatives ? 0x80 : 0};
}

// What lies below the grid becomes zero in a block with signs. In one without it becomes the smallest magnitude,
// because that may be a second moment, which divides the update.
template <class I, class F, class U>
SW_INLINE I to_code(Grid grid, F x, U word) {
  const I magnitude = grid.sign ? magnitude_of<I>(x) : bit_cast<I>(x), zero{}, one = zero + 1;
  const I level = (magnitude + bit_cast<I>(word >> (32 - grid.shift)) - grid.origin) >> grid.shift;
  if (grid.sign) return (level > zero ? level : zero) | ((bit_cast<I>(x) >> 24) & 0x80);
  const I lowest = magnitude < one ? magnitude : one;
  return level > lowest ? level : lowest;
}

// `code` is extended by its sign.
template <class F, class U>
SW_INLINE F from_code(Grid grid, U code) {
  const U level = code & uint32_t(0xff ^ grid.sign), sign = code & (uint32_t(grid.sign) << 24);
  return bit_cast<F>(level == 0u ? U{} : (uint32_t(grid.origin) + (level << grid.shift)) | sign);
}

}  // namespace shardwise
