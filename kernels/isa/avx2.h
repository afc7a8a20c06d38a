// Vectors on x86-64 with AVX2, FMA and F16C. A vector is two registers.
#pragma once

#include <immintrin.h>

#include "prelude.h"

namespace tokenloom {
namespace {

constexpr int kFloatRows = 6, kFloatVecs = 1;

struct Vec {
  __m256 low, high;
};
struct Ints {
  __m256i low, high;
};

TL_INLINE __m128i load_64(const void* p) { return _mm_loadl_epi64(static_cast<const __m128i*>(p)); }
TL_INLINE __m128i load_128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
TL_INLINE __m256i load_256(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }
TL_INLINE void store_128(__m128i x, void* p) { _mm_storeu_si128(static_cast<__m128i*>(p), x); }
TL_INLINE void store_256(__m256i x, void* p) { _mm256_storeu_si256(static_cast<__m256i*>(p), x); }

TL_INLINE void fetch(const void* p) { _mm_prefetch(static_cast<const char*>(p), _MM_HINT_T0); }
TL_INLINE void fetch_far(const void* p) { _mm_prefetch(static_cast<const char*>(p), _MM_HINT_T1); }

TL_INLINE Vec splat(float x) { return {_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
TL_INLINE Vec load(const float* p) { return {_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)}; }
TL_INLINE Vec load_f16(const uint16_t* p) {
  return {_mm256_cvtph_ps(load_128(p)), _mm256_cvtph_ps(load_128(p + 8))};
}
TL_INLINE Vec load_bf16(const uint16_t* p) {
  const auto widen = [](__m128i x) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(x), 16));
  };
  return {widen(load_128(p)), widen(load_128(p + 8))};
}
TL_INLINE void store(Vec x, float* p) { _mm256_storeu_ps(p, x.low), _mm256_storeu_ps(p + 8, x.high); }
TL_INLINE void store_f16(Vec x, uint16_t* p) {
  store_128(_mm256_cvtps_ph(x.low, _MM_FROUND_TO_NEAREST_INT), p);
  store_128(_mm256_cvtps_ph(x.high, _MM_FROUND_TO_NEAREST_INT), p + 8);
}

TL_INLINE __m256i to_int16(Vec x) {
  return _mm256_permute4x64_epi64(_mm256_packs_epi32(_mm256_cvtps_epi32(x.low), _mm256_cvtps_epi32(x.high)),
                                  0xd8);
}
TL_INLINE void store_integers(Vec x, int16_t* p) { store_256(to_int16(x), p); }
TL_INLINE void store_integers(Vec x, int8_t* p) {
  const __m256i wide = to_int16(x);
  store_128(_mm_packs_epi16(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)), p);
}
TL_INLINE void store_words(Vec low, Vec high, uint8_t* p) {
  const auto join = [](__m256 a, __m256 b) {
    return _mm256_or_si256(_mm256_cvtps_epi32(a), _mm256_slli_epi32(_mm256_cvtps_epi32(b), 16));
  };
  store_256(join(low.low, high.low), p);
  store_256(join(low.high, high.high), p + 32);
}

TL_INLINE Vec operator+(Vec a, Vec b) { return {_mm256_add_ps(a.low, b.low), _mm256_add_ps(a.high, b.high)}; }
TL_INLINE Vec operator-(Vec a, Vec b) { return {_mm256_sub_ps(a.low, b.low), _mm256_sub_ps(a.high, b.high)}; }
TL_INLINE Vec operator*(Vec a, Vec b) { return {_mm256_mul_ps(a.low, b.low), _mm256_mul_ps(a.high, b.high)}; }
TL_INLINE Vec operator/(Vec a, Vec b) { return {_mm256_div_ps(a.low, b.low), _mm256_div_ps(a.high, b.high)}; }
TL_INLINE Vec max(Vec a, Vec b) { return {_mm256_max_ps(a.low, b.low), _mm256_max_ps(a.high, b.high)}; }
TL_INLINE Vec min(Vec a, Vec b) { return {_mm256_min_ps(a.low, b.low), _mm256_min_ps(a.high, b.high)}; }
TL_INLINE Vec fma(Vec a, Vec b, Vec c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}
TL_INLINE Vec abs(Vec x) {
  const __m256 sign = _mm256_set1_ps(-0.0f);
  return {_mm256_andnot_ps(sign, x.low), _mm256_andnot_ps(sign, x.high)};
}
template <int Distance>
TL_INLINE Vec exchange(Vec x) {
  if constexpr (Distance == 8) return {x.high, x.low};
  if constexpr (Distance == 4)
    return {_mm256_permute2f128_ps(x.low, x.low, 1), _mm256_permute2f128_ps(x.high, x.high, 1)};
  if constexpr (Distance == 2) return {_mm256_permute_ps(x.low, 0x4e), _mm256_permute_ps(x.high, 0x4e)};
  if constexpr (Distance == 1) return {_mm256_permute_ps(x.low, 0xb1), _mm256_permute_ps(x.high, 0xb1)};
}
TL_INLINE float first_lane(Vec x) { return _mm256_cvtss_f32(x.low); }
TL_INLINE Vec less(Vec a, Vec b) {
  return {_mm256_cmp_ps(a.low, b.low, _CMP_LT_OQ), _mm256_cmp_ps(a.high, b.high, _CMP_LT_OQ)};
}
TL_INLINE Vec by_sign(Vec signs, Vec yes, Vec no) {
  return {_mm256_blendv_ps(no.low, yes.low, signs.low), _mm256_blendv_ps(no.high, yes.high, signs.high)};
}
TL_INLINE Vec if_less(Vec a, Vec b, Vec yes, Vec no) { return by_sign(less(a, b), yes, no); }
TL_INLINE Vec if_bit(uint16_t bits, Vec yes, Vec no) {
  const auto signs = [](int eight) {
    const __m256i shifts = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
    return _mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_set1_epi32(eight), shifts));
  };
  return by_sign({signs(bits), signs(bits >> 8)}, yes, no);
}
TL_INLINE Vec nearest(Vec x) {
  constexpr int kMode = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  return {_mm256_round_ps(x.low, kMode), _mm256_round_ps(x.high, kMode)};
}
TL_INLINE Vec times_power_of_two(Vec x, Vec n) {
  const auto power = [](__m256 e) {
    return _mm256_castsi256_ps(
        _mm256_slli_epi32(_mm256_add_epi32(_mm256_cvtps_epi32(e), _mm256_set1_epi32(127)), 23));
  };
  return x * Vec{power(n.low), power(n.high)};
}
TL_INLINE bool any_less(Vec a, Vec b) {
  const Vec signs = less(a, b);
  return _mm256_movemask_ps(_mm256_or_ps(signs.low, signs.high)) != 0;
}

using Bytes = Ints;

TL_INLINE Vec load_u8(const uint8_t* p) {
  const auto widen = [](const void* eight) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(load_64(eight)));
  };
  return {widen(p), widen(p + 8)};
}
TL_INLINE Vec load_i8(const uint8_t* p) {
  const auto widen = [](const void* eight) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_64(eight)));
  };
  return {widen(p), widen(p + 8)};
}
TL_INLINE Vec load_e5m3(const uint8_t* p) {
  const __m256i halves = _mm256_slli_epi16(_mm256_cvtepu8_epi16(load_128(p)), 7);
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
          _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}
TL_INLINE Bytes load_bytes(const uint8_t* p) { return {load_256(p), load_256(p + 32)}; }
TL_INLINE void store_bytes(Bytes x, uint8_t* p) { store_256(x.low, p), store_256(x.high, p + 32); }
TL_INLINE Bytes operator|(Bytes a, Bytes b) {
  return {_mm256_or_si256(a.low, b.low), _mm256_or_si256(a.high, b.high)};
}
TL_INLINE __m256i bits_of(__m256i x, int shift, char mask) {
  if (shift != 0) x = shift > 0 ? _mm256_srli_epi16(x, shift) : _mm256_slli_epi16(x, -shift);
  return _mm256_and_si256(x, _mm256_set1_epi8(mask));
}
TL_INLINE Bytes bits_of(Bytes x, int shift, char mask) {
  return {bits_of(x.low, shift, mask), bits_of(x.high, shift, mask)};
}
TL_INLINE Bytes look_up(const uint8_t (&table)[16], Bytes indices) {
  const __m256i tables = _mm256_broadcastsi128_si256(load_128(table));
  return {_mm256_shuffle_epi8(tables, indices.low), _mm256_shuffle_epi8(tables, indices.high)};
}
TL_INLINE Bytes times_low_nibbles(Bytes x, const uint8_t* p) {
  const auto times = [](__m256i eight, const uint8_t* bytes) {
    const __m256i twice = _mm256_setr_epi16(0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7);
    const __m256i spread = _mm256_shuffle_epi8(_mm256_broadcastq_epi64(load_64(bytes)), twice);
    return _mm256_mullo_epi16(eight, _mm256_and_si256(spread, _mm256_set1_epi16(15)));
  };
  return {times(x.low, p), times(x.high, p + 8)};
}

using Words = Ints;

TL_INLINE Ints splat_int(int32_t x) { return {_mm256_set1_epi32(x), _mm256_set1_epi32(x)}; }
TL_INLINE Vec to_floats(Ints x) { return {_mm256_cvtepi32_ps(x.low), _mm256_cvtepi32_ps(x.high)}; }
TL_INLINE Vec as_floats(Ints x) { return {_mm256_castsi256_ps(x.low), _mm256_castsi256_ps(x.high)}; }
TL_INLINE Words load_words(const int16_t* p) { return {load_256(p), load_256(p + 16)}; }
TL_INLINE Words load_words(const int8_t* p) {
  return {_mm256_cvtepi8_epi16(load_128(p)), _mm256_cvtepi8_epi16(load_128(p + 16))};
}
TL_INLINE Words splat_pair(const int16_t* p) { return splat_int(word_at(p)); }

}  // namespace
}  // namespace tokenloom
