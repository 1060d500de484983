// What the loops share.
#pragma once

#include "simd.h"

#define SW_TURN __attribute__((always_inline))
#define SW_UNROLL _Pragma("GCC unroll 8")

namespace shardwise {
namespace {

// Calls turn(index, count) with count == kWidth, and once more for any remainder.
template <int kWidth, class Turn>
SW_INLINE void sweep(int64_t start, int64_t stop, Turn turn) {
  int64_t index = start;
  for (; index + kWidth <= stop; index += kWidth) turn(index, kWidth);
  if (index < stop) turn(index, stop - index);
}

// The hardware prefetcher stops at each page, and these loops do too much per byte to run far ahead by themselves.
SW_INLINE void fetch_ahead(const void* address) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + 1024));
}

// Squares go to 16 running sums whatever the vector width, so every variant adds in the same order.
constexpr int kGroup = 16;
constexpr int kVectors = kGroup / kLanes;

struct Squares {
  Doubles sums[2 * kVectors] = {};

  SW_TURN void add(int vector, Floats x) {
    Doubles low, high;
    to_doubles(x, low, high);
    sums[2 * vector] = add_square(sums[2 * vector], low);
    sums[2 * vector + 1] = add_square(sums[2 * vector + 1], high);
  }

  SW_TURN double total() const {
    double sum = 0.0;
    SW_UNROLL for (const Doubles& part : sums) {
      SW_UNROLL for (int lane = 0; lane < kLanes / 2; ++lane) sum += part[lane];
    }
    return sum;
  }
};

}  // namespace
}  // namespace shardwise
