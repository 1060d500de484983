// Compiled once per instruction set, with SW_VARIANT naming it. Only the table at the end has external linkage:
// a shared inline function could hand AVX2 code to a processor without it.
#include "loops.h"

#include "compact.h"
#include "quantised.h"
#include "sweep.h"

namespace shardwise {
namespace {

template <class Out, class Source, bool kMeasure>
double reduce_as(const Reduction job, int64_t start, int64_t stop) {
  Out* const out = static_cast<Out*>(job.out);
  Squares squares;
  sweep<kGroup>(start, stop, [&](int64_t index, int64_t count) SW_TURN {
    fetch_ahead(out + index);
    Floats sums[kVectors] = {};
    if (job.source_count > 0) {
      const Source* first = static_cast<const Source*>(job.sources[0]) + index;
      fetch_ahead(first);
      SW_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = load(first + v * kLanes, count - v * kLanes);
    }
    for (int s = 1; s < job.source_count; ++s) {
      const Source* source = static_cast<const Source*>(job.sources[s]) + index;
      fetch_ahead(source);
      SW_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] += load(source + v * kLanes, count - v * kLanes);
    }
    SW_UNROLL for (int v = 0; v < kVectors; ++v) {
      Out* const to = out + index + v * kLanes;
      const int64_t left = count - v * kLanes;
      Floats value = sums[v] * job.scale;
      if (job.accumulate) value = load(to, left) + value;
      store(to, left, value);
      if (kMeasure) squares.add(v, left >= kLanes ? rounded<Out>(value) : load(to, left));
    }
  });
  return squares.total();
}

double reduce(const Reduction& job, int64_t start, int64_t stop) {
  double sum = 0.0;
  with_type(job.out_dtype, [&](auto out) {
    with_type(job.source_dtype, [&](auto source) {
      sum = job.measure ? reduce_as<decltype(out), decltype(source), true>(job, start, stop)
                        : reduce_as<decltype(out), decltype(source), false>(job, start, stop);
    });
  });
  return sum;
}

template <class T>
double sum_of_squares_as(const T* values, int64_t start, int64_t stop) {
  Squares squares;
  sweep<kGroup>(start, stop, [&](int64_t index, int64_t count) SW_TURN {
    fetch_ahead(values + index);
    SW_UNROLL for (int v = 0; v < kVectors; ++v) squares.add(v, load(values + index + v * kLanes, count - v * kLanes));
  });
  return squares.total();
}

double sum_of_squares(const void* values, int dtype, int64_t start, int64_t stop) {
  double sum = 0.0;
  with_type(dtype,
            [&](auto type) { sum = sum_of_squares_as(static_cast<const decltype(type)*>(values), start, stop); });
  return sum;
}

template <class Weight>
SW_INLINE Floats load_refreshed(const float* master, const Weight* weights, int64_t count) {
  const Floats precise = load(master, count);
  return refreshed(precise, rounded<Weight>(precise), load(weights, count));
}

// The structs come by value: stores through the buffers could otherwise alias them, and force reloads.
template <class Rule, class Weight, class Grad, bool kSplit = false>
void update_as(const Update job, const Tile tile, double* sums) {
  constexpr bool kMaster = sizeof(Weight) == 2;
  Weight* const weights = static_cast<Weight*>(job.weights);
  const Grad* const grads = static_cast<const Grad*>(job.grad);
  float *const firsts = static_cast<float*>(job.first), *const seconds = static_cast<float*>(job.second);
  float* const master = static_cast<float*>(job.master);
  int16_t* const remainders = static_cast<int16_t*>(job.master);
  Squares weight_squares, direction_squares;
  // The 16-bit weights follow a few turns behind their masters, so that rounding does not wait for the divisions.
  constexpr int kLag = 8 * kLanes;
  int64_t narrowed = tile.start;
  Floats ring[16];  // The masters that are not split yet.
  const auto waiting = [&](int64_t index) SW_TURN -> Floats& { return ring[uint64_t(index) / kLanes % 16]; };
  const auto narrow_next = [&](int64_t count) SW_TURN {
    if constexpr (kSplit) {
      store_split(weights + narrowed, remainders + narrowed, count, waiting(narrowed));
    } else {
      store(weights + narrowed, count, load(master + narrowed, count));
    }
    narrowed += kLanes;
  };
  sweep<kLanes>(tile.start, tile.stop, [&](int64_t index, int64_t count) SW_TURN {
    const auto read = [&](const auto* buffer) SW_TURN {
      fetch_ahead(buffer + index);
      return load(buffer + index, count);
    };
    Floats weight = read(weights), grad{}, first{}, second{};
    if constexpr (kSplit) {
      fetch_ahead(remainders + index);
      weight = load_joined(weights + index, remainders + index, count);
    } else if constexpr (kMaster) {
      weight = refreshed_by<Weight>(read(master), weight);
    }
    if constexpr (!Rule::kTrusts) grad = read(grads);
    if constexpr (Rule::kStates > 0) first = read(firsts);
    if constexpr (Rule::kStates > 1) second = read(seconds);
    if constexpr (Rule::kMeasures) {
      const Floats direction = Rule::apply(tile.factors, grad, weight, first, second, SquareRoot{});
      const int vector = int(uint64_t(index - tile.start) / kLanes % kVectors);
      weight_squares.add(vector, weight);
      // Loading clears the lanes past the end, which hold 0 / 0 if eps is 0.
      direction_squares.add(vector, load(reinterpret_cast<const float*>(&direction), count));
    } else {
      Rule::apply(tile.factors, grad, weight, first, second, SquareRoot{});
      if constexpr (kMaster) {
        kSplit ? void(waiting(index) = weight) : store(master + index, count, weight);
        if (index - narrowed >= kLag) narrow_next(kLanes);
      } else {
        store(weights + index, count, weight);
      }
    }
    if constexpr (!Rule::kTrusts && Rule::kStates > 0) store(firsts + index, count, first);
    if constexpr (!Rule::kTrusts && Rule::kStates > 1) store(seconds + index, count, second);
  });
  while (kMaster && !Rule::kMeasures && narrowed < tile.stop) narrow_next(tile.stop - narrowed);
  if (Rule::kMeasures) {
    sums[0] = weight_squares.total();
    sums[1] = direction_squares.total();
  }
}

void update(const Update& job, const Tile& tile, double* sums) {
  // The most used of all has a loop of its own.
  if (job.rule == kAdam && job.master_form == kMasterRemainder && !is_stochastic(job)) {
    return with_type(job.grad_dtype,
                     [&](auto grad) { update_as<Adam, BFloat16, decltype(grad), true>(job, tile, sums); });
  }
  if (is_compact(job)) return with_rule(job, [&](auto rule) { update_compact<decltype(rule)>(job, tile, sums); });
  with_types(job, [&](auto rule, auto weight, auto grad) {
    update_as<decltype(rule), decltype(weight), decltype(grad)>(job, tile, sums);
  });
}

template <class Weight>
void refresh_master_as(float* master, const Weight* weights, int64_t start, int64_t stop) {
  sweep<kLanes>(start, stop, [&](int64_t index, int64_t count) SW_TURN {
    store(master + index, count, load_refreshed(master + index, weights + index, count));
  });
}

void refresh_master(float* master, const void* weights, int dtype, int64_t start, int64_t stop) {
  with_type(dtype,
            [&](auto type) { refresh_master_as(master, static_cast<const decltype(type)*>(weights), start, stop); });
}

}  // namespace

#define SW_DEFINE_LOOPS(name) \
  const Loops name##_loops = {#name, reduce, sum_of_squares, update, refresh_master, quantise, dequantise}
#define SW_EXPAND_AND_DEFINE_LOOPS(name) SW_DEFINE_LOOPS(name)
SW_EXPAND_AND_DEFINE_LOOPS(SW_VARIANT);

}  // namespace shardwise
