// The arithmetic of one element, for both libraries. F is float on CUDA and a SIMD vector of floats on the CPU.
// Contraction into fused multiply-adds is switched off in the build, so every target rounds at the same places.
#pragma once

#include "abi.h"

// Static, because the CPU variants compile these with different instruction sets and the linker must not merge them.
#ifdef __CUDACC__
#define SW_INLINE static __host__ __device__ __forceinline__
#else
#define SW_INLINE static inline __attribute__((always_inline))
#endif

namespace shardwise {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Calls `body` with a value of the type that `dtype` names.
template <class Body>
static inline void with_type(int dtype, Body body) {
  if (dtype == kBFloat16) {
    body(BFloat16{});
  } else if (dtype == kFloat16) {
    body(Float16{});
  } else {
    body(float{});
  }
}

SW_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
SW_INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
SW_INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The weight is the truth: a master that no longer rounds to it predates an edit by the user.
template <class F>
SW_INLINE F refreshed(F master, F rounded_master, F weight) {
  return rounded_master == weight ? master : weight;
}

}  // namespace shardwise
