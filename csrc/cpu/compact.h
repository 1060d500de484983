// The update with smaller masters or moments. Only loops.cpp includes it.
// It goes a block at a time: widen into floats that stay in the first cache, apply the rule, and narrow again. The forms
// are chosen at run time, so there is one loop for each rule, and not one for each combination of types.
#pragma once

#include "../common/formats.h"
#include "../common/table.h"
#include "sweep.h"

namespace shardwise {
namespace {

// Elements [index, index + count) of the buffers, of which there are at most kBlock.
struct Span {
  int64_t index, count;
  const Words* hashes;  // One for each element, if anything is rounded stochastically.

  // Calls turn(offset, lanes).
  template <class Turn>
  SW_TURN void each(Turn turn) const {
    if (count == kBlock) {
      for (int at = 0; at < kBlock; at += kLanes) turn(at, kLanes);
    } else {
      sweep<kLanes>(0, count, turn);
    }
  }

  SW_TURN Words noise(int64_t at, uint32_t multiplier) const { return noise_of(hashes[at / kLanes], multiplier); }
};

template <class T>
SW_INLINE void widen_into(float* to, const T* from, const Span span) {
  span.each([&](int64_t at, int64_t lanes) SW_TURN {
    fetch_ahead(from + span.index + at);
    store(to + at, kLanes, load(from + span.index + at, lanes));
  });
}

template <class T>
SW_INLINE void dither_into(T* to, const float* from, const Span span, uint32_t multiplier) {
  span.each([&](int64_t at, int64_t lanes) SW_TURN {
    store(to + span.index + at, lanes, dithered(T{}, load(from + at, kLanes), span.noise(at, multiplier)));
  });
}

// Each `open_` gives the floats to work on: the buffer's own if it has floats, and otherwise `room`, filled.

float* open_any(const void* buffer, int dtype, float* room, const Span span) {
  if (dtype == kFloat32) return static_cast<float*>(const_cast<void*>(buffer)) + span.index;
  with_type(dtype, [&](auto type) { widen_into(room, static_cast<const decltype(type)*>(buffer), span); });
  return room;
}

float* open_weights(const Update& job, float* room, const Span span) {
  if (job.master == nullptr) return open_any(job.weights, job.weight_dtype, room, span);
  if (job.master_form == kMasterRemainder) {
    const BFloat16* const weights = static_cast<const BFloat16*>(job.weights) + span.index;
    const int16_t* const remainders = static_cast<const int16_t*>(job.master) + span.index;
    span.each([&](int64_t at, int64_t lanes) SW_TURN {
      fetch_ahead(weights + at);
      fetch_ahead(remainders + at);
      const Floats weight = load(weights + at, lanes);
      const Floats master = joined(weight, (Words)load_integers(remainders + at, lanes));
      store(room + at, kLanes, refreshed_by<BFloat16>(master, weight));
    });
    return room;
  }
  const float* const master = static_cast<const float*>(job.master) + span.index;
  with_type(job.weight_dtype, [&](auto type) {
    using Weight = decltype(type);
    const Weight* const weights = static_cast<const Weight*>(job.weights) + span.index;
    span.each([&](int64_t at, int64_t lanes) SW_TURN {
      fetch_ahead(weights + at);
      fetch_ahead(master + at);
      store(room + at, kLanes, refreshed_by<Weight>(load(master + at, lanes), load(weights + at, lanes)));
    });
  });
  return room;
}

template <class Weight>
SW_INLINE void close_weights_as(const Update& job, const float* values, const Span span) {
  Weight* const weights = static_cast<Weight*>(job.weights);
  void* const master = job.master;
  if (job.master_form == kMasterNone) return dither_into(weights, values, span, kWeightNoise);
  if (job.master_form == kMasterRemainder) {
    return span.each([&](int64_t at, int64_t lanes) SW_TURN {
      const Floats value = splittable<Words>(load(values + at, kLanes));
      store(weights + span.index + at, lanes, value);
      store_low_bits(static_cast<int16_t*>(master) + span.index + at, lanes, (Words)value);
    });
  }
  const bool splits = job.master_form == kMasterSplittable;
  span.each([&](int64_t at, int64_t lanes) SW_TURN {
    const Floats value = load(values + at, kLanes);
    store(weights + span.index + at, lanes, value);
    store(static_cast<float*>(master) + span.index + at, lanes, splits ? splittable<Words>(value) : value);
  });
}

void close_weights(const Update& job, const float* values, const Span span) {
  if (job.weight_dtype == kBFloat16) close_weights_as<BFloat16>(job, values, span);
  if (job.weight_dtype == kFloat16) close_weights_as<Float16>(job, values, span);
}

// Of 8-bit state the whole block is opened and closed, also where the row ends within it.
float* open_state(void* buffer, int form, float* room, const Span span) {
  if (form != kStateBlocks) return open_any(buffer, form == kStateFloat32 ? kFloat32 : kBFloat16, room, span);
  const Block* const block = static_cast<const Block*>(buffer) + span.index / kBlock;
  const Grid grid = unpack_grid(block->grid);
  for (size_t at = 0; at < sizeof(Block); at += 64) fetch_ahead(block->codes + at);
  for (int at = 0; at < kBlock; at += kLanes) {
    store(room + at, kLanes, from_code<Floats>(grid, (Words)load_integers(block->codes + at, kLanes)));
  }
  return room;
}

Grid grid_of(const float* values) {
  Words least = ~Words{};  // Less one, so that zeros come last.
  Ints most{}, negative{};
  for (int at = 0; at < kBlock; at += kLanes) {
    const Floats value = load(values + at, kLanes);
    const Ints magnitude = magnitude_of<Ints>(value);
    const Words below = (Words)magnitude - 1;
    least = below < least ? below : least;
    most = magnitude > most ? magnitude : most;
    negative |= value < 0.0f;
  }
  least = across_lanes(least, [](Words a, Words b) SW_TURN { return a < b ? a : b; });
  most = across_lanes(most, [](Ints a, Ints b) SW_TURN { return a > b ? a : b; });
  negative = across_lanes(negative, [](Ints a, Ints b) SW_TURN { return a | b; });
  return grid_for(int32_t(least[0] + 1), most[0], negative[0] != 0);
}

void close_state(void* buffer, int form, const float* values, const Span span, uint32_t multiplier) {
  if (form == kStateBFloat16) dither_into(static_cast<BFloat16*>(buffer), values, span, multiplier);
  if (form != kStateBlocks) return;
  Block* const block = static_cast<Block*>(buffer) + span.index / kBlock;
  const Grid grid = grid_of(values);
  block->grid = pack_grid(grid);
  for (int at = 0; at < kBlock; at += kLanes) {
    const Ints codes = to_code<Ints>(grid, load(values + at, kLanes), span.noise(at, multiplier));
    store_low_bits(block->codes + at, kLanes, (Words)codes);
  }
}

void fill_hashes(Words* hashes, uint32_t first) {
  Words counter;
  for (int lane = 0; lane < kLanes; ++lane) counter[lane] = first + lane;
  for (int at = 0; at < kBlock / kLanes; ++at, counter += kLanes) hashes[at] = hashed(counter);
}

template <class Rule>
void update_compact(const Update job, const Tile tile, double* sums) {
  alignas(64) float room[4][kBlock];
  Words hashes[kBlock / kLanes];
  Squares weight_squares, direction_squares;
  for (int64_t index = tile.start; index < tile.stop; index += kBlock) {
    const Span span{index, smaller(kBlock, tile.stop - index), hashes};
    if (is_stochastic(job)) fill_hashes(hashes, tile.factors.seed + uint32_t(index));
    float* const weights = open_weights(job, room[0], span);
    const float* const grads = Rule::kTrusts ? nullptr : open_any(job.grad, job.grad_dtype, room[1], span);
    float* const firsts = Rule::kStates > 0 ? open_state(job.first, job.state_form, room[2], span) : nullptr;
    float* const seconds = Rule::kStates > 1 ? open_state(job.second, job.state_form, room[3], span) : nullptr;
    span.each([&](int64_t at, int64_t lanes) SW_TURN {
      const auto read = [&](const float* buffer) SW_TURN {
        fetch_ahead(buffer + at);
        return load(buffer + at, lanes);
      };
      Floats weight = read(weights), grad{}, first{}, second{};
      if constexpr (!Rule::kTrusts) grad = read(grads);
      if constexpr (Rule::kStates > 0) first = read(firsts);
      if constexpr (Rule::kStates > 1) second = read(seconds);
      if constexpr (Rule::kMeasures) {
        const Floats direction = Rule::apply(tile.factors, grad, weight, first, second, SquareRoot{});
        weight_squares.add(int(at / kLanes % kVectors), weight);
        direction_squares.add(int(at / kLanes % kVectors), load(reinterpret_cast<const float*>(&direction), lanes));
      } else {
        Rule::apply(tile.factors, grad, weight, first, second, SquareRoot{});
        store(weights + at, lanes, weight);
      }
      if constexpr (!Rule::kTrusts && Rule::kStates > 0) store(firsts + at, lanes, first);
      if constexpr (!Rule::kTrusts && Rule::kStates > 1) store(seconds + at, lanes, second);
    });
    if (!Rule::kTrusts && Rule::kStates > 0) close_state(job.first, job.state_form, firsts, span, kFirstNoise);
    if (!Rule::kTrusts && Rule::kStates > 1) close_state(job.second, job.state_form, seconds, span, kSecondNoise);
    if (!Rule::kMeasures) close_weights(job, weights, span);
  }
  if (Rule::kMeasures) {
    sums[0] = weight_squares.total();
    sums[1] = direction_squares.total();
  }
}

}  // namespace
}  // namespace shardwise
