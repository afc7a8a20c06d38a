// x86-64 with VNNI on 256 bits but no AVX-512, as in Intel's desktop and laptop processors since 2021.
#include "avx2.h"

namespace tokenloom {
namespace {

// The instructions are spelled out because GCC copies a sum between registers around each intrinsic.
// The braces ask for the encoding without AVX-512.
TL_INLINE __m256i plus_word_products(__m256i sum, __m256i a, __m256i b) {
#ifdef __GNUC__
  __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  sum = _mm256_dpwssd_avx_epi32(sum, a, b);
#endif
  return sum;
}

TL_INLINE __m256i plus_byte_products(__m256i sum, __m256i weights, __m256i inputs) {
#ifdef __GNUC__
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
#else
  sum = _mm256_dpbusd_avx_epi32(sum, weights, inputs);
#endif
  return sum;
}

TL_INLINE void add_pairs(Ints& sum, Words a, Words b) {
  sum = {plus_word_products(sum.low, a.low, b.low), plus_word_products(sum.high, a.high, b.high)};
}

template <int Bits>
struct Dot {
  static constexpr int kRows = 6, kWholePanelRows = 1;

  TL_INLINE static Bytes weights(Bytes codes) { return codes; }
  TL_INLINE static Ints start(int32_t first) { return splat_int(first); }
  TL_INLINE static void add(Ints& sum, const Bytes& weights, const int8_t* four) {
    const __m256i inputs = _mm256_set1_epi32(word_at(four));
    sum = {plus_byte_products(sum.low, weights.low, inputs),
           plus_byte_products(sum.high, weights.high, inputs)};
  }
  TL_INLINE static Ints finish(Ints sum, int32_t) { return sum; }
};

}  // namespace
}  // namespace tokenloom

#include "../loops/all.h"

const tokenloom::Loops tokenloom::kAvxVnniLoops = loops_named("avx-vnni");
