// GGUF's formats in which the scales of 256 inputs are small multiples of one factor.
#pragma once

#include "block.h"

namespace tokenloom {

// 16 bytes of steps; pairs of bits; two f16 factors.
template <>
struct Stored<Format::kQ2_K> : Unit<8, 84> {
  static void read(const uint8_t* unit, int index, const uint8_t*, Block& block) {
    std::memcpy(block.steps, unit + 2 * index, 2);
    read_pairs(unit + 16, index, block);
    std::memcpy(block.factors, unit + 80, 4);
  }
};

// A plane of third bits for each block; pairs of bits; the steps' low nibbles and high pairs; an f16 factor.
template <>
struct Stored<Format::kQ3_K> : Unit<8, 110> {
  static void read(const uint8_t* unit, int index, const uint8_t*, Block& block) {
    read_pairs(unit + 32, index, block);
    for (int k = 0; k < kBlock; ++k) block.codes[k] |= static_cast<uint8_t>((unit[k] >> index & 1) << 2);
    for (int part = 0; part < 2; ++part) {
      const int at = 2 * index + part;
      const int low = unit[96 + at % 8] >> at / 8 * 4 & 15, high = unit[104 + at % 4] >> at / 4 * 2 & 3;
      block.steps[part] = static_cast<uint8_t>((low | high << 4) - 32);
    }
    std::memcpy(block.factors, unit + 108, 2);
  }
};

// Two f16 factors; 12 bytes of 6-bit steps; with 5 bits a plane of fifth bits for each block; then nibbles.
template <int Bits>
struct StoredWithMinimum : Unit<8, 16 + 32 * Bits> {
  static void read(const uint8_t* unit, int index, const uint8_t*, Block& block) {
    std::memcpy(block.factors, unit, 4);
    const uint8_t* sixes = unit + 4;
    for (int which = 0; which < 2; ++which) {
      const int first = sixes[4 * which + index % 4], shared = sixes[8 + index % 4] >> 4 * which & 15;
      block.steps[which] = static_cast<uint8_t>(index < 4 ? first & 63 : shared | first >> 6 << 4);
    }
    const uint8_t* nibbles = unit + 16 + (Bits == 5 ? kBlock : 0) + index / 2 * kBlock;
    for (int k = 0; k < kBlock; ++k) {
      const int fifth = Bits == 5 ? unit[16 + k] >> index & 1 : 0;
      block.codes[k] = static_cast<uint8_t>((nibbles[k] >> index % 2 * 4 & 15) | fifth << 4);
    }
  }
};

template <>
struct Stored<Format::kQ4_K> : StoredWithMinimum<4> {};
template <>
struct Stored<Format::kQ5_K> : StoredWithMinimum<5> {};

// 128 bytes of nibbles; 64 of pairs of bits; 16 signed steps; an f16 factor.
template <>
struct Stored<Format::kQ6_K> : Unit<8, 210> {
  static void read(const uint8_t* unit, int index, const uint8_t*, Block& block) {
    read_pairs(unit + 128, index, block);
    const uint8_t* nibbles = unit + index / 4 * 64 + index % 2 * kBlock;
    for (int k = 0; k < kBlock; ++k)
      block.codes[k] = static_cast<uint8_t>((nibbles[k] >> index % 4 / 2 * 4 & 15) | block.codes[k] << 4);
    std::memcpy(block.steps, unit + 192 + 2 * index, 2);
    std::memcpy(block.factors, unit + 208, 2);
  }
};

// An f16 factor; the steps' high pairs and low nibbles; then the codes' nibbles.
template <>
struct Stored<Format::kIQ4_XS> : Unit<8, 136> {
  static void read(const uint8_t* unit, int index, const uint8_t*, Block& block) {
    std::memcpy(block.factors, unit, 2);
    const int high = unit[2 + index / 4] >> index % 4 * 2 & 3,
              low = unit[4 + index / 2] >> index % 2 * 4 & 15;
    block.steps[0] = static_cast<uint8_t>((low | high << 4) - 32);
    read_nibbles(unit + 8 + 16 * index, block);
  }
};

}  // namespace tokenloom
