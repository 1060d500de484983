// Vectors of floats, and how each storage type is loaded into one and rounded out of one.
// Explicit vector types, so that speed does not hang on a compiler's auto-vectoriser or its alias analysis.
#pragma once

#include <string.h>

#include "../common/maths.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace shardwise {
namespace {

#if defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(SW_ONLY_COMPACT)
#define SW_AVX512
constexpr int kLanes = 16;
#elif defined(__AVX2__) && defined(__F16C__) && defined(__FMA__)
#define SW_AVX2
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef double Doubles __attribute__((vector_size(4 * kLanes)));  // Half as many lanes.
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

SW_INLINE Words widen(Shorts x) {
#if defined(SW_AVX512)
  return (Words)_mm512_cvtepu16_epi32((__m256i)x);
#elif defined(SW_AVX2)
  return (Words)_mm256_cvtepu16_epi32((__m128i)x);
#else
  return __builtin_convertvector(x, Words);
#endif
}

SW_INLINE Shorts narrow(Words x) {
#if defined(SW_AVX512)
  return (Shorts)_mm512_cvtepi32_epi16((__m512i)x);
#elif defined(SW_AVX2)
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
#else
  return __builtin_convertvector(x, Shorts);
#endif
}

SW_INLINE void to_doubles(Floats x, Doubles& low, Doubles& high) {
#if defined(SW_AVX512)
  low = _mm512_cvtps_pd(_mm512_castps512_ps256(x));
  high = _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1));
#elif defined(SW_AVX2)
  low = _mm256_cvtps_pd(_mm256_castps256_ps128(x));
  high = _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1));
#elif defined(__SSE2__)
  low = _mm_cvtps_pd(x);
  high = _mm_cvtps_pd(_mm_movehl_ps(x, x));
#elif defined(__aarch64__)
  low = (Doubles)vcvt_f64_f32(vget_low_f32((float32x4_t)x));
  high = (Doubles)vcvt_high_f64_f32((float32x4_t)x);
#else
  low = Doubles{x[0], x[1]};
  high = Doubles{x[2], x[3]};
#endif
}

// In double precision the square of any finite float is exact and finite, so fusing changes no bit.
SW_INLINE Doubles add_square(Doubles sum, Doubles x) {
#ifdef SW_AVX2
  return _mm256_fmadd_pd(x, x, sum);
#else
  return sum + x * x;
#endif
}

struct SquareRoot {
  Floats operator()(Floats x) const {
#if defined(SW_AVX512)
    return _mm512_sqrt_ps(x);
#elif defined(SW_AVX2)
    return _mm256_sqrt_ps(x);
#elif defined(__SSE2__)
    return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
    return (Floats)vsqrtq_f32((float32x4_t)x);
#else
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
#endif
  }
};

// Format<T>::Bits holds kLanes values of T. Encoding rounds to nearest, ties to even.
template <class T>
struct Format;

template <>
struct Format<float> {
  typedef Floats Bits;
  SW_INLINE Floats decode(Floats x) { return x; }
  SW_INLINE Floats encode(Floats x) { return x; }
};

template <>
struct Format<BFloat16> {
  typedef Shorts Bits;
  SW_INLINE Floats decode(Shorts x) { return (Floats)(widen(x) << 16); }
  SW_INLINE Shorts encode(Floats x) { return narrow(round_into_upper_half(x) >> 16); }
  SW_INLINE Words round_into_upper_half(Floats x) {
    const Words bits = (Words)x;
    // The carry could turn a NaN into infinity or zero, but with every bit set it is a NaN again.
    return (bits + 0x7fff + ((bits >> 16) & 1)) | (Words)(x != x);
  }
};

template <>
struct Format<Float16> {
  typedef Shorts Bits;
#if defined(SW_AVX512)
  SW_INLINE Floats decode(Shorts x) { return _mm512_cvtph_ps((__m256i)x); }
  SW_INLINE Shorts encode(Floats x) { return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(SW_AVX2)
  SW_INLINE Floats decode(Shorts x) { return _mm256_cvtph_ps((__m128i)x); }
  SW_INLINE Shorts encode(Floats x) { return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__)
  SW_INLINE Floats decode(Shorts x) { return (Floats)vcvt_f32_f16((float16x4_t)x); }
  SW_INLINE Shorts encode(Floats x) { return (Shorts)vcvt_f16_f32((float32x4_t)x); }
#else
  static constexpr int32_t kRebias = (127 - 15) << 23;

  SW_INLINE Floats decode(Shorts x) {
    const Words bits = widen(x);
    const Ints magnitude = (Ints)(bits & 0x7fff);
    const Ints normal = (magnitude << 13) + kRebias;
    const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
    const Ints finite = magnitude < 0x0400 ? subnormal : normal;
    return (Floats)((Words)(magnitude < 0x7c00 ? finite : normal | 0x7f800000) | ((bits & 0x8000) << 16));
  }

  SW_INLINE Shorts encode(Floats x) {
    const Ints magnitude = (Ints)x & 0x7fffffff;
    const Ints normal = (magnitude - kRebias + 0x0fff + ((magnitude >> 13) & 1)) >> 13;
    // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    const Ints subnormal = (Ints)((Floats)magnitude + 0.5f) - 0x3f000000;
    const Ints finite = magnitude < 0x38800000 ? subnormal : normal;
    const Ints beyond = x == x ? Ints{} + 0x7c00 : Ints{} + 0x7e00;
    return narrow((Words)(magnitude < 0x47800000 ? finite : beyond) | (((Words)x >> 16) & 0x8000));
  }
#endif
};

// Loops pass a constant `count` except on their last turn. Missing lanes read as zero and are not written.
// memcpy makes any alignment legal.
template <class T>
SW_INLINE Floats load(const T* from, int64_t count) {
  typename Format<T>::Bits bits{};
  if (count >= kLanes) {
    memcpy(&bits, from, sizeof bits);
  } else if (count > 0) {
    memcpy(&bits, from, count * sizeof(T));
  }
  return Format<T>::decode(bits);
}

template <class T>
SW_INLINE void store(T* to, int64_t count, Floats x) {
  const typename Format<T>::Bits bits = Format<T>::encode(x);
  if (count >= kLanes) {
    memcpy(to, &bits, sizeof bits);
  } else if (count > 0) {
    memcpy(to, &bits, count * sizeof(T));
  }
}

// T is int16_t or int8_t.
template <class T>
SW_INLINE Ints load_integers(const T* from, int64_t count) {
  typedef T Narrow __attribute__((vector_size(sizeof(T) * kLanes)));
  Narrow narrow{};
  memcpy(&narrow, from, count >= kLanes ? sizeof narrow : count * sizeof(T));
#if defined(SW_AVX512)
  if constexpr (sizeof(T) == 2) {
    return (Ints)_mm512_cvtepi16_epi32((__m256i)narrow);
  } else {
    return (Ints)_mm512_cvtepi8_epi32((__m128i)narrow);
  }
#elif defined(SW_AVX2)
  if constexpr (sizeof(T) == 2) {
    return (Ints)_mm256_cvtepi16_epi32((__m128i)narrow);
  } else {
    return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)narrow));
  }
#else
  return __builtin_convertvector(narrow, Ints);
#endif
}

SW_INLINE void store_halves(void* high, void* low, int64_t count, Words x) {
#if defined(SW_AVX512)
  typedef uint16_t Places __attribute__((vector_size(64)));
  const Places order{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                     1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  const __m512i sorted = _mm512_permutexvar_epi16((__m512i)order, (__m512i)x);
  const __m256i lows = _mm512_castsi512_si256(sorted), highs = _mm512_extracti64x4_epi64(sorted, 1);
#elif defined(SW_AVX2)
  const __m256i order = _mm256_broadcastsi128_si256(_mm_set_epi64x(0x0f0e0b0a07060302, 0x0d0c090805040100));
  const __m256i sorted = _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)x, order), 0xd8);
  const __m128i lows = _mm256_castsi256_si128(sorted), highs = _mm256_extracti128_si256(sorted, 1);
#else
  const Shorts lows = narrow(x), highs = narrow(x >> 16);
#endif
  memcpy(high, &highs, 2 * smaller(count, kLanes));
  memcpy(low, &lows, 2 * smaller(count, kLanes));
}

// Four vectors, whose lanes are in [0, 256).
SW_INLINE void store_bytes(void* to, const Ints (&x)[4]) {
#if defined(SW_AVX512)
  const __m512i first = _mm512_packus_epi32((__m512i)x[0], (__m512i)x[1]);
  const __m512i mixed = _mm512_packus_epi16(first, _mm512_packus_epi32((__m512i)x[2], (__m512i)x[3]));
  const Ints order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  const __m512i bytes = _mm512_permutexvar_epi32((__m512i)order, mixed);
#elif defined(SW_AVX2)
  const __m256i first = _mm256_packus_epi32((__m256i)x[0], (__m256i)x[1]);
  const __m256i mixed = _mm256_packus_epi16(first, _mm256_packus_epi32((__m256i)x[2], (__m256i)x[3]));
  const __m256i bytes = _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#elif defined(__SSE2__)
  const __m128i first = _mm_packs_epi32((__m128i)x[0], (__m128i)x[1]);
  const __m128i bytes = _mm_packus_epi16(first, _mm_packs_epi32((__m128i)x[2], (__m128i)x[3]));
#else
  uint8_t bytes[4 * kLanes];
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = uint8_t(x[i / kLanes][i % kLanes]);
#endif
  memcpy(to, &bytes, sizeof bytes);
}

// Lane 0 of the result combines all lanes.
template <class Vector, class Combine>
SW_INLINE Vector across_lanes(Vector x, Combine combine) {
#if defined(SW_AVX512)
  x = combine(x, (Vector)_mm512_shuffle_i32x4((__m512i)x, (__m512i)x, 0x4e));
  x = combine(x, (Vector)_mm512_shuffle_i32x4((__m512i)x, (__m512i)x, 0xb1));
  x = combine(x, (Vector)_mm512_shuffle_epi32((__m512i)x, _MM_PERM_BADC));
  return combine(x, (Vector)_mm512_shuffle_epi32((__m512i)x, _MM_PERM_CDAB));
#elif defined(SW_AVX2)
  x = combine(x, Vector{x[4], x[5], x[6], x[7], x[0], x[1], x[2], x[3]});
  x = combine(x, (Vector)_mm256_shuffle_epi32((__m256i)x, 0x4e));
  return combine(x, (Vector)_mm256_shuffle_epi32((__m256i)x, 0xb1));
#else
  x = combine(x, Vector{x[2], x[3], x[0], x[1]});
  return combine(x, Vector{x[1], x[0], x[3], x[2]});
#endif
}

template <class T>
SW_INLINE Floats rounded(Floats x) {
  return Format<T>::decode(Format<T>::encode(x));
}

// Spares the shuffles of narrowing and widening again.
template <>
inline Floats rounded<BFloat16>(Floats x) {
  return (Floats)(Format<BFloat16>::round_into_upper_half(x) & 0xffff0000);
}

template <class T>
SW_INLINE Floats refreshed_by(Floats master, Floats weight) {
  return refreshed(master, rounded<T>(master), weight);
}

#if defined(SW_AVX2) || defined(SW_AVX512)
// Edits are rare, and a number less than half a step from the weight is sure to round to it. A branch on that takes
// the rounding off the update's chain of dependent instructions.
template <>
inline Floats refreshed_by<BFloat16>(Floats master, Floats weight) {
  const Words distance = (Words)master - (Words)weight + 0x7fff;
#ifdef SW_AVX512
  const __mmask16 near = _mm512_cmple_epu32_mask((__m512i)distance, _mm512_set1_epi32(0xfffe));
  const bool is_sure = _mm512_mask_cmp_ps_mask(near, master, master, _CMP_ORD_Q) == 0xffff;
#else
  const bool is_sure = _mm256_movemask_ps((Floats)((distance > 0xfffe) | (master != master))) == 0;
#endif
  if (__builtin_expect(is_sure, 1)) return master;
  return refreshed(master, rounded<BFloat16>(master), weight);
}
#endif

}  // namespace
}  // namespace shardwise
