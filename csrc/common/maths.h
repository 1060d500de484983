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

// Worked out once per row in double precision, as torch.optim does in Python.
struct AdamFactors {
  float grad_scale;
  float l2;      // Weight decay that goes through the gradient.
  float shrink;  // Decoupled weight decay, as a factor.
  float blend1;  // 1 - beta1
  float beta2;
  float blend2;  // 1 - beta2
  float root_correction2;
  float eps;
  float step_size;
};

// The order of operations is that of torch.optim.Adam with foreach=False.
template <class F, class Sqrt>
SW_INLINE void adam_update(const AdamFactors& k, F grad, F& weight, F& exp_avg, F& exp_avg_sq, Sqrt square_root) {
  grad = grad * k.grad_scale;
  if (k.l2 != 0.0f) grad = grad + k.l2 * weight;
  // Interpolating from the nearer end keeps beta1 = 0 exact.
  const F gap = grad - exp_avg;
  exp_avg = k.blend1 < 0.5f ? exp_avg + k.blend1 * gap : grad - gap * (1.0f - k.blend1);
  exp_avg_sq = exp_avg_sq * k.beta2 + k.blend2 * grad * grad;
  const F denominator = square_root(exp_avg_sq) / k.root_correction2 + k.eps;
  weight = weight * k.shrink - k.step_size * exp_avg / denominator;
}

}  // namespace shardwise
