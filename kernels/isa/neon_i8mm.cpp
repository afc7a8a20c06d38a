// 64-bit Arm with i8mm, whose `smmla` multiplies 2 rows by 2 outputs over 8 inputs: twice the work of `sdot`.
#include "neon.h"

namespace tokenloom {
namespace {

template <int Bits>
struct Dot : SignedDot<Bits> {
  using Base = SignedDot<Bits>;
  static constexpr int kRows = 4;
  static constexpr bool kTakesRowsInPairs = true;

  // As `sum_by_fours` in loops/matmul.h, for half a panel. An odd row is paired with itself.
  template <int Rows, int Groups, class Codes, class Values, class Start>
  TL_INLINE static void sum_in_pairs(Ints (&sums)[Rows][1], const Codes& codes, const Values& values,
                                     const Start& start) {
    constexpr int kPairs = (Rows + 1) / 2;
    const auto second = [](int pair) { return 2 * pair + 1 < Rows ? 2 * pair + 1 : 2 * pair; };
    int32x4_t squares[kPairs][kLanes / 2];  // each is two outputs of one row, and the same two of the next
    TL_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      const int32x4_t first =
          join_low(Base::start(start(2 * pair)).at[0], Base::start(start(second(pair))).at[0]);
      TL_UNROLL for (int32x4_t& square : squares[pair]) square = first;
    }
    TL_UNROLL for (int group = 0; group < Groups; group += 2) {
      const auto early = Base::weights(codes(0, group)), late = Base::weights(codes(0, group + 1));
      TL_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
        const int32x4_t a = vreinterpretq_s32_s8(early.at[i / 2]), b = vreinterpretq_s32_s8(late.at[i / 2]);
        const int8x16_t weights = vreinterpretq_s8_s32(i % 2 == 0 ? vzip1q_s32(a, b) : vzip2q_s32(a, b));
        TL_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
          const int8x16_t inputs =
              vcombine_s8(vld1_s8(values(2 * pair, group)), vld1_s8(values(second(pair), group)));
          squares[pair][i] = vmmlaq_s32(squares[pair][i], inputs, weights);
        }
      }
    }
    TL_UNROLL for (int r = 0; r < Rows; ++r) {
      const int32x4_t* own = squares[r / 2];
      sums[r][0] = each_part([&](int i) {
        return r % 2 == 0 ? join_low(own[2 * i], own[2 * i + 1]) : join_high(own[2 * i], own[2 * i + 1]);
      });
    }
  }

  TL_INLINE static int32x4_t join_low(int32x4_t a, int32x4_t b) {
    return vcombine_s32(vget_low_s32(a), vget_low_s32(b));
  }
  TL_INLINE static int32x4_t join_high(int32x4_t a, int32x4_t b) {
    return vcombine_s32(vget_high_s32(a), vget_high_s32(b));
  }
};

}  // namespace
}  // namespace tokenloom

#include "../loops/all.h"

const tokenloom::Loops tokenloom::kNeonI8mmLoops = loops_named("neon-i8mm");
