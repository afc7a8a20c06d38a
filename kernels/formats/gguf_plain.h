// GGUF's formats that have one scale for all of a unit.
#pragma once

#include "block.h"

namespace tokenloom {

// An f16 scale, and signed bytes.
template <>
struct Stored<Format::kQ8_0> : Unit<1, 34> {
  static void read(const uint8_t* unit, int, const uint8_t*, Block& block) {
    std::memcpy(block.factors, unit, 2);
    for (int k = 0; k < kBlock; ++k) block.codes[k] = unit[2 + k] ^ 128;
  }
};

// An f16 scale; perhaps an f16 that is added; with 5 bits a word of fifth bits; then nibbles.
template <int Bits, int Factors>
struct StoredNibbles : Unit<1, 2 * Factors + 4 * Bits> {
  static void read(const uint8_t* unit, int, const uint8_t*, Block& block) {
    std::memcpy(block.factors, unit, 2 * Factors);
    if constexpr (Factors == 2) block.factors[3] ^= 0x80;  // a minimum is taken away
    const uint8_t* rest = unit + 2 * Factors;
    read_nibbles(rest + 4 * (Bits - 4), block);
    if constexpr (Bits == 5) {
      for (int k = 0; k < kBlock; ++k)
        block.codes[k] |= static_cast<uint8_t>((rest[k / 8] >> k % 8 & 1) << 4);
    }
  }
};

template <>
struct Stored<Format::kQ4_0> : StoredNibbles<4, 1> {};
template <>
struct Stored<Format::kQ5_0> : StoredNibbles<5, 1> {};
template <>
struct Stored<Format::kQ4_1> : StoredNibbles<4, 2> {};
template <>
struct Stored<Format::kQ5_1> : StoredNibbles<5, 2> {};
template <>
struct Stored<Format::kIQ4_NL> : StoredNibbles<4, 1> {};

// An exponent, and nibbles.
template <>
struct Stored<Format::kMXFP4> : Unit<1, 17> {
  static void read(const uint8_t* unit, int, const uint8_t*, Block& block) {
    block.steps[0] = unit[0];
    read_nibbles(unit + 1, block);
  }
};

// An f16 scale, and pairs of bits in order.
template <>
struct Stored<Format::kQ2_0> : Unit<2, 18> {
  static void read(const uint8_t* unit, int index, const uint8_t*, Block& block) {
    std::memcpy(block.factors, unit, 2);
    for (int k = 0; k < kBlock; ++k) block.codes[k] = unit[2 + 8 * index + k / 4] >> k % 4 * 2 & 3;
  }
};

// An f16 scale, and a bit for each weight that is positive.
template <>
struct Stored<Format::kQ1_0> : Unit<4, 18> {
  static void read(const uint8_t* unit, int index, const uint8_t*, Block& block) {
    std::memcpy(block.factors, unit, 2);
    for (int k = 0; k < kBlock; ++k) block.codes[k] = (unit[2 + 4 * index + k / 8] >> k % 8 & 1) * 2;
  }
};

// Pairs of bits, and an f16 scale.
template <>
struct Stored<Format::kTQ2_0> : Unit<8, 66> {
  static void read(const uint8_t* unit, int index, const uint8_t*, Block& block) {
    std::memcpy(block.factors, unit + 64, 2);
    read_pairs(unit, index, block);
  }
};

// Stretches of 32, 16 and 4 bytes, and an f16 scale. A byte is a fraction of 256 with 5 digits in base 3, and
// a stretch gives the first digit of each of its bytes before the second of any.
template <>
struct Stored<Format::kTQ1_0> : Unit<8, 54> {
  static void read(const uint8_t* unit, int index, const uint8_t*, Block& block) {
    constexpr uint8_t kPowers[] = {1, 3, 9, 27, 81};
    std::memcpy(block.factors, unit + 52, 2);
    for (int k = 0; k < kBlock; ++k) {
      const int input = index * kBlock + k;
      const int start = input < 160   ? 0
                        : input < 240 ? 32
                                      : 48,
                width = input < 160   ? 32
                        : input < 240 ? 16
                                      : 4;
      const int within = input - 5 * start;
      const auto rest = static_cast<uint8_t>(unit[start + within % width] * kPowers[within / width]);
      block.codes[k] = static_cast<uint8_t>(rest * 3 >> 8);
    }
  }
};

}  // namespace tokenloom
