// The C interface that both libraries export. shardwise_kernels/_library.py mirrors it and checks every argument,
// so nothing here does. Raise kAbi on both sides with any change to a signature or a struct.
#pragma once

#include <stdint.h>

#define SW_EXPORT extern "C" __attribute__((visibility("default")))

namespace shardwise {

constexpr int kAbi = 4;

enum Dtype : int { kFloat32 = 0, kBFloat16 = 1, kFloat16 = 2 };

enum Rule : int { kAdam = 0, kLambMoments = 1, kLamb = 2, kLion = 3, kAdagrad = 4, kSgd = 5 };

// How the masters of 16-bit weights are kept. The last two are only for bfloat16. See formats.h.
enum MasterForm : int { kMasterNone = 0, kMasterFloat32 = 1, kMasterSplittable = 2, kMasterRemainder = 3 };

enum StateForm : int { kStateFloat32 = 0, kStateBFloat16 = 1, kStateBlocks = 2 };

// So many elements of 8-bit state share a scale. Rows then start at multiples of it.
constexpr int kBlock = 128;

// Worked out in double precision by shardwise_kernels/_rows.py, which says what each one means.
struct Factors {
  float grad_scale, step_size, l2, shrink;
  float beta1, blend1, beta2, blend2;
  float root_correction2, eps, inner_eps, min_trust, max_trust;
  uint32_t seed;  // Of stochastic rounding. See formats.h.
};

struct Row {
  int64_t start, stop;
  Factors factors;
};
static_assert(sizeof(Factors) == 56 && sizeof(Row) == 72, "Python packs them with these sizes");

// One optimizer's pass over flat buffers of equal length.
struct Update {
  int rule, weight_dtype, grad_dtype, master_form, state_form;
  void* weights;
  const void* grad;
  void *first, *second;    // As many as the rule has.
  void* master;            // Null exactly for kMasterNone, which is the form of float32 weights.
  double* norms;           // LAMB's two sums of squares for each row.
  const Factors* factors;  // If given, they replace the rows' own, and are read only when the kernel runs.
};
static_assert(sizeof(Update) == 80, "Python packs it with this size");

// So many quantised values share a step. See quantised.h.
constexpr int kQuantisedBlock = 64;

struct Quantisation {
  void* packed;
  const void* values;
  void* error;  // Null without error feedback.
  int64_t size;
  int bits, dtype;
  float beta;
};
static_assert(sizeof(Quantisation) == 48, "Python packs it with this size");

// The sum of `rows` quantised sources, which lie end to end.
struct Dequantisation {
  void* out;
  const void* packed;
  const void* exact;  // If given, the sum begins with it in the place of `first_row`. Otherwise that is 0.
  double* sumsq;
  int64_t size;
  int bits, out_dtype, exact_dtype, rows, first_row, accumulate;
  float scale;
};
static_assert(sizeof(Dequantisation) == 72, "Python packs it with this size");

// Where a call runs.
struct Launch {
  int64_t threads;  // CPU only.
  int64_t device;   // CUDA only.
  void* stream;     // CUDA only.
  double* scratch;  // kMaxPartials elements for a sum of squares on CUDA, and two for each tile for kLambMoments.
};

// A sum of squares is cut into at most this many parts, by length alone, and the parts are added in a fixed order.
// That makes it independent of which thread ran what.
constexpr int kMaxPartials = 2048;

// No library cuts rows into smaller tiles than this, so the caller can bound their number.
constexpr int kMinTile = 1024;

}  // namespace shardwise

SW_EXPORT int sw_abi();

// Kernels return null, or a static description of what went wrong.
SW_EXPORT const char* sw_reduce(const shardwise::Launch* launch, void* out, int out_dtype, const void* const* sources,
                                int source_count, int source_dtype, int64_t size, float scale, int accumulate,
                                double* sumsq);
SW_EXPORT const char* sw_sum_of_squares(const shardwise::Launch* launch, const void* values, int dtype, int64_t size,
                                        double* sumsq);
SW_EXPORT const char* sw_update(const shardwise::Launch* launch, const shardwise::Update* job,
                                const shardwise::Row* rows, int64_t row_count);
// CPU only, not for kLambMoments. All `size` elements of the job's weights, first, second and master begin as copies of the
// four `origins`, which are null where those are.
SW_EXPORT const char* sw_update_from(const shardwise::Launch* launch, const shardwise::Update* job,
                                     const shardwise::Row* rows, int64_t row_count, const void* const* origins,
                                     int64_t size);
SW_EXPORT const char* sw_refresh_master(const shardwise::Launch* launch, float* master, const void* weights, int dtype,
                                        int64_t size);
SW_EXPORT const char* sw_quantise(const shardwise::Launch* launch, const shardwise::Quantisation* job);
SW_EXPORT const char* sw_dequantise(const shardwise::Launch* launch, const shardwise::Dequantisation* job);
