// How a thread moves N neighbouring elements between memory and floats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "../common/maths.h"

namespace shardwise {

SW_INLINE float decode(float x) { return x; }
SW_INLINE float decode(BFloat16 x) { return __bfloat162float(__nv_bfloat16(__nv_bfloat16_raw{x.bits})); }
SW_INLINE float decode(Float16 x) { return __half2float(__half(__half_raw{x.bits})); }

// Rounds to nearest, ties to even.
SW_INLINE void encode(float x, float& to) { to = x; }
SW_INLINE void encode(float x, BFloat16& to) { to.bits = __nv_bfloat16_raw(__float2bfloat16_rn(x)).x; }
SW_INLINE void encode(float x, Float16& to) { to.bits = __half_raw(__float2half_rn(x)).x; }

template <class T>
SW_INLINE float rounded(float x) {
  T narrow;
  encode(x, narrow);
  return decode(narrow);
}

// The alignment is what lets the compiler move a pack with vector instructions, of at most 16 bytes each.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T lanes[N];
};

// Elements [index, index + N), of which only those in [start, stop) exist. The others read as zero.
// Each buffer takes the vector path on its own, so one misaligned shard does not slow the accesses to the rest.
template <int N>
struct Window {
  int64_t index, start, stop;

  __host__ __device__ bool has(int lane) const { return index + lane >= start && index + lane < stop; }

  template <class T>
  __host__ __device__ bool is_one_access(const T* buffer) const {
    return has(0) && has(N - 1) && reinterpret_cast<uintptr_t>(buffer + index) % alignof(Pack<T, N>) == 0;
  }

  template <class T>
  __host__ __device__ Pack<T, N> load(const T* buffer) const {
    if (is_one_access(buffer)) return *reinterpret_cast<const Pack<T, N>*>(buffer + index);
    Pack<T, N> pack;
#pragma unroll
    for (int lane = 0; lane < N; ++lane) pack.lanes[lane] = has(lane) ? buffer[index + lane] : T{};
    return pack;
  }

  template <class T>
  __host__ __device__ void store(T* buffer, const Pack<T, N>& pack) const {
    if (is_one_access(buffer)) {
      *reinterpret_cast<Pack<T, N>*>(buffer + index) = pack;
      return;
    }
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
      if (has(lane)) buffer[index + lane] = pack.lanes[lane];
    }
  }
};

}  // namespace shardwise
