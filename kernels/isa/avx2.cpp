// x86-64 with AVX2 but no VNNI.
#include "avx2.h"

namespace tokenloom {
namespace {

// Left alone, a compiler reorders a block's integer additions into a tree that overflows the registers.
TL_INLINE void pin(Ints& sum) {
#ifdef __GNUC__
  __m256i low = sum.low, high = sum.high;  // or the whole tile would be kept in memory
  __asm__ volatile("" : "+x"(low), "+x"(high));
  sum = {low, high};
#else
  (void)sum;
#endif
}

TL_INLINE void add_pairs(Ints& sum, Words a, Words b) {
  sum.low = _mm256_add_epi32(sum.low, _mm256_madd_epi16(a.low, b.low));
  sum.high = _mm256_add_epi32(sum.high, _mm256_madd_epi16(a.high, b.high));
  pin(sum);
}

// `vpmaddubsw` sums pairs of products in 16 bits, and `reach` in loops/prepare.h sees to it that they fit.
// With 8-bit codes each pair is widened at once; with narrower ones several groups are summed first.
template <int Bits>
struct Dot {
  static constexpr int kRows = 4, kWholePanelRows = 1;
  using InWords = Dot<4>;  // whose sums stay in 16 bits until they are widened

  TL_INLINE static __m256i widen(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }
  TL_INLINE static Bytes weights(Bytes codes) { return codes; }
  TL_INLINE static Ints start(int32_t first) { return splat_int(Bits == 8 ? first : 0); }
  TL_INLINE static void add(Ints& sum, const Bytes& weights, const int8_t* four) {
    const __m256i inputs = _mm256_set1_epi32(word_at(four));
    const auto plus = [&](__m256i before, __m256i eight) {
      const __m256i pairs = _mm256_maddubs_epi16(eight, inputs);
      return Bits == 8 ? _mm256_add_epi32(before, widen(pairs)) : _mm256_add_epi16(before, pairs);
    };
    sum = {plus(sum.low, weights.low), plus(sum.high, weights.high)};
    pin(sum);
  }
  TL_INLINE static void add_widened(Ints& sum, Words words) { add_pairs(sum, words, splat_int(0x10001)); }
  TL_INLINE static Ints finish(Ints sum, int32_t first) {
    const auto total = [&](__m256i eight) {
      return _mm256_add_epi32(widen(eight), _mm256_set1_epi32(first));
    };
    return Bits == 8 ? sum : Ints{total(sum.low), total(sum.high)};
  }
};

}  // namespace
}  // namespace tokenloom

#include "../loops/all.h"

const tokenloom::Loops tokenloom::kAvx2Loops = loops_named("avx2");
