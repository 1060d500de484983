// The CUDA library.
// Calls only queue work on the caller's stream: tables travel in the kernels' arguments, and nothing is allocated,
// copied or waited for.
#include <cuda_runtime.h>

#include "../common/table.h"
#include "compact.cuh"
#include "packs.cuh"
#include "quantised.cuh"

using namespace shardwise;

namespace {

constexpr int kThreads = 256;
constexpr int kUpdateTile = kThreads * kUpdateLanes;
static_assert(kUpdateTile >= kMinTile);

// shardwise_kernels/_native.py sends longer lists to the fallback.
struct Sources {
  static constexpr int kCapacity = 128;
  int count;
  const void* pointers[kCapacity];
};

template <class T>
constexpr int kLanesOf = 16 / sizeof(T);

// The sum over the block, valid in thread 0. A fixed tree, since atomics would make the norm differ between runs.
__device__ double block_sum(double value) {
  __shared__ double warps[kThreads / kWarp];
  for (int distance = kWarp / 2; distance > 0; distance /= 2) value += __shfl_down_sync(0xffffffffu, value, distance);
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kThreads / kWarp; ++warp) value += warps[warp];
  }
  return value;
}

__device__ void write_partial(double value, double* partials) {
  value = block_sum(value);
  if (threadIdx.x == 0) partials[blockIdx.x] = value;
}

__device__ void write_partials(double first, double second, double* partials, int64_t tiles) {
  write_partial(first, partials);
  __syncthreads();  // Both sums go through the same shared memory.
  write_partial(second, partials + tiles);
}

// In double precision the square of any finite float is exact and finite.
__device__ double add_square(double sum, float x) { return fma(double(x), double(x), sum); }

// Calls turn(window) for this thread's share of [0, size).
template <int N, class Turn>
__device__ void sweep(int64_t size, Turn turn) {
  const int64_t stride = int64_t(gridDim.x) * kThreads * N;
  for (int64_t index = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * N; index < size; index += stride) {
    turn(Window<N>{index, 0, size});
  }
}

__global__ void __launch_bounds__(kThreads) add_partials(const double* partials, int count, double* sumsq) {
  double sum = 0.0;
  for (int i = threadIdx.x; i < count; i += kThreads) sum += partials[i];
  sum = block_sum(sum);
  // Atomic, because reductions on several streams may feed one total.
  if (threadIdx.x == 0) atomicAdd(sumsq, sum);
}

template <class Out, class Source>
__global__ void __launch_bounds__(kThreads) reduce(Out* out, const __grid_constant__ Sources sources, int64_t size,
                                                   float scale, bool accumulate, double* partials) {
  constexpr int N = kLanesOf<Source>;
  double squares = 0.0;
  sweep<N>(size, [&](const Window<N> window) {
    Pack<Out, N> result = accumulate ? window.load(out) : Pack<Out, N>{};
    float sums[N] = {};
    for (int s = 0; s < sources.count; ++s) {
      const Pack<Source, N> pack = window.load(static_cast<const Source*>(sources.pointers[s]));
#pragma unroll
      for (int lane = 0; lane < N; ++lane) {
        sums[lane] = s == 0 ? decode(pack.lanes[lane]) : sums[lane] + decode(pack.lanes[lane]);
      }
    }
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
      const float value = sums[lane] * scale;
      encode(accumulate ? decode(result.lanes[lane]) + value : value, result.lanes[lane]);
      if (partials != nullptr && window.has(lane)) squares = add_square(squares, decode(result.lanes[lane]));
    }
    window.store(out, result);
  });
  if (partials != nullptr) write_partial(squares, partials);
}

template <class T>
__global__ void __launch_bounds__(kThreads) sum_of_squares(const T* values, int64_t size, double* partials) {
  constexpr int N = kLanesOf<T>;
  double squares = 0.0;
  sweep<N>(size, [&](const Window<N> window) {
    const Pack<T, N> pack = window.load(values);
#pragma unroll
    for (int lane = 0; lane < N; ++lane) squares = add_square(squares, decode(pack.lanes[lane]));
  });
  write_partial(squares, partials);
}

struct SquareRoot {
  __host__ __device__ float operator()(float x) const { return sqrtf(x); }
};

template <class Rule, class Weight, class Grad>
__global__ void __launch_bounds__(kThreads) update(const Update job, const __grid_constant__ Table table,
                                                   double* partials) {
  constexpr bool kMaster = sizeof(Weight) == 2;
  const Tile tile = find_tile(job, table, blockIdx.x, kUpdateTile);
  const Window<kUpdateLanes> window{tile.origin + threadIdx.x * kUpdateLanes, tile.start, tile.stop};
  // A sum over the block needs all of its threads. Those outside the row load and store nothing.
  if (!Rule::kMeasures && (window.index >= tile.stop || window.index + kUpdateLanes <= tile.start)) return;

  // All loads come before any use, so that they are in flight together.
  Weight* const weights = static_cast<Weight*>(job.weights);
  float *const firsts = static_cast<float*>(job.first), *const seconds = static_cast<float*>(job.second);
  float* const masters = static_cast<float*>(job.master);
  auto weight = window.load(weights);
  const auto grads = Rule::kTrusts ? Pack<Grad, kUpdateLanes>{} : window.load(static_cast<const Grad*>(job.grad));
  Floats first = Rule::kStates > 0 ? window.load(firsts) : Floats{};
  Floats second = Rule::kStates > 1 ? window.load(seconds) : Floats{};
  Floats master = kMaster ? window.load(masters) : Floats{};
  [[maybe_unused]] double weight_squares = 0.0, direction_squares = 0.0;
#pragma unroll
  for (int lane = 0; lane < kUpdateLanes; ++lane) {
    float& precise = master.lanes[lane];
    const float truth = decode(weight.lanes[lane]), grad = decode(grads.lanes[lane]);
    precise = kMaster ? refreshed(precise, rounded<Weight>(precise), truth) : truth;
    if constexpr (Rule::kMeasures) {
      const float direction =
          Rule::apply(tile.factors, grad, precise, first.lanes[lane], second.lanes[lane], SquareRoot{});
      weight_squares = add_square(weight_squares, precise);
      if (window.has(lane)) direction_squares = add_square(direction_squares, direction);
    } else {
      Rule::apply(tile.factors, grad, precise, first.lanes[lane], second.lanes[lane], SquareRoot{});
      encode(precise, weight.lanes[lane]);
    }
  }
  if (!Rule::kTrusts && Rule::kStates > 0) window.store(firsts, first);
  if (!Rule::kTrusts && Rule::kStates > 1) window.store(seconds, second);
  if constexpr (Rule::kMeasures) {
    write_partials(weight_squares, direction_squares, partials, table.tiles);
  } else {
    if (kMaster) window.store(masters, master);
    window.store(weights, weight);
  }
}

template <class Rule, class Forms>
__global__ void __launch_bounds__(kThreads, Forms::kResidentBlocks)
    update_compact(Update job, const __grid_constant__ Table table, double* partials) {
  Forms::settle(job);
  const Tile tile = find_tile(job, table, blockIdx.x, kUpdateTile);
  [[maybe_unused]] double weight_squares = 0.0, direction_squares = 0.0;
  const auto run = [&](const Elements elements) {
    const bool has_master = job.master_form != kMasterNone, has_remainder = job.master_form == kMasterRemainder;
    const Loaded weights = load_any(elements, job.weights, job.weight_dtype == kFloat32);
    const Loaded master = has_master ? load_any(elements, job.master, !has_remainder) : Loaded{};
    const Loaded grads = Rule::kTrusts ? Loaded{} : load_any(elements, job.grad, job.grad_dtype == kFloat32);
    const Loaded firsts = Rule::kStates > 0 ? load_state(elements, job.first, job.state_form) : Loaded{};
    const Loaded seconds = Rule::kStates > 1 ? load_state(elements, job.second, job.state_form) : Loaded{};
    Floats weight, first, second;
    const uint32_t counter = tile.factors.seed + uint32_t(elements.index);
#pragma unroll
    for (int lane = 0; lane < kUpdateLanes; ++lane) {
      float& precise = weight.lanes[lane] = weight_of(job, weights, master, lane);
      float& mean = first.lanes[lane] = state_of(firsts, job.state_form, lane);
      float& square = second.lanes[lane] = state_of(seconds, job.state_form, lane);
      if (!elements.has(lane)) continue;
      const float grad = value_of(grads, job.grad_dtype, lane);
      if constexpr (Rule::kMeasures) {
        const float direction = Rule::apply(tile.factors, grad, precise, mean, square, SquareRoot{});
        weight_squares = add_square(weight_squares, precise);
        direction_squares = add_square(direction_squares, direction);
      } else {
        Rule::apply(tile.factors, grad, precise, mean, square, SquareRoot{});
      }
    }
    if constexpr (!Rule::kTrusts) {
      if (Rule::kStates > 0) store_state(elements, job.first, job.state_form, first, counter, kFirstNoise);
      if (Rule::kStates > 1) store_state(elements, job.second, job.state_form, second, counter, kSecondNoise);
    }
    if (!Rule::kMeasures) store_weights(elements, job, weight, counter);
  };
  // A warp packs its block together, so it takes part as a whole or not at all.
  const int64_t index = tile.origin + threadIdx.x * kUpdateLanes, block_start = index / kBlock * kBlock;
  if (!std::is_same_v<Forms, AnyForms> && block_start >= tile.start && block_start + kBlock <= tile.stop) {
    run({index, index, index + kUpdateLanes});  // With these bounds, no lane needs a test.
  } else if (block_start < tile.stop && block_start + kBlock > tile.start) {
    run({index, tile.start, tile.stop});
  }
  if (Rule::kMeasures) write_partials(weight_squares, direction_squares, partials, table.tiles);
}

// Block (i, j) adds up sum j of the table's entry i.
__global__ void __launch_bounds__(kThreads) add_row_partials(const __grid_constant__ Table table,
                                                             const double* partials, double* norms) {
  const Table::Entry& entry = table.entries[blockIdx.x];
  const int64_t end = end_tile(table, blockIdx.x);
  double sum = 0.0;
  for (int64_t tile = entry.first_tile + threadIdx.x; tile < end; tile += kThreads) {
    sum += partials[blockIdx.y * table.tiles + tile];
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) norms[2 * entry.row + blockIdx.y] += sum;
}

template <class Weight>
__global__ void __launch_bounds__(kThreads) refresh_master(float* master, const Weight* weights, int64_t size) {
  sweep<kUpdateLanes>(size, [&](const Window<kUpdateLanes> window) {
    auto precise = window.load(master);
    const auto truth = window.load(weights);
#pragma unroll
    for (int lane = 0; lane < kUpdateLanes; ++lane) {
      float& value = precise.lanes[lane];
      value = refreshed(value, rounded<Weight>(value), decode(truth.lanes[lane]));
    }
    window.store(master, precise);
  });
}

// Threads past the end compute on zeros, since a warp shuffles as a whole.
template <int kBits, class T>
__global__ void __launch_bounds__(kThreads) quantise(const Quantisation job) {
  const Member member(int64_t(blockIdx.x) * kThreads + threadIdx.x);
  const bool exists = member.block < job.size / kQuantisedBlock;
  Share x = exists ? member.load(static_cast<const T*>(job.values)) : Share{};
  Share error = exists && job.error != nullptr ? member.load_block<8>(job.error) : Share{};
  const bool feeds_back = job.error != nullptr && largest_magnitude(x) != 0;
#pragma unroll
  for (int i = 0; i < kShare; ++i) x.lanes[i] = feeds_back ? x.lanes[i] + error.lanes[i] : x.lanes[i];
  const Spacing spacing = spacing_for<kBits>(largest_magnitude(x));
  if (exists) member.store_block<kBits>(job.packed, x, spacing);
  if (job.error == nullptr) return;
#pragma unroll
  for (int i = 0; i < kShare; ++i) {
    error.lanes[i] = next_error(error.lanes[i], x.lanes[i], code_of(x.lanes[i], spacing), spacing.step, job.beta);
  }
  // The shuffles need every member's error, so all have read the old step before the first writes the new one.
  const Spacing kept = spacing_for<8>(largest_magnitude(error));
  if (feeds_back && spacing.is_finite) member.store_block<8>(job.error, error, kept);
}

template <int kBits, class Out>
__global__ void __launch_bounds__(kThreads) dequantise(const Dequantisation job, double* partials) {
  const int64_t row_bytes = job.size / kQuantisedBlock * kQuantisedBytes<kBits>;
  Out* const out = static_cast<Out*>(job.out);
  double squares = 0.0;
  sweep<kShare>(job.size, [&](const Window<kShare> window) {
    const Member member(window.index / kShare);
    const Share before = job.accumulate ? member.load(out) : Share{};
    Share sums = job.exact == nullptr           ? member.load_block<kBits>(job.packed)
                 : job.exact_dtype == kFloat32  ? member.load(static_cast<const float*>(job.exact))
                 : job.exact_dtype == kBFloat16 ? member.load(static_cast<const BFloat16*>(job.exact))
                                                : member.load(static_cast<const Float16*>(job.exact));
    for (int row = 0; row < job.rows; ++row) {
      if (row == job.first_row) continue;
      const Share x = member.load_block<kBits>(static_cast<const int8_t*>(job.packed) + row * row_bytes);
#pragma unroll
      for (int i = 0; i < kShare; ++i) sums.lanes[i] += x.lanes[i];
    }
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      sums.lanes[i] *= job.scale;
      if (job.accumulate) sums.lanes[i] = before.lanes[i] + sums.lanes[i];
      if (partials != nullptr) squares = add_square(squares, rounded<Out>(sums.lanes[i]));
    }
    member.store(out, sums);
  });
  if (partials != nullptr) write_partial(squares, partials);
}

// Runs queue(stream) on the launch's device, and describes any error.
template <class Queue>
const char* on_device(const Launch* launch, Queue queue) {
  // This copy of the runtime is private, so its last error is never torch's, and reading it clears it.
  const cudaError_t entered = cudaSetDevice(int(launch->device));
  if (entered == cudaSuccess) queue(static_cast<cudaStream_t>(launch->stream));
  const cudaError_t queued = cudaGetLastError();
  const cudaError_t error = entered != cudaSuccess ? entered : queued;
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

// One partial sum per block bounds the grid. Without a sum, each thread takes one window.
unsigned blocks_for(int64_t size, int lanes, bool measures) {
  return unsigned(smaller(divide_up(size, kThreads * lanes), measures ? kMaxPartials : INT32_MAX));
}

}  // namespace

SW_EXPORT int sw_abi() { return kAbi; }

// The GPUs that csrc/build.py compiled for, joined by plus signs.
#ifdef SW_TARGETS
#define SW_QUOTE(words) #words
#define SW_TEXT(macro) SW_QUOTE(macro)
SW_EXPORT const char* sw_variant() { return SW_TEXT(SW_TARGETS); }
#endif

// Fails if the driver is too old for this runtime, or if the library has no code for the device.
SW_EXPORT const char* sw_probe(const Launch* launch) {
  return on_device(launch, [](cudaStream_t) {
    cudaFuncAttributes attributes;
    cudaFuncGetAttributes(&attributes, add_partials);
  });
}

SW_EXPORT const char* sw_reduce(const Launch* launch, void* out, int out_dtype, const void* const* sources,
                                int source_count, int source_dtype, int64_t size, float scale, int accumulate,
                                double* sumsq) {
  if (source_count > Sources::kCapacity) return "too many sources";
  Sources table{source_count, {}};
  for (int s = 0; s < source_count; ++s) table.pointers[s] = sources[s];
  double* const partials = sumsq != nullptr ? launch->scratch : nullptr;
  return on_device(launch, [&](cudaStream_t stream) {
    with_type(out_dtype, [&](auto out_type) {
      using Out = decltype(out_type);
      with_type(source_dtype, [&](auto source_type) {
        using Source = decltype(source_type);
        const unsigned blocks = blocks_for(size, kLanesOf<Source>, sumsq != nullptr);
        reduce<Out, Source>
            <<<blocks, kThreads, 0, stream>>>(static_cast<Out*>(out), table, size, scale, accumulate != 0, partials);
        if (sumsq != nullptr) add_partials<<<1, kThreads, 0, stream>>>(partials, int(blocks), sumsq);
      });
    });
  });
}

SW_EXPORT const char* sw_sum_of_squares(const Launch* launch, const void* values, int dtype, int64_t size,
                                        double* sumsq) {
  return on_device(launch, [&](cudaStream_t stream) {
    with_type(dtype, [&](auto type) {
      using T = decltype(type);
      const unsigned blocks = blocks_for(size, kLanesOf<T>, true);
      sum_of_squares<T><<<blocks, kThreads, 0, stream>>>(static_cast<const T*>(values), size, launch->scratch);
      add_partials<<<1, kThreads, 0, stream>>>(launch->scratch, int(blocks), sumsq);
    });
  });
}

SW_EXPORT const char* sw_update(const Launch* launch, const Update* job, const Row* rows, int64_t row_count) {
  return on_device(launch, [&](cudaStream_t stream) {
    for_each_table(rows, row_count, kUpdateTile, [&](const Table& table) {
      const unsigned tiles = unsigned(table.tiles);
      if (is_compact(*job)) {
        with_rule(*job, [&](auto rule) {
          using Rule = decltype(rule);
          with_forms<Rule>(*job, [&](auto forms) {
            update_compact<Rule, decltype(forms)><<<tiles, kThreads, 0, stream>>>(*job, table, launch->scratch);
          });
        });
      } else {
        with_types(*job, [&](auto rule, auto weight, auto grad) {
          update<decltype(rule), decltype(weight), decltype(grad)>
              <<<tiles, kThreads, 0, stream>>>(*job, table, launch->scratch);
        });
      }
      if (job->rule == kLambMoments) {
        add_row_partials<<<dim3(table.count, 2), kThreads, 0, stream>>>(table, launch->scratch, job->norms);
      }
    });
  });
}

SW_EXPORT const char* sw_refresh_master(const Launch* launch, float* master, const void* weights, int dtype,
                                        int64_t size) {
  return on_device(launch, [&](cudaStream_t stream) {
    with_type(dtype, [&](auto type) {
      using Weight = decltype(type);
      const unsigned blocks = blocks_for(size, kUpdateLanes, false);
      refresh_master<Weight><<<blocks, kThreads, 0, stream>>>(master, static_cast<const Weight*>(weights), size);
    });
  });
}

SW_EXPORT const char* sw_quantise(const Launch* launch, const Quantisation* job) {
  return on_device(launch, [&](cudaStream_t stream) {
    with_type(job->dtype, [&](auto type) {
      using T = decltype(type);
      const unsigned blocks = blocks_for(job->size, kShare, false);
      if (job->bits == 8) {
        quantise<8, T><<<blocks, kThreads, 0, stream>>>(*job);
      } else {
        quantise<4, T><<<blocks, kThreads, 0, stream>>>(*job);
      }
    });
  });
}

SW_EXPORT const char* sw_dequantise(const Launch* launch, const Dequantisation* job) {
  double* const partials = job->sumsq != nullptr ? launch->scratch : nullptr;
  return on_device(launch, [&](cudaStream_t stream) {
    with_type(job->out_dtype, [&](auto type) {
      using Out = decltype(type);
      const unsigned blocks = blocks_for(job->size, kShare, partials != nullptr);
      if (job->bits == 8) {
        dequantise<8, Out><<<blocks, kThreads, 0, stream>>>(*job, partials);
      } else {
        dequantise<4, Out><<<blocks, kThreads, 0, stream>>>(*job, partials);
      }
      if (partials != nullptr) add_partials<<<1, kThreads, 0, stream>>>(partials, int(blocks), job->sumsq);
    });
  });
}
