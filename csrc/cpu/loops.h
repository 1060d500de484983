// The single-threaded loops. loops.cpp is compiled once per instruction set, and each copy fills one of these tables.
#pragma once

#include "../common/table.h"

namespace shardwise {

struct Reduction {
  void* out;
  int out_dtype;
  const void* const* sources;
  int source_count, source_dtype;
  float scale;
  bool accumulate, measure;
};

struct Loops {
  const char* name;
  // Returns the sum of squares of what it stored, if asked to measure.
  double (*reduce)(const Reduction& job, int64_t start, int64_t stop);
  double (*sum_of_squares)(const void* values, int dtype, int64_t start, int64_t stop);
  // A rule that measures writes the tile's two sums to `sums`.
  void (*update)(const Update& job, const Tile& tile, double* sums);
  void (*refresh_master)(float* master, const void* weights, int dtype, int64_t start, int64_t stop);
  void (*quantise)(const Quantisation& job, int64_t start, int64_t stop);
  double (*dequantise)(const Dequantisation& job, int64_t start, int64_t stop);
};

extern const Loops baseline_loops;
extern const Loops avx2_loops;

// In the place of `update`, for a job that rounds stochastically.
void update_compact_avx512(const Update& job, const Tile& tile, double* sums);

}  // namespace shardwise
