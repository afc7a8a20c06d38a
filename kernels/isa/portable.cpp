// Plain C++, for any processor. It also documents what the other instruction sets must provide.
#define TL_NO_UNROLLING
#include "prelude.h"

namespace tokenloom {
namespace {

constexpr int kFloatRows = 2, kFloatVecs = 1;

struct Vec {
  float lanes[kLanes];
};

template <class Lane>
TL_INLINE Vec each_lane(const Lane& lane) {
  Vec result;
  for (int i = 0; i < kLanes; ++i) result.lanes[i] = lane(i);
  return result;
}

TL_INLINE float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

TL_INLINE float from_f16(uint32_t half) {
  const uint32_t magnitude = (half & 0x7fff) << 13, special = (half & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
  const float rebiased = from_bits(magnitude) * 0x1p112f;  // normalizes subnormals too
  return from_bits(static_cast<uint32_t>(word_at(&rebiased)) | special | (half & 0x8000) << 16);
}

TL_INLINE uint16_t to_f16(float value) {
  const auto bits = static_cast<uint32_t>(word_at(&value));
  const uint32_t sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
  if (magnitude >= 0x477ff000)
    return static_cast<uint16_t>(sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00));
  if (magnitude < 0x38800000) {  // a subnormal: adding a half rounds to the right multiple of 2^-24
    const float shifted = from_bits(magnitude) + 0.5f;
    return static_cast<uint16_t>(sign | (static_cast<uint32_t>(word_at(&shifted)) & 0x7ff));
  }
  return static_cast<uint16_t>(sign | (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

TL_INLINE void fetch(const void*) {}

TL_INLINE Vec splat(float x) {
  return each_lane([&](int) { return x; });
}
TL_INLINE Vec load(const float* p) {
  return each_lane([&](int i) { return p[i]; });
}
TL_INLINE Vec load_f16(const uint16_t* p) {
  return each_lane([&](int i) { return from_f16(p[i]); });
}
TL_INLINE Vec load_bf16(const uint16_t* p) {
  return each_lane([&](int i) { return from_bits(uint32_t{p[i]} << 16); });
}
TL_INLINE void store(Vec x, float* p) { memcpy(p, x.lanes, sizeof x.lanes); }
TL_INLINE void store_f16(Vec x, uint16_t* p) {
  for (int i = 0; i < kLanes; ++i) p[i] = to_f16(x.lanes[i]);
}

// Stores whole numbers as the inputs of a dot product, in whatever order that product reads them.
TL_INLINE void store_inputs(Vec x, int16_t* p) {
  for (int i = 0; i < kLanes; ++i) p[i] = static_cast<int16_t>(x.lanes[i]);
}

// Stores each lane's two unsigned 16-bit numbers side by side.
TL_INLINE void store_words(Vec low, Vec high, uint8_t* p) {
  for (int i = 0; i < kLanes; ++i) {
    const uint32_t word = static_cast<uint32_t>(low.lanes[i]) | static_cast<uint32_t>(high.lanes[i]) << 16;
    memcpy(p + 4 * i, &word, sizeof word);
  }
}

TL_INLINE Vec operator+(Vec a, Vec b) {
  return each_lane([&](int i) { return a.lanes[i] + b.lanes[i]; });
}
TL_INLINE Vec operator-(Vec a, Vec b) {
  return each_lane([&](int i) { return a.lanes[i] - b.lanes[i]; });
}
TL_INLINE Vec operator*(Vec a, Vec b) {
  return each_lane([&](int i) { return a.lanes[i] * b.lanes[i]; });
}
TL_INLINE Vec operator/(Vec a, Vec b) {
  return each_lane([&](int i) { return a.lanes[i] / b.lanes[i]; });
}
TL_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
TL_INLINE Vec abs(Vec x) {
  return each_lane([&](int i) { return fabsf(x.lanes[i]); });
}
TL_INLINE Vec swap_pairs(Vec x) {
  return each_lane([&](int i) { return x.lanes[i ^ 1]; });
}

TL_INLINE Vec if_less(Vec a, Vec b, Vec yes, Vec no) {
  return each_lane([&](int i) { return a.lanes[i] < b.lanes[i] ? yes.lanes[i] : no.lanes[i]; });
}
TL_INLINE Vec if_bit(uint16_t bits, Vec yes, Vec no) {
  return each_lane([&](int i) { return bits >> i & 1 ? yes.lanes[i] : no.lanes[i]; });
}

// Where `a` is NaN, these two give `b`.
TL_INLINE Vec max(Vec a, Vec b) { return if_less(b, a, a, b); }
TL_INLINE Vec min(Vec a, Vec b) { return if_less(a, b, a, b); }

// Rounds to the nearest whole number, ties to even. Callers stay far below 2^22.
TL_INLINE Vec nearest(Vec x) { return x + splat(0x1.8p23f) - splat(0x1.8p23f); }

// `n` is a whole number in [-126, 127].
TL_INLINE Vec times_power_of_two(Vec x, Vec n) {
  return x * each_lane([&](int i) {
           return from_bits(static_cast<uint32_t>(static_cast<int>(n.lanes[i]) + 127) << 23);
         });
}

TL_INLINE float sum_of(Vec x) {
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) x.lanes[i] += x.lanes[i + half];
  }
  return x.lanes[0];
}
TL_INLINE float max_of(Vec x) {
  float high = x.lanes[0];
  for (float lane : x.lanes) high = high < lane ? lane : high;
  return high;
}
TL_INLINE bool any_less(Vec a, Vec b) {
  bool any = false;
  for (int i = 0; i < kLanes; ++i) any |= a.lanes[i] < b.lanes[i];
  return any;
}

struct Bytes {
  uint8_t at[kLine];
};

TL_INLINE Vec load_u8(const uint8_t* p) {
  return each_lane([&](int i) { return static_cast<float>(p[i]); });
}
TL_INLINE Bytes load_bytes(const uint8_t* p) {
  Bytes line;
  memcpy(line.at, p, kLine);
  return line;
}
TL_INLINE Bytes operator|(Bytes a, const Bytes& b) {
  for (int i = 0; i < kLine; ++i) a.at[i] |= b.at[i];
  return a;
}
// Shifts each byte right, or left if `shift` is negative, and keeps the bits of `mask`.
TL_INLINE Bytes bits_of(Bytes x, int shift, char mask) {
  for (uint8_t& byte : x.at) byte = static_cast<uint8_t>((shift > 0 ? byte >> shift : byte << -shift) & mask);
  return x;
}
TL_INLINE Bytes look_up(const uint8_t (&table)[16], Bytes indices) {
  for (uint8_t& byte : indices.at) byte = table[byte];
  return indices;
}

// The exact sum of a block's products, for kLanes outputs, four inputs at a time. `offset` has to be added
// once, by `start` or by `finish`, unless the weights are made signed instead.
template <int Bits>
struct Dot {
  static constexpr int kRows = 1;                // in a register tile
  static constexpr int kWholePanelRows = 0;      // taller tiles take half a panel at a time
  static constexpr bool kPairsSaturate = false;  // whether two neighbouring products must fit in 16 bits
  using Input = int16_t;
  struct Weights {
    int16_t values[4][kLanes];
  };
  struct Sum {
    int32_t lanes[kLanes];
  };

  TL_INLINE static Weights weights(const Bytes& codes) {
    Weights result;
    for (int k = 0; k < 4; ++k) {
      for (int i = 0; i < kLanes; ++i) result.values[k][i] = codes.at[4 * i + k];
    }
    return result;
  }
  TL_INLINE static Sum start(int32_t) { return {}; }
  TL_INLINE static void add(Sum& sum, const Weights& weights, const Input* four) {
    for (int k = 0; k < 4; ++k) {
      for (int i = 0; i < kLanes; ++i) sum.lanes[i] += weights.values[k][i] * four[k];
    }
  }
  TL_INLINE static Vec finish(const Sum& sum, int32_t offset) {
    return each_lane([&](int i) { return static_cast<float>(sum.lanes[i] + offset); });
  }
};

}  // namespace
}  // namespace tokenloom

#include "../loops/all.h"

const tokenloom::Loops tokenloom::kPortableLoops = loops_named("portable");
