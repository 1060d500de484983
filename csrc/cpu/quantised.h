// The loops over quantised blocks. Ranges are in elements, and begin and end with a block.
#pragma once

#include "../common/quantised.h"
#include "sweep.h"

namespace shardwise {
namespace {

constexpr int kBlockVectors = kQuantisedBlock / kLanes;
constexpr int kHalfVectors = kBlockVectors / 2;
typedef Floats BlockValues[kBlockVectors];

#define SW_EACH_VECTOR(v) _Pragma("GCC unroll 16") for (int v = 0; v < kBlockVectors; ++v)

SW_INLINE int32_t largest_magnitude(const BlockValues& x) {
  const auto greater = [](Ints a, Ints b) SW_TURN { return a > b ? a : b; };
  Ints most{};
  SW_EACH_VECTOR(v) most = greater(most, (Ints)x[v] & 0x7fffffff);
  return across_lanes(most, greater)[0];
}

template <class T>
SW_INLINE void load_values(const T* from, BlockValues& x) {
  SW_UNROLL for (int line = 0; line < kQuantisedBlock; line += 64 / sizeof(T)) fetch_ahead(from + line);
  SW_EACH_VECTOR(v) x[v] = load(from + v * kLanes, kLanes);
}

template <int kBits>
SW_INLINE void load_block(const int8_t* from, BlockValues& x) {
  float step;
  memcpy(&step, from + kCodeBytes<kBits>, sizeof step);
  fetch_ahead(from);
  SW_EACH_VECTOR(v) {
    Ints codes = load_integers(from + (kBits == 8 ? v : v % kHalfVectors) * kLanes, kLanes);
    if (kBits == 4) codes = v < kHalfVectors ? (Ints)((Words)codes << 28) >> 28 : codes >> 4;
    x[v] = __builtin_convertvector(codes, Floats) * step;
  }
}

// Leaves the codes in `codes`.
template <int kBits>
SW_INLINE Spacing store_block(int8_t* to, const BlockValues& x, BlockValues& codes) {
  const Spacing spacing = spacing_for<kBits>(largest_magnitude(x));
  SW_EACH_VECTOR(v) codes[v] = code_of(x[v], spacing);
  const auto whole = [&](int v) SW_TURN { return __builtin_convertvector(codes[v], Ints); };
  SW_UNROLL for (int first = 0; first < kCodeBytes<kBits> / kLanes; first += 4) {
    Ints bytes[4];
    SW_UNROLL for (int i = 0, v = first; i < 4; ++i, ++v) {
      if constexpr (kBits == 8) {
        bytes[i] = whole(v) & 0xff;
      } else {
        bytes[i] = (whole(v) & 0xf) | (whole(v + kHalfVectors) & 0xf) << 4;
      }
    }
    store_bytes(to + first * kLanes, bytes);
  }
  memcpy(to + kCodeBytes<kBits>, &spacing.step, sizeof spacing.step);
  return spacing;
}

template <int kBits, class T, bool kFeedsBack>
void quantise_as(const Quantisation job, int64_t start, int64_t stop) {
  for (int64_t block = start / kQuantisedBlock; block < stop / kQuantisedBlock; ++block) {
    int8_t* const to = static_cast<int8_t*>(job.packed) + block * kQuantisedBytes<kBits>;
    BlockValues x, codes, error;
    load_values(static_cast<const T*>(job.values) + block * kQuantisedBlock, x);
    if (!kFeedsBack || largest_magnitude(x) == 0) {
      store_block<kBits>(to, x, codes);
      continue;
    }
    int8_t* const kept = static_cast<int8_t*>(job.error) + block * kQuantisedBytes<8>;
    load_block<8>(kept, error);
    SW_EACH_VECTOR(v) x[v] += error[v];
    const Spacing spacing = store_block<kBits>(to, x, codes);
    if (!spacing.is_finite) continue;
    SW_EACH_VECTOR(v) error[v] = next_error(error[v], x[v], codes[v], spacing.step, job.beta);
    store_block<8>(kept, error, codes);
  }
}

void quantise(const Quantisation& job, int64_t start, int64_t stop) {
  with_type(job.dtype, [&](auto type) {
    using T = decltype(type);
    if (job.error != nullptr) {
      job.bits == 8 ? quantise_as<8, T, true>(job, start, stop) : quantise_as<4, T, true>(job, start, stop);
    } else {
      job.bits == 8 ? quantise_as<8, T, false>(job, start, stop) : quantise_as<4, T, false>(job, start, stop);
    }
  });
}

template <int kBits, class Out>
double dequantise_as(const Dequantisation job, int64_t start, int64_t stop) {
  const int64_t row_bytes = job.size / kQuantisedBlock * kQuantisedBytes<kBits>;
  Squares squares;
  for (int64_t index = start; index < stop; index += kQuantisedBlock) {
    const int8_t* const first = static_cast<const int8_t*>(job.packed) + index / kQuantisedBlock * kQuantisedBytes<kBits>;
    Out* const out = static_cast<Out*>(job.out) + index;
    BlockValues sums, x;
    if (job.exact == nullptr) {
      load_block<kBits>(first, sums);
    } else if (job.exact_dtype == kFloat32) {
      load_values(static_cast<const float*>(job.exact) + index, sums);
    } else if (job.exact_dtype == kBFloat16) {
      load_values(static_cast<const BFloat16*>(job.exact) + index, sums);
    } else {
      load_values(static_cast<const Float16*>(job.exact) + index, sums);
    }
    for (int row = 0; row < job.rows; ++row) {
      if (row == job.first_row) continue;
      load_block<kBits>(first + row * row_bytes, x);
      SW_EACH_VECTOR(v) sums[v] += x[v];
    }
    SW_EACH_VECTOR(v) sums[v] *= job.scale;
    if (job.accumulate) {
      load_values(out, x);
      SW_EACH_VECTOR(v) sums[v] = x[v] + sums[v];
    }
    SW_EACH_VECTOR(v) store(out + v * kLanes, kLanes, sums[v]);
    if (job.sumsq != nullptr) {
      SW_EACH_VECTOR(v) squares.add(v % kVectors, rounded<Out>(sums[v]));
    }
  }
  return squares.total();
}

double dequantise(const Dequantisation& job, int64_t start, int64_t stop) {
  double sum = 0.0;
  with_type(job.out_dtype, [&](auto type) {
    using Out = decltype(type);
    sum = job.bits == 8 ? dequantise_as<8, Out>(job, start, stop) : dequantise_as<4, Out>(job, start, stop);
  });
  return sum;
}

}  // namespace
}  // namespace shardwise
