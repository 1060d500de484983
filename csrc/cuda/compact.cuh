// How a thread reads and writes its elements when masters or moments have a smaller form, which is chosen at run time.
// Loading is apart from decoding, so that a kernel can have all of its loads in flight together.
#pragma once

#include <type_traits>

#include "../common/formats.h"
#include "../common/rules.h"
#include "packs.cuh"

namespace shardwise {

constexpr int kWarp = 32;
// Four floats are the widest access, and most of an optimizer's buffers hold floats.
constexpr int kUpdateLanes = 4;
static_assert(kWarp * kUpdateLanes == kBlock, "one warp packs one block");

using Floats = Pack<float, kUpdateLanes>;
using Shorts = Pack<uint16_t, kUpdateLanes>;
using Codes = Pack<int8_t, kUpdateLanes>;
using Elements = Window<kUpdateLanes>;

// A kernel for any forms needs twice the registers of one that knows them, and so has half as many loads in flight.
// `settle` gives a job the values that it already has, as constants, from which the compiler drops the other forms.
// `kResidentBlocks` caps the registers, so that a multiprocessor holds that many blocks.
struct AnyForms {
  static constexpr int kResidentBlocks = 3;
  SW_INLINE void settle(Update&) {}
};

template <int kMaster, int kState>
struct BFloat16Forms {
#if __CUDA_ARCH__ == 750
  static constexpr int kResidentBlocks = 4;  // It has threads for no more.
#else
  static constexpr int kResidentBlocks = 5;
#endif

  static bool fit(const Update& job) {
    return job.weight_dtype == kBFloat16 && job.grad_dtype != kFloat16 && job.master_form == kMaster &&
           job.state_form == kState;
  }

  SW_INLINE void settle(Update& job) {
    job.weight_dtype = kBFloat16;
    job.grad_dtype = job.grad_dtype == kFloat32 ? kFloat32 : kBFloat16;
    job.master_form = kMaster;
    job.state_form = kState;
  }
};

// Calls run(forms) with the first of the types that fits the job, or else with AnyForms.
template <class... Forms, class Run>
static inline void with_first_fit(const Update& job, Run run) {
  if (!((Forms::fit(job) && (run(Forms{}), true)) || ...)) run(AnyForms{});
}

// Each kernel adds to the time of a build. So every rule has one for the default forms, and only Adam has more.
template <class Rule, class Run>
static inline void with_forms(const Update& job, Run run) {
  using Default = BFloat16Forms<kMasterRemainder, kStateFloat32>;
  if constexpr (std::is_same_v<Rule, Adam>) {
    with_first_fit<Default, BFloat16Forms<kMasterRemainder, kStateBFloat16>,
                   BFloat16Forms<kMasterRemainder, kStateBlocks>, BFloat16Forms<kMasterNone, kStateFloat32>,
                   BFloat16Forms<kMasterNone, kStateBFloat16>, BFloat16Forms<kMasterNone, kStateBlocks>>(job, run);
  } else {
    with_first_fit<Default>(job, run);
  }
}

// Only the members that the buffer's form has are set.
struct Loaded {
  Floats floats;
  Shorts shorts;
  Codes codes;
  int32_t grid;
};

static __device__ __forceinline__ Loaded load_any(const Elements& elements, const void* buffer, bool has_floats) {
  Loaded loaded{};
  if (has_floats) {
    loaded.floats = elements.load(static_cast<const float*>(buffer));
  } else {
    loaded.shorts = elements.load(static_cast<const uint16_t*>(buffer));
  }
  return loaded;
}

// Of 8-bit state the whole block is read and written, also where the row ends within it.
static __device__ __forceinline__ Loaded load_state(const Elements& elements, const void* buffer, int form) {
  if (form != kStateBlocks) return load_any(elements, buffer, form == kStateFloat32);
  const Block* const block = static_cast<const Block*>(buffer) + elements.index / kBlock;
  Loaded loaded{};
  loaded.codes = *reinterpret_cast<const Codes*>(block->codes + elements.index % kBlock);
  loaded.grid = block->grid;
  return loaded;
}

SW_INLINE float value_of(const Loaded& loaded, int dtype, int lane) {
  if (dtype == kFloat32) return loaded.floats.lanes[lane];
  const uint16_t bits = loaded.shorts.lanes[lane];
  return dtype == kBFloat16 ? decode(BFloat16{bits}) : decode(Float16{bits});
}

SW_INLINE uint16_t nearest(float x, int dtype) {
  BFloat16 brain;
  Float16 half;
  encode(x, brain);
  encode(x, half);
  return dtype == kBFloat16 ? brain.bits : half.bits;
}

SW_INLINE float state_of(const Loaded& loaded, int form, int lane) {
  if (form != kStateBlocks) return value_of(loaded, form == kStateFloat32 ? kFloat32 : kBFloat16, lane);
  return from_code<float>(unpack_grid(loaded.grid), uint32_t(loaded.codes.lanes[lane]));
}

SW_INLINE float weight_of(const Update& job, const Loaded& weights, const Loaded& master, int lane) {
  const float weight = value_of(weights, job.weight_dtype, lane);
  if (job.master_form == kMasterNone) return weight;
  const uint32_t remainder = uint32_t(int16_t(master.shorts.lanes[lane]));
  const float precise = job.master_form == kMasterRemainder ? joined(weight, remainder) : master.floats.lanes[lane];
  const bool is_half = job.weight_dtype == kFloat16;
  return refreshed(precise, is_half ? rounded<Float16>(precise) : rounded<BFloat16>(precise), weight);
}

static __device__ __forceinline__ void store_dithered(const Elements& elements, void* buffer, int dtype,
                                                      const Floats& values, uint32_t counter, uint32_t multiplier) {
  Shorts shorts;
#pragma unroll
  for (int lane = 0; lane < kUpdateLanes; ++lane) {
    const float x = values.lanes[lane];
    const uint32_t word = (counter + lane) * multiplier;
    const float kept = dtype == kFloat16 ? dithered(Float16{}, x, word) : dithered(BFloat16{}, x, word);
    shorts.lanes[lane] = nearest(kept, dtype);
  }
  elements.store(static_cast<uint16_t*>(buffer), shorts);
}

static __device__ __forceinline__ void store_weights(const Elements& elements, const Update& job, Floats values,
                                                     uint32_t counter) {
  if (job.weight_dtype == kFloat32) return elements.store(static_cast<float*>(job.weights), values);
  if (job.master_form == kMasterNone) {
    return store_dithered(elements, job.weights, job.weight_dtype, values, counter, kWeightNoise);
  }
  Shorts weights, remainders;
#pragma unroll
  for (int lane = 0; lane < kUpdateLanes; ++lane) {
    float& value = values.lanes[lane];
    if (job.master_form != kMasterFloat32) value = splittable<uint32_t>(value);
    weights.lanes[lane] = nearest(value, job.weight_dtype);
    remainders.lanes[lane] = uint16_t(bit_cast<uint32_t>(value));
  }
  elements.store(static_cast<uint16_t*>(job.weights), weights);
  if (job.master_form == kMasterRemainder) {
    elements.store(static_cast<uint16_t*>(job.master), remainders);
  } else {
    elements.store(static_cast<float*>(job.master), values);
  }
}

// Every thread of the warp must call it, and gets the result.
static __device__ __forceinline__ uint32_t warp_max(uint32_t value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const uint32_t other = __shfl_xor_sync(0xffffffffu, value, distance);
    value = other > value ? other : value;
  }
  return value;
}

static __device__ __forceinline__ Grid grid_of(const Floats& values) {
  uint32_t most = 0, least_negated = 0, negative = 0;
#pragma unroll
  for (int lane = 0; lane < kUpdateLanes; ++lane) {
    const uint32_t magnitude = magnitude_of<int32_t>(values.lanes[lane]);
    most = magnitude > most ? magnitude : most;
    least_negated = 0u - magnitude > least_negated ? 0u - magnitude : least_negated;  // Zeros come last.
    negative |= bit_cast<uint32_t>(values.lanes[lane]) >> 31;
  }
  least_negated = warp_max(least_negated);
  most = warp_max(most);
  return grid_for(int32_t(0u - least_negated), int32_t(most), warp_max(negative) != 0);
}

// For 8-bit state every thread of the warp must call it.
static __device__ __forceinline__ void store_state(const Elements& elements, void* buffer, int form,
                                                   Floats values, uint32_t counter, uint32_t multiplier) {
  if (form == kStateFloat32) return elements.store(static_cast<float*>(buffer), values);
  if (form == kStateBFloat16) return store_dithered(elements, buffer, kBFloat16, values, counter, multiplier);
#pragma unroll
  for (float& value : values.lanes) value = with_quiet_nans<int32_t>(value);
  const Grid grid = grid_of(values);
  Codes codes;
#pragma unroll
  for (int lane = 0; lane < kUpdateLanes; ++lane) {
    codes.lanes[lane] = int8_t(to_code<int32_t>(grid, values.lanes[lane], (counter + lane) * multiplier));
  }
  Block* const block = static_cast<Block*>(buffer) + elements.index / kBlock;
  *reinterpret_cast<Codes*>(block->codes + elements.index % kBlock) = codes;
  if (elements.index % kBlock == 0) block->grid = pack_grid(grid);
}

}  // namespace shardwise
