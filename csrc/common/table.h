// Cuts rows into numbered tiles, so that one launch shares many rows of any lengths evenly between threads.
#pragma once

#include <math.h>

#include "formats.h"
#include "rules.h"

namespace shardwise {

// Small enough to travel by value in the 4 KiB of a CUDA kernel's arguments.
struct Table {
  static constexpr int kCapacity = 48;
  struct Entry {
    int64_t start, stop;
    int first_tile, row;
    Factors factors;
  };
  int64_t tiles;
  int count;
  Entry entries[kCapacity];
};
static_assert(sizeof(Table) + sizeof(Update) <= 4096, "too large for kernel arguments");

// Tiles lie on a grid that starts at element 0, so a row with an odd start does not misalign its vector accesses.
// `origin` is the grid line, and [start, stop) is the part of the tile inside the row.
struct Tile {
  int64_t origin, start, stop;
  Factors factors;
};

SW_INLINE float trust_ratio(const Factors& k, const double* squares) {
  const float weight = sqrtf(float(squares[0])), direction = sqrtf(float(squares[1]));
  if (weight == 0.0f || direction == 0.0f) return 1.0f;
  const float ratio = weight / direction, capped = ratio > k.max_trust ? k.max_trust : ratio;
  return capped < k.min_trust ? k.min_trust : capped;
}

SW_INLINE Tile find_tile(const Update& job, const Table& table, int64_t tile, int64_t tile_size) {
  int low = 0, high = table.count - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (table.entries[middle].first_tile <= tile) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  const Table::Entry& entry = table.entries[low];
  const int64_t origin = (entry.start / tile_size + tile - entry.first_tile) * tile_size;
  Factors factors = job.factors != nullptr ? job.factors[entry.row] : entry.factors;
  if (job.rule == kLamb) factors.step_size *= trust_ratio(factors, job.norms + 2 * entry.row);
  // Where the result is not torch's to the bit anyway, Adam is spared a division.
  if (job.rule == kAdam && is_stochastic(job)) {
    factors.step_size *= factors.root_correction2;
    factors.eps *= factors.root_correction2;
    factors.root_correction2 = 1.0f;
  }
  return {origin, larger(origin, entry.start), smaller(origin + tile_size, entry.stop), factors};
}

SW_INLINE int64_t end_tile(const Table& table, int entry) {
  return entry + 1 < table.count ? table.entries[entry + 1].first_tile : table.tiles;
}

// Calls `run` with as many tables as the rows need. None is empty.
template <class Run>
static inline void for_each_table(const Row* rows, int64_t count, int64_t tile_size, Run run) {
  for (int64_t next = 0; next < count;) {
    Table table{};
    for (; next < count && table.count < Table::kCapacity; ++next) {
      const Row& row = rows[next];
      if (row.start == row.stop) continue;
      table.entries[table.count++] = {row.start, row.stop, int(table.tiles), int(next), row.factors};
      table.tiles += divide_up(row.stop, tile_size) - row.start / tile_size;
    }
    if (table.count > 0) run(table);
  }
}

}  // namespace shardwise
