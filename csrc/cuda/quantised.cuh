// How a team of neighbouring threads reads and writes one quantised block.
// Each has four elements of the block's first half, and the four of its second half that share bytes with them.
#pragma once

#include "../common/quantised.h"
#include "compact.cuh"

namespace shardwise {

constexpr int kHalfBlock = kQuantisedBlock / 2;
constexpr int kTeam = kHalfBlock / kUpdateLanes;
constexpr int kShare = 2 * kUpdateLanes;

struct Share {
  float lanes[kShare];
};

struct Member {
  int64_t block;
  int offset;  // Of its first element in the block.

  __device__ explicit Member(int64_t thread) : block(thread / kTeam), offset(int(thread % kTeam) * kUpdateLanes) {}

  __device__ Elements half(int which) const {
    const int64_t index = block * kQuantisedBlock + which * kHalfBlock + offset;
    return {index, index, index + kUpdateLanes};
  }

  template <class T>
  __device__ Share load(const T* buffer) const {
    const Pack<T, kUpdateLanes> halves[2] = {half(0).load(buffer), half(1).load(buffer)};
    Share x;
#pragma unroll
    for (int i = 0; i < kShare; ++i) x.lanes[i] = decode(halves[i / kUpdateLanes].lanes[i % kUpdateLanes]);
    return x;
  }

  template <class T>
  __device__ void store(T* buffer, const Share& x) const {
    Pack<T, kUpdateLanes> halves[2];
#pragma unroll
    for (int i = 0; i < kShare; ++i) encode(x.lanes[i], halves[i / kUpdateLanes].lanes[i % kUpdateLanes]);
    half(0).store(buffer, halves[0]);
    half(1).store(buffer, halves[1]);
  }

  template <int kBits>
  __device__ Share load_block(const void* packed) const {
    const int8_t* const from = static_cast<const int8_t*>(packed) + block * kQuantisedBytes<kBits>;
    const float step = *reinterpret_cast<const float*>(from + kCodeBytes<kBits>);
    const Codes low = *reinterpret_cast<const Codes*>(from + offset);
    const Codes high = kBits == 8 ? *reinterpret_cast<const Codes*>(from + kHalfBlock + offset) : low;
    Share x;
#pragma unroll
    for (int i = 0; i < kUpdateLanes; ++i) {
      x.lanes[i] = float(kBits == 8 ? low.lanes[i] : ((low.lanes[i] & 0xf) ^ 8) - 8) * step;
      x.lanes[kUpdateLanes + i] = float(kBits == 8 ? high.lanes[i] : high.lanes[i] >> 4) * step;
    }
    return x;
  }

  template <int kBits>
  __device__ void store_block(void* packed, const Share& x, Spacing spacing) const {
    int8_t* const to = static_cast<int8_t*>(packed) + block * kQuantisedBytes<kBits>;
    Codes low, high;
#pragma unroll
    for (int i = 0; i < kUpdateLanes; ++i) {
      const int first = int(code_of(x.lanes[i], spacing)), second = int(code_of(x.lanes[kUpdateLanes + i], spacing));
      low.lanes[i] = int8_t(kBits == 8 ? first : (first & 0xf) + second * 16);
      high.lanes[i] = int8_t(second);
    }
    *reinterpret_cast<Codes*>(to + offset) = low;
    if (kBits == 8) *reinterpret_cast<Codes*>(to + kHalfBlock + offset) = high;
    if (offset == 0) *reinterpret_cast<float*>(to + kCodeBytes<kBits>) = spacing.step;
  }
};

// Over the team's block. The whole warp must call it.
static __device__ __forceinline__ int32_t largest_magnitude(const Share& x) {
  uint32_t most = 0;
#pragma unroll
  for (int i = 0; i < kShare; ++i) {
    const uint32_t magnitude = bit_cast<uint32_t>(x.lanes[i]) & 0x7fffffffu;
    most = magnitude > most ? magnitude : most;
  }
#pragma unroll
  for (int distance = kTeam / 2; distance > 0; distance /= 2) {
    const uint32_t other = __shfl_xor_sync(0xffffffffu, most, distance);
    most = other > most ? other : most;
  }
  return int32_t(most);
}

}  // namespace shardwise
