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

// Hints to bring a line into a core's first cache, and into its second.
TL_INLINE void fetch(const void*) {}
TL_INLINE void fetch_far(const void*) {}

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

// Rounds to the nearest whole numbers, ties to even, which have to fit the type.
template <class Integer>
TL_INLINE void store_integers(Vec x, Integer* p) {
  for (int i = 0; i < kLanes; ++i) {
    const float biased = x.lanes[i] + kSumBias;
    p[i] = static_cast<Integer>(word_at(&biased));
  }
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

// a b + c, rounded once.
#ifdef FP_FAST_FMAF
TL_INLINE Vec fma(Vec a, Vec b, Vec c) {
  return each_lane([&](int i) { return fmaf(a.lanes[i], b.lanes[i], c.lanes[i]); });
}
#else
// Without the instruction, the C library's fmaf is very slow. In doubles the product is exact, and rounding
// the sum twice goes wrong only if the first time lands halfway between two floats, or among the subnormals.
Vec fma(const Vec& a, const Vec& b, const Vec& c) {
  constexpr uint32_t kDroppedBits = (1 << 29) - 1, kHalfway = 1 << 28;
  constexpr uint32_t kLeastNormal = (1023 - 126) << 20;  // in a double's upper half
  Vec result;
  uint32_t is_doubtful = 0;
  for (int i = 0; i < kLanes; ++i) {
    const double sum = double{a.lanes[i]} * b.lanes[i] + c.lanes[i];
    uint64_t bits;
    memcpy(&bits, &sum, sizeof bits);
    const uint32_t lower = static_cast<uint32_t>(bits),
                   upper = static_cast<uint32_t>(bits >> 32) & 0x7fffffff;
    is_doubtful |= ((lower & kDroppedBits) == kHalfway) | ((upper != 0) & (upper < kLeastNormal));
    result.lanes[i] = static_cast<float>(sum);
  }
  return is_doubtful ? each_lane([&](int i) { return fmaf(a.lanes[i], b.lanes[i], c.lanes[i]); }) : result;
}
#endif

TL_INLINE Vec abs(Vec x) {
  return each_lane([&](int i) { return fabsf(x.lanes[i]); });
}
// Each lane trades places with the one at this distance, which is 1, 2, 4 or 8.
template <int Distance>
TL_INLINE Vec exchange(Vec x) {
  return each_lane([&](int i) { return x.lanes[i ^ Distance]; });
}
TL_INLINE float first_lane(Vec x) { return x.lanes[0]; }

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
TL_INLINE Vec load_i8(const uint8_t* p) {
  return each_lane([&](int i) { return static_cast<float>(static_cast<int8_t>(p[i])); });
}
// Each byte is an f16's exponent, and the first 3 bits of its fraction.
TL_INLINE Vec load_e5m3(const uint8_t* p) {
  return each_lane([&](int i) { return from_f16(uint32_t{p[i]} << 7); });
}
TL_INLINE Bytes load_bytes(const uint8_t* p) {
  Bytes line;
  memcpy(line.at, p, kLine);
  return line;
}
TL_INLINE void store_bytes(const Bytes& x, uint8_t* p) { memcpy(p, x.at, kLine); }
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
// Each lane's four codes, times the low 4 bits of its byte from `p` on. The products have to fit a byte.
TL_INLINE Bytes times_low_nibbles(Bytes x, const uint8_t* p) {
  for (int i = 0; i < kLine; ++i) x.at[i] = static_cast<uint8_t>(x.at[i] * (p[i / 4] & 15));
  return x;
}

struct Ints {
  int32_t lanes[kLanes];
};
// A pair of 16-bit integers in each lane.
struct Words {
  int16_t first[kLanes], second[kLanes];
};

TL_INLINE Ints splat_int(int32_t x) {
  Ints result;
  for (int32_t& lane : result.lanes) lane = x;
  return result;
}
TL_INLINE Vec to_floats(const Ints& x) {
  return each_lane([&](int i) { return static_cast<float>(x.lanes[i]); });
}
TL_INLINE Vec as_floats(const Ints& x) {
  return each_lane([&](int i) { return from_bits(static_cast<uint32_t>(x.lanes[i])); });
}
template <class Integer>
TL_INLINE Words load_words(const Integer* p) {
  Words result;
  for (int i = 0; i < kLanes; ++i) result.first[i] = p[2 * i], result.second[i] = p[2 * i + 1];
  return result;
}
TL_INLINE Words splat_pair(const int16_t* p) {
  Words result;
  for (int i = 0; i < kLanes; ++i) result.first[i] = p[0], result.second[i] = p[1];
  return result;
}
// Each lane gains the dot product of its pairs. Callers see to it that no sum overflows.
TL_INLINE void add_pairs(Ints& sum, const Words& a, const Words& b) {
  for (int i = 0; i < kLanes; ++i) sum.lanes[i] += a.first[i] * b.first[i] + a.second[i] * b.second[i];
}

// The exact sum of a block's products, for kLanes outputs, four inputs at a time. `first` has to be added
// once, by `start` or by `finish`.
template <int Bits>
struct Dot {
  static constexpr int kRows = 2;            // in a register tile
  static constexpr int kWholePanelRows = 0;  // taller tiles take half a panel at a time
  struct Weights {
    int16_t values[4][kLanes];
  };

  TL_INLINE static Weights weights(const Bytes& codes) {
    Weights result;
    for (int k = 0; k < 4; ++k) {
      for (int i = 0; i < kLanes; ++i) result.values[k][i] = codes.at[4 * i + k];
    }
    return result;
  }
  TL_INLINE static Ints start(int32_t first) { return splat_int(first); }
  TL_INLINE static void add(Ints& sum, const Weights& weights, const int8_t* four) {
    for (int k = 0; k < 4; k += 2) {
      for (int i = 0; i < kLanes; ++i)  // a pair of products fits in 16 bits
        sum.lanes[i] +=
            static_cast<int16_t>(weights.values[k][i] * four[k] + weights.values[k + 1][i] * four[k + 1]);
    }
  }
  TL_INLINE static Ints finish(const Ints& sum, int32_t) { return sum; }
};

}  // namespace
}  // namespace tokenloom

#include "../loops/all.h"

const tokenloom::Loops tokenloom::kPortableLoops = loops_named("portable");
