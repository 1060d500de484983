// The C interface that both libraries export. shardwise_kernels/_library.py mirrors it and checks every argument,
// so nothing here does. Raise kAbi on both sides with any change to a signature or a struct.
#pragma once

#include <stdint.h>

#define SW_EXPORT extern "C" __attribute__((visibility("default")))

namespace shardwise {

constexpr int kAbi = 1;

enum Dtype : int { kFloat32 = 0, kBFloat16 = 1, kFloat16 = 2 };

struct AdamRow {
  int64_t start, stop, step;
  double lr, beta1, beta2, eps, weight_decay;
  bool decoupled, bias_correction;
};
static_assert(sizeof(AdamRow) == 72, "Python packs rows of this size");

// Where a call runs.
struct Launch {
  int64_t threads;  // CPU only.
  int64_t device;   // The rest is CUDA only.
  void* stream;
  double* scratch;  // kMaxPartials elements, when a sum of squares is asked for.
};

// A sum of squares is cut into at most this many parts, by length alone, and the parts are added in a fixed order.
// That makes it independent of which thread ran what.
constexpr int kMaxPartials = 2048;

}  // namespace shardwise

SW_EXPORT int sw_abi();

// Kernels return null, or a static description of what went wrong.
SW_EXPORT const char* sw_reduce(const shardwise::Launch* launch, void* out, int out_dtype, const void* const* sources,
                                int source_count, int source_dtype, int64_t size, float scale, int accumulate,
                                double* sumsq);
SW_EXPORT const char* sw_sum_of_squares(const shardwise::Launch* launch, const void* values, int dtype, int64_t size,
                                        double* sumsq);
// `master` is given exactly when the weights have 16 bits.
SW_EXPORT const char* sw_adam(const shardwise::Launch* launch, void* weights, int weight_dtype, const void* grad,
                              int grad_dtype, float* exp_avg, float* exp_avg_sq, float* master,
                              const shardwise::AdamRow* rows, int64_t row_count, float grad_scale);
SW_EXPORT const char* sw_refresh_master(const shardwise::Launch* launch, float* master, const void* weights, int dtype,
                                        int64_t size);
