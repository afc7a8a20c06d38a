// x86-64 with AVX-512 and VNNI, which sums four products of bytes in one instruction.
#include "avx512.h"

namespace tokenloom {
namespace {

// The intrinsics make GCC copy a sum between registers around each use. And unless the operand is a
// local variable, it keeps the whole tile in memory.
TL_INLINE void add_pairs(Ints& sum, Words a, Words b) {
#ifdef __GNUC__
  __m512i own = sum.all;
  __asm__("vpdpwssd %2, %1, %0" : "+v"(own) : "v"(a.all), "v"(b.all));
  sum.all = own;
#else
  sum.all = _mm512_dpwssd_epi32(sum.all, a.all, b.all);
#endif
}

template <int Bits>
struct Dot {
  static constexpr int kRows = 6, kWholePanelRows = kRows;

  TL_INLINE static Bytes weights(Bytes codes) { return codes; }
  TL_INLINE static Ints start(int32_t first) { return splat_int(first); }
  TL_INLINE static void add(Ints& sum, Bytes weights, const int8_t* four) {
    const __m512i inputs = _mm512_set1_epi32(word_at(four));
#ifdef __GNUC__
    __m512i own = sum.all;
    __asm__("vpdpbusd %2, %1, %0" : "+v"(own) : "v"(weights.all), "v"(inputs));
    sum.all = own;
#else
    sum.all = _mm512_dpbusd_epi32(sum.all, weights.all, inputs);
#endif
  }
  TL_INLINE static Ints finish(Ints sum, int32_t) { return sum; }
};

}  // namespace
}  // namespace tokenloom

#include "../loops/all.h"

const tokenloom::Loops tokenloom::kAvx512VnniLoops = loops_named("avx512-vnni");
