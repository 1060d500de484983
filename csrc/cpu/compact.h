// The update with smaller masters or moments. loops.cpp and wide.cpp each compile a copy.
// It goes a span at a time: widen into floats that stay in the first cache, apply the rule, and narrow again. The forms
// are chosen at run time, so there is one loop for each rule, and not one for each combination of types. Short loops
// are faster too: in one long chain of instructions, everything waits for the divisions.
#pragma once

#include "../common/formats.h"
#include "../common/table.h"
#include "sweep.h"

namespace shardwise {
namespace {

constexpr int kSpan = 4 * kBlock;

// Elements [index, index + count) of the buffers, of which there are at most kSpan.
struct Span {
  int64_t index, count;
  uint32_t seed;

  // Calls turn(offset, lanes).
  template <class Turn>
  SW_TURN void each(Turn turn) const {
    sweep<kLanes>(0, count, turn);
  }
};

// The words of one rounding, for one vector after another.
struct Noise {
  Words words;
  uint32_t stride;

  SW_TURN Noise(const Span& span, uint32_t multiplier) : words{}, stride(kLanes * multiplier) {
    SW_UNROLL for (int lane = 0; lane < kLanes; ++lane) words[lane] = lane * multiplier;
    words += (span.seed + uint32_t(span.index)) * multiplier;
  }

  SW_TURN Words next() {
    const Words current = words;
    words += stride;
    return current;
  }
};

SW_INLINE Floats load_joined(const BFloat16* weights, const int16_t* remainders, int64_t lanes) {
  const Floats weight = load(weights, lanes);
  return refreshed_by<BFloat16>(joined(weight, (Words)load_integers(remainders, lanes)), weight);
}

SW_INLINE void store_split(void* weights, int16_t* remainders, int64_t lanes, Floats master) {
  master = splittable<Words>(master);
  // The ties that are left all round up. With every bit set, a NaN is one again after the carry.
  store_halves(weights, remainders, lanes, (((Words)master + 0x8000) ^ 0x8000) | (Words)(master != master));
}

template <class T>
SW_INLINE void dither_into(T* buffer, const float* values, const Span& span, uint32_t multiplier) {
  T* const to = buffer + span.index;
  Noise noise(span, multiplier);
  span.each([&](int64_t at, int64_t lanes) SW_TURN {
    store(to + at, lanes, dithered(T{}, load(values + at, kLanes), noise.next()));
  });
}

// Each `open_` gives the floats to work on: the buffer's own if it has floats, and otherwise `room`, filled.

float* open_any(const void* buffer, int dtype, float* room, const Span& span) {
  if (dtype == kFloat32) return static_cast<float*>(const_cast<void*>(buffer)) + span.index;
  with_type(dtype, [&](auto type) {
    const auto* const from = static_cast<const decltype(type)*>(buffer) + span.index;
    span.each([=](int64_t at, int64_t lanes) SW_TURN { store(room + at, kLanes, load(from + at, lanes)); });
  });
  return room;
}

float* open_weights(const Update& job, float* room, const Span& span) {
  if (job.master == nullptr) return open_any(job.weights, job.weight_dtype, room, span);
  if (job.master_form == kMasterRemainder) {
    const BFloat16* const weights = static_cast<const BFloat16*>(job.weights) + span.index;
    const int16_t* const remainders = static_cast<const int16_t*>(job.master) + span.index;
    span.each([&](int64_t at, int64_t lanes) SW_TURN {
      store(room + at, kLanes, load_joined(weights + at, remainders + at, lanes));
    });
    return room;
  }
  const float* const master = static_cast<const float*>(job.master) + span.index;
  with_type(job.weight_dtype, [&](auto type) {
    using Weight = decltype(type);
    const Weight* const weights = static_cast<const Weight*>(job.weights) + span.index;
    span.each([=](int64_t at, int64_t lanes) SW_TURN {
      store(room + at, kLanes, refreshed_by<Weight>(load(master + at, lanes), load(weights + at, lanes)));
    });
  });
  return room;
}

template <class Weight>
SW_INLINE void close_weights_as(const Update& job, const float* values, const Span& span) {
  if (job.master == nullptr) return dither_into(static_cast<Weight*>(job.weights), values, span, kWeightNoise);
  Weight* const weights = static_cast<Weight*>(job.weights) + span.index;
  if (job.master_form == kMasterRemainder) {
    int16_t* const remainders = static_cast<int16_t*>(job.master) + span.index;
    return span.each([&](int64_t at, int64_t lanes) SW_TURN {
      store_split(weights + at, remainders + at, lanes, load(values + at, kLanes));
    });
  }
  float* const master = static_cast<float*>(job.master) + span.index;
  const bool splits = job.master_form == kMasterSplittable;
  span.each([&](int64_t at, int64_t lanes) SW_TURN {
    const Floats value = load(values + at, kLanes);
    store(weights + at, lanes, value);
    store(master + at, lanes, splits ? splittable<Words>(value) : value);
  });
}

void close_weights(const Update& job, const float* values, const Span& span) {
  if (job.weight_dtype == kBFloat16) close_weights_as<BFloat16>(job, values, span);
  if (job.weight_dtype == kFloat16) close_weights_as<Float16>(job, values, span);
}

// Calls body(grid). Each of the two copies of it knows whether there are signs.
template <class Body>
SW_INLINE void with_grid(int32_t bits, Body body) {
  const Grid grid = unpack_grid(bits);
  grid.sign ? body(Grid{grid.origin, grid.shift, 0x80}) : body(Grid{grid.origin, grid.shift, 0});
}

// Of 8-bit state whole blocks are opened and closed, also where the row ends within one.
float* open_state(void* buffer, int form, float* room, const Span& span) {
  if (form != kStateBlocks) return open_any(buffer, form == kStateFloat32 ? kFloat32 : kBFloat16, room, span);
  const Block* block = static_cast<const Block*>(buffer) + span.index / kBlock;
  for (int64_t first = 0; first < span.count; first += kBlock, ++block) {
    with_grid(block->grid, [&](const Grid grid) SW_TURN {
      SW_UNROLL for (int at = 0; at < kBlock; at += kLanes) {
        store(room + first + at, kLanes, from_code<Floats>(grid, (Words)load_integers(block->codes + at, kLanes)));
      }
    });
  }
  return room;
}

struct Extremes {
  int32_t least, most, signs;
};

SW_INLINE Extremes extremes_of(const float* block) {
  Words least = ~Words{};  // Less one, so that zeros come last.
  Ints most{}, signs{};
  SW_UNROLL for (int at = 0; at < kBlock; at += kLanes) {
    const Floats value = load(block + at, kLanes);
    const Ints magnitude = magnitude_of<Ints>(value);
    const Words below = (Words)magnitude - 1;
    least = below < least ? below : least;
    most = magnitude > most ? magnitude : most;
    signs |= (Ints)value;
  }
  return {int32_t(across_lanes(least, [](Words a, Words b) SW_TURN { return a < b ? a : b; })[0] + 1),
          across_lanes(most, [](Ints a, Ints b) SW_TURN { return a > b ? a : b; })[0],
          across_lanes(signs, [](Ints a, Ints b) SW_TURN { return a | b; })[0]};
}

SW_INLINE Grid grid_of(float* block) {
  Extremes found = extremes_of(block);
  if (__builtin_expect(found.most > 0x7f800000, 0)) {
    for (int at = 0; at < kBlock; ++at) block[at] = with_quiet_nans<int32_t>(block[at]);
    found = extremes_of(block);
  }
  return grid_for(found.least, found.most, found.signs < 0);
}

void close_state(void* buffer, int form, float* values, const Span& span, uint32_t multiplier) {
  if (form == kStateBFloat16) dither_into(static_cast<BFloat16*>(buffer), values, span, multiplier);
  if (form != kStateBlocks) return;
  Block* const blocks = static_cast<Block*>(buffer) + span.index / kBlock;
  const int64_t count = divide_up(span.count, kBlock);
  for (int b = 0; b < count; ++b) blocks[b].grid = pack_grid(grid_of(values + b * kBlock));
  Noise noise(span, multiplier);
  for (int b = 0; b < count; ++b) {
    with_grid(blocks[b].grid, [&](const Grid grid) SW_TURN {
      for (int first = 0; first < kBlock; first += 4 * kLanes) {
        const float* const from = values + b * kBlock + first;
        Ints codes[4];
        SW_UNROLL for (int v = 0; v < 4; ++v) {
          codes[v] = to_code<Ints>(grid, load(from + v * kLanes, kLanes), noise.next());
        }
        store_bytes(blocks[b].codes + first, codes);
      }
    });
  }
}

// A buffer, of which the rule's loop fetches the next span while it waits for its divisions.
struct Stream {
  uintptr_t address;
  int64_t bytes;  // For each block.

  SW_TURN void fetch(int64_t index) const {
    __builtin_prefetch(reinterpret_cast<void*>(address + uint64_t(index * bytes) / kBlock));
  }
};

SW_INLINE Stream stream_of(const void* buffer, bool has_floats) {
  return {reinterpret_cast<uintptr_t>(buffer), buffer == nullptr ? 0 : kBlock * (has_floats ? 4 : 2)};
}

SW_INLINE Stream state_stream(const void* buffer, int form) {
  if (form != kStateBlocks) return stream_of(buffer, form == kStateFloat32);
  return {reinterpret_cast<uintptr_t>(buffer), sizeof(Block)};
}

template <class Rule>
void update_compact(const Update job, const Tile tile, double* sums) {
  alignas(64) float room[4][kSpan];
  Squares weight_squares, direction_squares;
  const Stream weight_stream = stream_of(job.weights, job.weight_dtype == kFloat32);
  const Stream master_stream = job.master ? stream_of(job.master, job.master_form != kMasterRemainder) : weight_stream;
  const Stream grad_stream = stream_of(job.grad, job.grad_dtype == kFloat32);
  const Stream first_stream = state_stream(job.first, job.state_form);
  const Stream second_stream = state_stream(job.second, job.state_form);
  for (int64_t index = tile.start; index < tile.stop; index += kSpan) {
    const Span span{index, smaller(kSpan, tile.stop - index), tile.factors.seed};
    float* const weights = open_weights(job, room[0], span);
    const float* const grads = Rule::kTrusts ? nullptr : open_any(job.grad, job.grad_dtype, room[1], span);
    float* const firsts = Rule::kStates > 0 ? open_state(job.first, job.state_form, room[2], span) : nullptr;
    float* const seconds = Rule::kStates > 1 ? open_state(job.second, job.state_form, room[3], span) : nullptr;
    span.each([&](int64_t at, int64_t lanes) SW_TURN {
      if (at % 16 == 0) {
        const int64_t ahead = index + at + kSpan;
        weight_stream.fetch(ahead);
        master_stream.fetch(ahead);
        if (!Rule::kTrusts) grad_stream.fetch(ahead);
        if (Rule::kStates > 0) first_stream.fetch(ahead);
        if (Rule::kStates > 1) second_stream.fetch(ahead);
      }
      Floats weight = load(weights + at, lanes), grad{}, first{}, second{};
      if constexpr (!Rule::kTrusts) grad = load(grads + at, lanes);
      if constexpr (Rule::kStates > 0) first = load(firsts + at, lanes);
      if constexpr (Rule::kStates > 1) second = load(seconds + at, lanes);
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
