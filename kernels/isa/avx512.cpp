// x86-64 with AVX-512 but no VNNI. The dot products are those of avx2.cpp, twice as wide.
#include "avx512.h"

namespace tokenloom {
namespace {

template <int Bits>
struct Dot : ByteDot {
  static constexpr int kRows = 6, kWholePanelRows = kRows;
  static constexpr bool kPairsSaturate = Bits > 4;

  TL_INLINE static __m512i widen(__m512i pairs) { return _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)); }
  TL_INLINE static __m512i start(int32_t offset) { return _mm512_set1_epi32(Bits == 8 ? offset : 0); }
  TL_INLINE static void add(__m512i& sum, __m512i weights, const int8_t* four) {
    const __m512i pairs = _mm512_maddubs_epi16(weights, _mm512_set1_epi32(word_at(four)));
    sum = Bits == 8 ? _mm512_add_epi32(sum, widen(pairs)) : _mm512_add_epi16(sum, pairs);
#ifdef __GNUC__
    __asm__ volatile("" : "+v"(sum));
#endif
  }
  TL_INLINE static Vec finish(__m512i sum, int32_t offset) {
    return {_mm512_cvtepi32_ps(Bits == 8 ? sum : _mm512_add_epi32(widen(sum), _mm512_set1_epi32(offset)))};
  }
};

}  // namespace
}  // namespace tokenloom

#include "../loops/all.h"

const tokenloom::Loops tokenloom::kAvx512Loops = loops_named("avx512");
