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

// Stochastic rounding. An element's noise is a hash of a counter, so it depends on no thread, tile or earlier call.

template <class U>
SW_INLINE U hashed(U x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

// One hash serves an element's three roundings, each through a multiplier of its own.
constexpr uint32_t kWeightNoise = 1u, kFirstNoise = 0x9e3779b1u, kSecondNoise = 0x85ebca6bu;

// In [0, 2^16).
template <class U>
SW_INLINE U noise_of(U hash, uint32_t multiplier) {
  return (hash * multiplier) >> 16;
}

// These give a float that the 16-bit type holds exactly, or that is beyond its range.
template <class F, class U>
SW_INLINE F dithered(BFloat16, F x, U noise) {
  return x == x ? bit_cast<F>((bit_cast<U>(x) + noise) & 0xffff0000u) : x;
}

template <class F, class U>
SW_INLINE F dithered(Float16, F x, U noise) {
  const U sign = bit_cast<U>(x) & 0x80000000u;
  const F magnitude = bit_cast<F>(bit_cast<U>(x) ^ sign), zero{};
  // Subnormal halves are as far apart as those of the first normal binade.
  const F lift = magnitude < 0x1p-14f ? zero + 0x1p-14f : zero;
  const F kept = bit_cast<F>((bit_cast<U>(magnitude + lift) + (noise >> 3)) & 0xffffe000u) - lift;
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

// A block of 8-bit codes. Its magnitudes are consecutive floats of 3 to 7 fraction bits, which end at its largest value.
// The grid is the finest that also reaches the smallest. All grids lie on each other, so packing what was unpacked
// changes no value. Code 0 is zero. A block without negative values uses the sign's bit for the magnitude too.
struct Grid {
  int32_t origin;  // The bits of the float below the smallest magnitude.
  int32_t shift;   // Neighbours differ by 2^shift in their bits.
  int32_t sign;    // 0x80, or 0 if there is none.
};

struct Block {
  uint8_t codes[kBlock];
  int32_t grid;
};
static_assert(sizeof(Block) == kBlock + 4, "Python lays it out so");

constexpr int32_t kFinestShift = 16, kCoarsestShift = 20;
constexpr int32_t kQuietNan = 0x7fc00000;  // It lies on every grid.

SW_INLINE int32_t pack_grid(Grid grid) { return grid.origin | grid.sign | grid.shift; }
SW_INLINE Grid unpack_grid(int32_t bits) { return {bits & ~0xffff, bits & 0x1f, bits & 0x80}; }

template <class I, class F>
SW_INLINE I magnitude_of(F x) {
  const I bits = bit_cast<I>(x) & 0x7fffffff;
  return bits > kQuietNan ? I{} + kQuietNan : bits;
}

// `least` is the smallest magnitude that is not zero, or zero if all are.
SW_INLINE Grid grid_for(int32_t least, int32_t most, bool has_negatives) {
  const int32_t levels = has_negatives ? 127 : 255;
  int32_t shift = kFinestShift;
  for (int32_t s = kFinestShift; s < kCoarsestShift; ++s) shift += ((most + (1 << s) - 1) >> s) - (least >> s) >= levels;
  const int32_t below = ((most + (1 << shift) - 1) >> shift) - levels;
  return {(below > 0 ? below : 0) << shift, shift, has_negatives ? 0x80 : 0};
}

// What lies below the grid becomes zero in a block with signs. In one without it becomes the smallest magnitude,
// because that may be a second moment, which divides the update.
template <class I, class F, class U>
SW_INLINE I to_code(Grid grid, F x, U noise) {
  const I magnitude = magnitude_of<I>(x), zero{};
  const I code = (magnitude + bit_cast<I>(noise << (grid.shift - 16)) - grid.origin) >> grid.shift;
  const I lowest = magnitude == 0 ? zero : zero + int32_t(grid.sign == 0);
  return code > 0 ? code | ((bit_cast<I>(x) >> 24) & grid.sign) : lowest;
}

template <class F, class U>
SW_INLINE F from_code(Grid grid, U code) {
  const U sign = code & uint32_t(grid.sign), level = code ^ sign;
  return bit_cast<F>(level == 0u ? level : (uint32_t(grid.origin) + (level << grid.shift)) | (sign << 24));
}

}  // namespace shardwise
