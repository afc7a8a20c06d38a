// Vectors on 64-bit Arm with the dot-product extension. A vector is four registers.
#pragma once

#include <arm_neon.h>

#include "prelude.h"

namespace tokenloom {
namespace {

constexpr int kFloatRows = 6, kFloatVecs = 1;

template <class Register>
struct Four {
  Register at[4];
};
using Vec = Four<float32x4_t>;

template <class Part>
TL_INLINE auto each_part(const Part& part) {
  return Four<decltype(part(0))>{{part(0), part(1), part(2), part(3)}};
}

TL_INLINE void fetch(const void* p) {
#ifdef __GNUC__
  __builtin_prefetch(p, 0, 2);
#else
  __prefetch(p);
#endif
}
TL_INLINE void fetch_far(const void* p) { fetch(p); }

TL_INLINE Vec splat(float x) {
  return each_part([&](int) { return vdupq_n_f32(x); });
}
TL_INLINE Vec load(const float* p) {
  return each_part([&](int i) { return vld1q_f32(p + 4 * i); });
}
TL_INLINE Vec load_f16(const uint16_t* p) {
  return each_part([&](int i) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p + 4 * i))); });
}
TL_INLINE Vec load_bf16(const uint16_t* p) {
  return each_part([&](int i) { return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(p + 4 * i), 16)); });
}
TL_INLINE void store(Vec x, float* p) { TL_UNROLL for (int i = 0; i < 4; ++i) vst1q_f32(p + 4 * i, x.at[i]); }
TL_INLINE void store_f16(Vec x, uint16_t* p) {
  TL_UNROLL for (int i = 0; i < 4; ++i) vst1_u16(p + 4 * i, vreinterpret_u16_f16(vcvt_f16_f32(x.at[i])));
}
TL_INLINE int16x8_t to_int16(const Vec& x, int half) {
  return vmovn_high_s32(vmovn_s32(vcvtnq_s32_f32(x.at[2 * half])), vcvtnq_s32_f32(x.at[2 * half + 1]));
}
TL_INLINE void store_integers(Vec x, int16_t* p) {
  vst1q_s16(p, to_int16(x, 0)), vst1q_s16(p + 8, to_int16(x, 1));
}
TL_INLINE void store_integers(Vec x, int8_t* p) {
  vst1q_s8(p, vmovn_high_s16(vmovn_s16(to_int16(x, 0)), to_int16(x, 1)));
}
TL_INLINE void store_words(Vec low, Vec high, uint8_t* p) {
  TL_UNROLL for (int i = 0; i < 4; ++i) {
    vst1q_u8(p + 16 * i,
             vreinterpretq_u8_u32(vsliq_n_u32(vcvtq_u32_f32(low.at[i]), vcvtq_u32_f32(high.at[i]), 16)));
  }
}

TL_INLINE Vec operator+(Vec a, Vec b) {
  return each_part([&](int i) { return vaddq_f32(a.at[i], b.at[i]); });
}
TL_INLINE Vec operator-(Vec a, Vec b) {
  return each_part([&](int i) { return vsubq_f32(a.at[i], b.at[i]); });
}
TL_INLINE Vec operator*(Vec a, Vec b) {
  return each_part([&](int i) { return vmulq_f32(a.at[i], b.at[i]); });
}
TL_INLINE Vec operator/(Vec a, Vec b) {
  return each_part([&](int i) { return vdivq_f32(a.at[i], b.at[i]); });
}
TL_INLINE Vec max(Vec a, Vec b) {
  return each_part([&](int i) { return vmaxnmq_f32(a.at[i], b.at[i]); });
}
TL_INLINE Vec min(Vec a, Vec b) {
  return each_part([&](int i) { return vminnmq_f32(a.at[i], b.at[i]); });
}
TL_INLINE Vec fma(Vec a, Vec b, Vec c) {
  return each_part([&](int i) { return vfmaq_f32(c.at[i], a.at[i], b.at[i]); });
}
TL_INLINE Vec abs(Vec x) {
  return each_part([&](int i) { return vabsq_f32(x.at[i]); });
}
template <int Distance>
TL_INLINE Vec exchange(Vec x) {
  return each_part([&](int i) {
    if constexpr (Distance == 1) return vrev64q_f32(x.at[i]);
    if constexpr (Distance == 2) return vextq_f32(x.at[i], x.at[i], 2);
    if constexpr (Distance >= 4) return x.at[i ^ Distance / 4];
  });
}
TL_INLINE float first_lane(Vec x) { return vgetq_lane_f32(x.at[0], 0); }
TL_INLINE Vec nearest(Vec x) {
  return each_part([&](int i) { return vrndnq_f32(x.at[i]); });
}
TL_INLINE Vec if_less(Vec a, Vec b, Vec yes, Vec no) {
  return each_part([&](int i) { return vbslq_f32(vcltq_f32(a.at[i], b.at[i]), yes.at[i], no.at[i]); });
}
TL_INLINE Vec if_bit(uint16_t bits, Vec yes, Vec no) {
  const uint32_t places[] = {1, 2, 4, 8};
  return each_part([&](int i) {
    return vbslq_f32(vtstq_u32(vdupq_n_u32(uint32_t{bits} >> 4 * i), vld1q_u32(places)), yes.at[i], no.at[i]);
  });
}
TL_INLINE Vec times_power_of_two(Vec x, Vec n) {
  return x * each_part([&](int i) {
           return vreinterpretq_f32_s32(vshlq_n_s32(vaddq_s32(vcvtq_s32_f32(n.at[i]), vdupq_n_s32(127)), 23));
         });
}
TL_INLINE bool any_less(Vec a, Vec b) {
  const auto less = each_part([&](int i) { return vcltq_f32(a.at[i], b.at[i]); });
  return vmaxvq_u32(vorrq_u32(vorrq_u32(less.at[0], less.at[1]), vorrq_u32(less.at[2], less.at[3]))) != 0;
}

using Bytes = Four<uint8x16_t>;

TL_INLINE Vec load_u8(const uint8_t* p) {
  const uint16x8_t wide[] = {vmovl_u8(vld1_u8(p)), vmovl_u8(vld1_u8(p + 8))};
  return each_part([&](int i) {
    return vcvtq_f32_u32(i % 2 ? vmovl_high_u16(wide[i / 2]) : vmovl_u16(vget_low_u16(wide[i / 2])));
  });
}
TL_INLINE Vec load_i8(const uint8_t* p) {
  const auto* bytes = reinterpret_cast<const int8_t*>(p);
  const int16x8_t wide[] = {vmovl_s8(vld1_s8(bytes)), vmovl_s8(vld1_s8(bytes + 8))};
  return each_part([&](int i) {
    return vcvtq_f32_s32(i % 2 ? vmovl_high_s16(wide[i / 2]) : vmovl_s16(vget_low_s16(wide[i / 2])));
  });
}
TL_INLINE Vec load_e5m3(const uint8_t* p) {
  const uint16x8_t wide[] = {vshll_n_u8(vld1_u8(p), 7), vshll_n_u8(vld1_u8(p + 8), 7)};
  return each_part([&](int i) {
    return vcvt_f32_f16(vreinterpret_f16_u16(i % 2 ? vget_high_u16(wide[i / 2]) : vget_low_u16(wide[i / 2])));
  });
}
TL_INLINE Bytes load_bytes(const uint8_t* p) {
  return each_part([&](int i) { return vld1q_u8(p + 16 * i); });
}
TL_INLINE void store_bytes(Bytes x, uint8_t* p) {
  TL_UNROLL for (int i = 0; i < 4; ++i) vst1q_u8(p + 16 * i, x.at[i]);
}
TL_INLINE Bytes operator|(Bytes a, Bytes b) {
  return each_part([&](int i) { return vorrq_u8(a.at[i], b.at[i]); });
}
TL_INLINE Bytes bits_of(Bytes x, int shift, char mask) {
  const int8x16_t left = vdupq_n_s8(static_cast<int8_t>(-shift));
  return each_part([&](int i) {
    return vandq_u8(shift == 0 ? x.at[i] : vshlq_u8(x.at[i], left), vdupq_n_u8(static_cast<uint8_t>(mask)));
  });
}
TL_INLINE Bytes look_up(const uint8_t (&table)[16], Bytes indices) {
  return each_part([&](int i) { return vqtbl1q_u8(vld1q_u8(table), indices.at[i]); });
}
TL_INLINE Bytes times_low_nibbles(Bytes x, const uint8_t* p) {
  const uint8_t lanes[] = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};
  const uint8x16_t nibbles = vandq_u8(vld1q_u8(p), vdupq_n_u8(15));
  return each_part([&](int i) {
    const uint8x16_t own = vaddq_u8(vld1q_u8(lanes), vdupq_n_u8(static_cast<uint8_t>(4 * i)));
    return vmulq_u8(x.at[i], vqtbl1q_u8(nibbles, own));
  });
}

using Ints = Four<int32x4_t>;
// Arm has no sum of neighbouring products, so the two numbers of each pair are kept apart.
struct Words {
  int16x8x2_t halves[2];
};

TL_INLINE Ints splat_int(int32_t x) {
  return each_part([&](int) { return vdupq_n_s32(x); });
}
TL_INLINE Vec to_floats(Ints x) {
  return each_part([&](int i) { return vcvtq_f32_s32(x.at[i]); });
}
TL_INLINE Vec as_floats(Ints x) {
  return each_part([&](int i) { return vreinterpretq_f32_s32(x.at[i]); });
}
TL_INLINE Words load_words(const int16_t* p) { return {{vld2q_s16(p), vld2q_s16(p + 16)}}; }
TL_INLINE Words load_words(const int8_t* p) {
  const int8x16x2_t bytes = vld2q_s8(p);
  const int16x8x2_t low = {{vmovl_s8(vget_low_s8(bytes.val[0])), vmovl_s8(vget_low_s8(bytes.val[1]))}};
  const int16x8x2_t high = {{vmovl_high_s8(bytes.val[0]), vmovl_high_s8(bytes.val[1])}};
  return {{low, high}};
}
TL_INLINE Words splat_pair(const int16_t* p) {
  const int16x8x2_t pair = vld2q_dup_s16(p);
  return {{pair, pair}};
}
TL_INLINE void add_pairs(Ints& sum, const Words& a, const Words& b) {
  TL_UNROLL for (int half = 0; half < 2; ++half) {
    TL_UNROLL for (int k = 0; k < 2; ++k) {
      const int16x8_t x = a.halves[half].val[k], y = b.halves[half].val[k];
      sum.at[2 * half] = vmlal_s16(sum.at[2 * half], vget_low_s16(x), vget_low_s16(y));
      sum.at[2 * half + 1] = vmlal_high_s16(sum.at[2 * half + 1], x, y);
    }
  }
}

// `sdot` wants both sides signed. Narrow codes are as they stand; flipping a byte's top bit takes the 128
// off, which the sum's start then has no need to cancel.
template <int Bits>
struct SignedDot {
  static constexpr int kWholePanelRows = 1;
  using Weights = Four<int8x16_t>;

  TL_INLINE static Weights weights(const Bytes& codes) {
    return each_part([&](int i) {
      return vreinterpretq_s8_u8(Bits == 8 ? veorq_u8(codes.at[i], vdupq_n_u8(128)) : codes.at[i]);
    });
  }
  TL_INLINE static Ints start(int32_t first) { return splat_int(Bits == 8 ? kSumBiasBits : first); }
  TL_INLINE static void add(Ints& sum, const Weights& weights, const int8_t* four) {
    const int8x16_t inputs = vreinterpretq_s8_s32(vdupq_n_s32(word_at(four)));
    sum = each_part([&](int i) { return vdotq_s32(sum.at[i], weights.at[i], inputs); });
  }
  TL_INLINE static Ints finish(const Ints& sum, int32_t) { return sum; }
};

}  // namespace
}  // namespace tokenloom
