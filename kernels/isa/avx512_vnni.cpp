// x86-64 with AVX-512 and VNNI, which sums four products of bytes in one instruction.
#include "avx512.h"

namespace tokenloom {
namespace {

template <int Bits>
struct Dot : ByteDot {
  static constexpr int kRows = 6, kWholePanelRows = kRows;
  static constexpr bool kPairsSaturate = false;

  TL_INLINE static __m512i start(int32_t offset) { return _mm512_set1_epi32(offset); }
  TL_INLINE static void add(__m512i& sum, __m512i weights, const int8_t* four) {
    const __m512i inputs = _mm512_set1_epi32(word_at(four));
#ifdef __GNUC__
    // The intrinsic makes GCC copy the sum between registers around each use.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
#else
    sum = _mm512_dpbusd_epi32(sum, weights, inputs);
#endif
  }
  TL_INLINE static Vec finish(__m512i sum, int32_t) { return {_mm512_cvtepi32_ps(sum)}; }
};

}  // namespace
}  // namespace tokenloom

#include "../loops/all.h"

const tokenloom::Loops tokenloom::kAvx512VnniLoops = loops_named("avx512-vnni");
