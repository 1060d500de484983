// Cuts Adam rows into numbered tiles, so that one launch shares many rows of any lengths evenly between threads.
#pragma once

#include <math.h>

#include "maths.h"

namespace shardwise {

struct AdamBuffers {
  void* weights;
  const void* grad;
  float* exp_avg;
  float* exp_avg_sq;
  float* master;
};

// Small enough to travel by value in the 4 KiB of a CUDA kernel's arguments.
struct AdamTable {
  static constexpr int kCapacity = 48;
  struct Entry {
    int64_t start, stop, first_tile;
    AdamFactors factors;
  };
  int64_t tiles;
  int count;
  Entry entries[kCapacity];
};
static_assert(sizeof(AdamTable) + sizeof(AdamBuffers) <= 4096, "too large for kernel arguments");

// Tiles lie on a grid that starts at element 0, so a row with an odd start does not misalign its vector accesses.
// `origin` is the grid line, and [start, stop) is the part of the tile inside the row.
struct AdamTile {
  int64_t origin, start, stop;
  AdamFactors factors;
};

SW_INLINE AdamTile find_tile(const AdamTable& table, int64_t tile, int64_t tile_size) {
  int low = 0, high = table.count - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (table.entries[middle].first_tile <= tile) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  const AdamTable::Entry& entry = table.entries[low];
  const int64_t origin = (entry.start / tile_size + tile - entry.first_tile) * tile_size;
  return {origin, larger(origin, entry.start), smaller(origin + tile_size, entry.stop), entry.factors};
}

static inline AdamFactors adam_factors(const AdamRow& row, float grad_scale) {
  const double correction1 = row.bias_correction ? 1.0 - pow(row.beta1, double(row.step)) : 1.0;
  const double correction2 = row.bias_correction ? 1.0 - pow(row.beta2, double(row.step)) : 1.0;
  AdamFactors k;
  k.grad_scale = grad_scale;
  k.l2 = row.decoupled ? 0.0f : float(row.weight_decay);
  k.shrink = row.decoupled ? float(1.0 - row.lr * row.weight_decay) : 1.0f;
  k.blend1 = float(1.0 - row.beta1);
  k.beta2 = float(row.beta2);
  k.blend2 = float(1.0 - row.beta2);
  k.root_correction2 = float(sqrt(correction2));
  k.eps = float(row.eps);
  k.step_size = float(row.lr / correction1);
  return k;
}

// Calls `run` with as many tables as the rows need. None is empty.
template <class Run>
static inline void for_each_table(const AdamRow* rows, int64_t count, float grad_scale, int64_t tile_size, Run run) {
  for (int64_t next = 0; next < count;) {
    AdamTable table{};
    for (; next < count && table.count < AdamTable::kCapacity; ++next) {
      const AdamRow& row = rows[next];
      if (row.start == row.stop) continue;
      table.entries[table.count++] = {row.start, row.stop, table.tiles, adam_factors(row, grad_scale)};
      table.tiles += divide_up(row.stop, tile_size) - row.start / tile_size;
    }
    if (table.count > 0) run(table);
  }
}

}  // namespace shardwise
