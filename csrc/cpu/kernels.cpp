// The CPU library's entry points: choose an instruction set, cut the work into tasks and share them between threads.
#include <stdlib.h>
#include <string.h>

#include "loops.h"
#include "pool.h"

#ifdef SW_HAS_AVX2_VARIANT
#include <cpuid.h>
#endif

using namespace shardwise;

namespace {

constexpr int64_t kTaskSize = 1 << 16;
static_assert(kTaskSize >= kMinTile && kTaskSize % kQuantisedBlock == 0);
// Waking a thread takes about as long as streaming this many elements.
constexpr int64_t kElementsPerThread = 1 << 17;
// So many elements are still in the cache when their copy is updated.
constexpr int64_t kCachedSize = 1 << 13;
static_assert(kTaskSize % kCachedSize == 0 && kCachedSize % kBlock == 0);

const Loops* choose_loops() {
#ifdef SW_HAS_AVX2_VARIANT
  const char* choice = getenv("SHARDWISE_KERNELS");
  if (choice != nullptr && strcmp(choice, "baseline") == 0) return &baseline_loops;
  __builtin_cpu_init();
  unsigned a, b, c, d;
  const bool extras = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C) && (c & bit_FMA);
  if (extras && __builtin_cpu_supports("avx2")) return &avx2_loops;
#endif
  return &baseline_loops;
}

const Loops* const loops = choose_loops();

auto choose_stochastic_update() {
#ifdef SW_HAS_AVX2_VARIANT
  if (loops == &avx2_loops && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return &update_compact_avx512;
  }
#endif
  return loops->update;
}

const auto stochastic_update = choose_stochastic_update();

int64_t threads_for(const Launch* launch, int64_t size) { return smaller(launch->threads, size / kElementsPerThread); }

// Adds up part(start, stop) over [0, size). The cuts depend on the size alone, and so does the order of the additions.
template <class Part>
void sum_parts(const Launch* launch, int64_t size, double* sum, Part part) {
  const int64_t length = kTaskSize * larger(1, divide_up(size, kTaskSize * kMaxPartials));
  const int64_t count = divide_up(size, length);
  double partials[kMaxPartials];
  parallel_for(threads_for(launch, size), count,
               [&](int64_t i) { partials[i] = part(i * length, smaller((i + 1) * length, size)); });
  if (sum == nullptr) return;
  double total = 0.0, before;
  for (int64_t i = 0; i < count; ++i) total += partials[i];
  memcpy(&before, sum, sizeof before);
  total += before;
  memcpy(sum, &total, sizeof total);
}

// `start` is a multiple of kBlock.
void copy_range(const Update& job, const void* const* origins, int64_t start, int64_t stop) {
  const auto copy = [&](void* target, const void* origin, int64_t from, int64_t to, int64_t bytes) {
    if (target == nullptr) return;
    memcpy(static_cast<char*>(target) + from * bytes, static_cast<const char*>(origin) + from * bytes,
           (to - from) * bytes);
  };
  const auto copy_state = [&](void* target, const void* origin) {
    if (job.state_form == kStateBlocks) {
      copy(target, origin, start / kBlock, divide_up(stop, kBlock), sizeof(Block));
    } else {
      copy(target, origin, start, stop, job.state_form == kStateFloat32 ? 4 : 2);
    }
  };
  copy(job.weights, origins[0], start, stop, job.weight_dtype == kFloat32 ? 4 : 2);
  copy_state(job.first, origins[1]);
  copy_state(job.second, origins[2]);
  copy(job.master, origins[3], start, stop, job.master_form == kMasterRemainder ? 2 : 4);
}

}  // namespace

SW_EXPORT int sw_abi() { return kAbi; }

SW_EXPORT const char* sw_variant() { return loops->name; }

SW_EXPORT const char* sw_reduce(const Launch* launch, void* out, int out_dtype, const void* const* sources,
                                int source_count, int source_dtype, int64_t size, float scale, int accumulate,
                                double* sumsq) {
  const Reduction job{out, out_dtype, sources, source_count, source_dtype, scale, accumulate != 0, sumsq != nullptr};
  sum_parts(launch, size, sumsq, [&](int64_t start, int64_t stop) { return loops->reduce(job, start, stop); });
  return nullptr;
}

SW_EXPORT const char* sw_sum_of_squares(const Launch* launch, const void* values, int dtype, int64_t size,
                                        double* sumsq) {
  sum_parts(launch, size, sumsq,
            [&](int64_t start, int64_t stop) { return loops->sum_of_squares(values, dtype, start, stop); });
  return nullptr;
}

SW_EXPORT const char* sw_update(const Launch* launch, const Update* job, const Row* rows, int64_t row_count) {
  double* const partials = job->rule == kLambMoments ? launch->scratch : nullptr;
  const auto update = is_stochastic(*job) ? stochastic_update : loops->update;
  for_each_table(rows, row_count, kTaskSize, [&](const Table& table) {
    int64_t size = 0;
    for (int i = 0; i < table.count; ++i) size += table.entries[i].stop - table.entries[i].start;
    // An optimizer moves several times the bytes of the other kernels, so a thread pays off sooner.
    parallel_for(threads_for(launch, 2 * size), table.tiles, [&](int64_t tile) {
      update(*job, find_tile(*job, table, tile, kTaskSize), partials ? partials + 2 * tile : nullptr);
    });
    for (int i = 0; partials != nullptr && i < table.count; ++i) {
      for (int64_t at = 2 * table.entries[i].first_tile; at < 2 * end_tile(table, i); ++at) {
        job->norms[2 * table.entries[i].row + at % 2] += partials[at];
      }
    }
  });
  return nullptr;
}

SW_EXPORT const char* sw_update_from(const Launch* launch, const Update* job, const Row* rows, int64_t row_count,
                                     const void* const* origins, int64_t size) {
  const auto update = is_stochastic(*job) ? stochastic_update : loops->update;
  parallel_for(threads_for(launch, 2 * size), divide_up(size, kTaskSize), [&](int64_t task) {
    const int64_t begin = task * kTaskSize, end = smaller(begin + kTaskSize, size);
    int64_t first_row = row_count, end_row = 0;
    for (int64_t i = 0; i < row_count; ++i) {
      if (rows[i].start < end && rows[i].stop > begin) first_row = smaller(first_row, i), end_row = i + 1;
    }
    Table table;
    table.tiles = table.count = 1;
    for (int64_t start = begin; start < end; start += kCachedSize) {
      const int64_t stop = smaller(start + kCachedSize, end);
      copy_range(*job, origins, start, stop);
      for (int64_t i = first_row; i < end_row; ++i) {
        table.entries[0] = {larger(rows[i].start, start), smaller(rows[i].stop, stop), 0, int(i), rows[i].factors};
        if (table.entries[0].start < table.entries[0].stop) update(*job, find_tile(*job, table, 0, kTaskSize), nullptr);
      }
    }
  });
  return nullptr;
}

SW_EXPORT const char* sw_refresh_master(const Launch* launch, float* master, const void* weights, int dtype,
                                        int64_t size) {
  parallel_for(threads_for(launch, size), divide_up(size, kTaskSize), [&](int64_t i) {
    loops->refresh_master(master, weights, dtype, i * kTaskSize, smaller((i + 1) * kTaskSize, size));
  });
  return nullptr;
}

SW_EXPORT const char* sw_quantise(const Launch* launch, const Quantisation* job) {
  parallel_for(threads_for(launch, job->size), divide_up(job->size, kTaskSize),
               [&](int64_t i) { loops->quantise(*job, i * kTaskSize, smaller((i + 1) * kTaskSize, job->size)); });
  return nullptr;
}

SW_EXPORT const char* sw_dequantise(const Launch* launch, const Dequantisation* job) {
  sum_parts(launch, job->size, job->sumsq,
            [&](int64_t start, int64_t stop) { return loops->dequantise(*job, start, stop); });
  return nullptr;
}
