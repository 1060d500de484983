// Values as small integers, for sending. shardwise_kernels/_quantised.py is the twin of this in torch, to the bit.
// A block is the codes of kQuantisedBlock values, and then their step as a float. A value is its code times the step.
// With 4 bits, byte i has code i in its lower half, and code i + kQuantisedBlock / 2 in its upper half.
#pragma once

#include "formats.h"

namespace shardwise {

constexpr int32_t kInfinityBits = 0x7f800000;

template <int kBits>
constexpr int kCodeBytes = kQuantisedBlock * kBits / 8;
template <int kBits>
constexpr int kQuantisedBytes = kCodeBytes<kBits> + 4;

struct Spacing {
  float step, inverse;
  bool is_finite;
};

// `most` is the bits of the block's largest magnitude. One inf or NaN makes all of the block NaN.
template <int kBits>
SW_INLINE Spacing spacing_for(int32_t most) {
  if (most >= kInfinityBits) return {bit_cast<float>(0x7fc00000), 0.0f, false};
  if (bit_cast<float>(most) < 0x1p-100f) return {0.0f, 0.0f, true};  // The inverse could overflow.
  const float step = bit_cast<float>(most) * (kBits == 8 ? 1.0f / 127 : 1.0f / 7);
  return {step, 1.0f / step, true};
}

// The nearest code, as a float. Floats next to 1.5 * 2^23 are 1 apart, so the addition does the rounding.
template <class F>
SW_INLINE F code_of(F x, Spacing spacing) {
  return spacing.is_finite ? (x * spacing.inverse + 0x1.8p23f) - 0x1.8p23f : F{};
}

// The running mean of what rounding has lost.
template <class F>
SW_INLINE F next_error(F error, F x, F code, float step, float beta) {
  return error * beta + (x - code * step) * (1.0f - beta);
}

}  // namespace shardwise
