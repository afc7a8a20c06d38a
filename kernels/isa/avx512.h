// Vectors on x86-64 with AVX-512 F and BW. A vector is one register.
#pragma once

#if defined(__GNUC__) && !defined(__clang__)
// GCC 12 reports the placeholder operands inside its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <immintrin.h>
#endif

#include "prelude.h"

namespace tokenloom {
namespace {

constexpr int kFloatRows = 6, kFloatVecs = 4;
constexpr int kToNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

struct Vec {
  __m512 all;
};

TL_INLINE __m128i load_128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
TL_INLINE __m256i load_256(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }

TL_INLINE void fetch(const void* p) { _mm_prefetch(static_cast<const char*>(p), _MM_HINT_T0); }
TL_INLINE void fetch_far(const void* p) { _mm_prefetch(static_cast<const char*>(p), _MM_HINT_T1); }

TL_INLINE Vec splat(float x) { return {_mm512_set1_ps(x)}; }
TL_INLINE Vec load(const float* p) { return {_mm512_loadu_ps(p)}; }
TL_INLINE Vec load_f16(const uint16_t* p) { return {_mm512_cvtph_ps(load_256(p))}; }
TL_INLINE Vec load_bf16(const uint16_t* p) {
  return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_256(p)), 16))};
}
TL_INLINE void store(Vec x, float* p) { _mm512_storeu_ps(p, x.all); }
TL_INLINE void store_f16(Vec x, uint16_t* p) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm512_cvtps_ph(x.all, kToNearest));
}
TL_INLINE void store_integers(Vec x, int16_t* p) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(x.all)));
}
TL_INLINE void store_integers(Vec x, int8_t* p) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(x.all)));
}
TL_INLINE void store_words(Vec low, Vec high, uint8_t* p) {
  const __m512i shifted = _mm512_slli_epi32(_mm512_cvtps_epi32(high.all), 16);
  _mm512_storeu_si512(p, _mm512_or_si512(_mm512_cvtps_epi32(low.all), shifted));
}

TL_INLINE Vec operator+(Vec a, Vec b) { return {_mm512_add_ps(a.all, b.all)}; }
TL_INLINE Vec operator-(Vec a, Vec b) { return {_mm512_sub_ps(a.all, b.all)}; }
TL_INLINE Vec operator*(Vec a, Vec b) { return {_mm512_mul_ps(a.all, b.all)}; }
TL_INLINE Vec operator/(Vec a, Vec b) { return {_mm512_div_ps(a.all, b.all)}; }
TL_INLINE Vec max(Vec a, Vec b) { return {_mm512_max_ps(a.all, b.all)}; }
TL_INLINE Vec min(Vec a, Vec b) { return {_mm512_min_ps(a.all, b.all)}; }
TL_INLINE Vec fma(Vec a, Vec b, Vec c) { return {_mm512_fmadd_ps(a.all, b.all, c.all)}; }
TL_INLINE Vec abs(Vec x) { return {_mm512_abs_ps(x.all)}; }
template <int Distance>
TL_INLINE Vec exchange(Vec x) {
  if constexpr (Distance == 8) return {_mm512_shuffle_f32x4(x.all, x.all, 0x4e)};
  if constexpr (Distance == 4) return {_mm512_shuffle_f32x4(x.all, x.all, 0xb1)};
  if constexpr (Distance == 2) return {_mm512_permute_ps(x.all, 0x4e)};
  if constexpr (Distance == 1) return {_mm512_permute_ps(x.all, 0xb1)};
}
TL_INLINE float first_lane(Vec x) { return _mm512_cvtss_f32(x.all); }
TL_INLINE Vec if_bit(uint16_t bits, Vec yes, Vec no) { return {_mm512_mask_blend_ps(bits, no.all, yes.all)}; }
TL_INLINE Vec if_less(Vec a, Vec b, Vec yes, Vec no) {
  return if_bit(_mm512_cmp_ps_mask(a.all, b.all, _CMP_LT_OQ), yes, no);
}
TL_INLINE Vec nearest(Vec x) { return {_mm512_roundscale_ps(x.all, kToNearest)}; }
TL_INLINE Vec times_power_of_two(Vec x, Vec n) { return {_mm512_scalef_ps(x.all, n.all)}; }
TL_INLINE bool any_less(Vec a, Vec b) { return _mm512_cmp_ps_mask(a.all, b.all, _CMP_LT_OQ) != 0; }

struct Bytes {
  __m512i all;
};

TL_INLINE Vec load_u8(const uint8_t* p) { return {_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(load_128(p)))}; }
TL_INLINE Vec load_i8(const uint8_t* p) { return {_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_128(p)))}; }
TL_INLINE Vec load_e5m3(const uint8_t* p) {
  return {_mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepu8_epi16(load_128(p)), 7))};
}
TL_INLINE Bytes load_bytes(const uint8_t* p) { return {_mm512_load_si512(p)}; }
TL_INLINE void store_bytes(Bytes x, uint8_t* p) { _mm512_store_si512(p, x.all); }
TL_INLINE Bytes operator|(Bytes a, Bytes b) { return {_mm512_or_si512(a.all, b.all)}; }
TL_INLINE Bytes bits_of(Bytes x, int shift, char mask) {
  if (shift != 0) x.all = shift > 0 ? _mm512_srli_epi16(x.all, shift) : _mm512_slli_epi16(x.all, -shift);
  return {_mm512_and_si512(x.all, _mm512_set1_epi8(mask))};
}
TL_INLINE Bytes look_up(const uint8_t (&table)[16], Bytes indices) {
  const __m512i tables = _mm512_broadcast_i32x4(load_128(table));
  return {_mm512_shuffle_epi8(tables, indices.all)};
}
TL_INLINE Bytes times_low_nibbles(Bytes x, const uint8_t* p) {
  const __m512i bytes = _mm512_cvtepu8_epi32(load_128(p));
  const __m512i twice = _mm512_or_si512(bytes, _mm512_slli_epi32(bytes, 16));
  return {_mm512_mullo_epi16(x.all, _mm512_and_si512(twice, _mm512_set1_epi16(15)))};
}

struct Ints {
  __m512i all;
};
using Words = Ints;

TL_INLINE Ints splat_int(int32_t x) { return {_mm512_set1_epi32(x)}; }
TL_INLINE Vec to_floats(Ints x) { return {_mm512_cvtepi32_ps(x.all)}; }
TL_INLINE Vec as_floats(Ints x) { return {_mm512_castsi512_ps(x.all)}; }
TL_INLINE Words load_words(const int16_t* p) { return {_mm512_loadu_si512(p)}; }
TL_INLINE Words load_words(const int8_t* p) { return {_mm512_cvtepi8_epi16(load_256(p))}; }
TL_INLINE Words splat_pair(const int16_t* p) { return splat_int(word_at(p)); }

}  // namespace
}  // namespace tokenloom
