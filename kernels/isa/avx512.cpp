// x86-64 with AVX-512 but no VNNI. The dot products are those of avx2.cpp, twice as wide.
#include "avx512.h"

namespace tokenloom {
namespace {

TL_INLINE void pin(Ints& sum) {
#ifdef __GNUC__
  __m512i own = sum.all;
  __asm__ volatile("" : "+v"(own));
  sum.all = own;
#else
  (void)sum;
#endif
}

TL_INLINE void add_pairs(Ints& sum, Words a, Words b) {
  sum.all = _mm512_add_epi32(sum.all, _mm512_madd_epi16(a.all, b.all));
  pin(sum);
}

template <int Bits>
struct Dot {
  static constexpr int kRows = 6, kWholePanelRows = kRows;
  using InWords = Dot<4>;  // whose sums stay in 16 bits until they are widened

  TL_INLINE static __m512i widen(__m512i pairs) { return _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)); }
  TL_INLINE static Bytes weights(Bytes codes) { return codes; }
  TL_INLINE static Ints start(int32_t first) { return splat_int(Bits == 8 ? first : 0); }
  TL_INLINE static void add(Ints& sum, Bytes weights, const int8_t* four) {
    const __m512i pairs = _mm512_maddubs_epi16(weights.all, _mm512_set1_epi32(word_at(four)));
    sum.all = Bits == 8 ? _mm512_add_epi32(sum.all, widen(pairs)) : _mm512_add_epi16(sum.all, pairs);
    pin(sum);
  }
  TL_INLINE static void add_widened(Ints& sum, Words words) { add_pairs(sum, words, splat_int(0x10001)); }
  TL_INLINE static Ints finish(Ints sum, int32_t first) {
    return Bits == 8 ? sum : Ints{_mm512_add_epi32(widen(sum.all), _mm512_set1_epi32(first))};
  }
};

}  // namespace
}  // namespace tokenloom

#include "../loops/all.h"

const tokenloom::Loops tokenloom::kAvx512Loops = loops_named("avx512");
