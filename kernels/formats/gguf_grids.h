// GGUF's formats that store 4 or 8 weights as one index into a grid of likely patterns. A panel has an index
// for each weight instead, into the few values that the grid is made of.
//
// A `grid` has, for each weight of each pattern, the rank of its value among those few.
#pragma once

#include <bit>

#include "block.h"

namespace tokenloom {

// Each bit of `signs` that is set adds `negative` to a rank.
inline void read_pattern(const uint8_t* grid, uint32_t entry, int size, uint32_t signs, int negative,
                         uint8_t* codes) {
  for (int k = 0; k < size; ++k)
    codes[k] = static_cast<uint8_t>(grid[entry * size + k] + (signs >> k & 1) * negative);
}

// The eighth sign makes the number of negative weights even.
inline uint32_t eight_signs(uint32_t seven) { return (seven & 127) | (std::popcount(seven & 127) & 1) << 7; }

// Steps are odd numbers, stored without their last bit.
inline uint8_t odd(uint32_t stored) { return static_cast<uint8_t>(2 * stored + 1); }

// An f16 factor. Then for each block 4 entries, and a word with their signs and the step.
template <>
struct Stored<Format::kIQ2_XXS> : Unit<8, 66, 256 * 8> {
  static void read(const uint8_t* unit, int index, const uint8_t* grid, Block& block) {
    std::memcpy(block.factors, unit, 2);
    const uint8_t* entries = unit + 2 + 8 * index;
    const uint32_t word = little_endian(entries + 4, 4);
    block.steps[0] = block.steps[1] = odd(word >> 28);
    for (int i = 0; i < 4; ++i)
      read_pattern(grid, entries[i], 8, eight_signs(word >> 7 * i), 4, block.codes + 8 * i);
  }
};

// An f16 factor; entries of 9 bits, each with its signs; nibbles of steps.
template <>
struct Stored<Format::kIQ2_XS> : Unit<8, 74, 512 * 8> {
  static void read(const uint8_t* unit, int index, const uint8_t* grid, Block& block) {
    std::memcpy(block.factors, unit, 2);
    for (int i = 0; i < 4; ++i) {
      const uint32_t both = little_endian(unit + 2 + 8 * index + 2 * i, 2);
      read_pattern(grid, both & 511, 8, eight_signs(both >> 9), 4, block.codes + 8 * i);
    }
    for (int part = 0; part < 2; ++part) block.steps[part] = odd(unit[66 + index] >> 4 * part & 15);
  }
};

// An f16 factor; the entries' low bytes; their signs; their high pairs; nibbles of steps.
template <>
struct Stored<Format::kIQ2_S> : Unit<8, 82, 1024 * 8> {
  static void read(const uint8_t* unit, int index, const uint8_t* grid, Block& block) {
    std::memcpy(block.factors, unit, 2);
    for (int i = 0; i < 4; ++i) {
      const uint32_t entry = unit[2 + 4 * index + i] | (unit[66 + index] >> 2 * i & 3) << 8;
      read_pattern(grid, entry, 8, unit[34 + 4 * index + i], 4, block.codes + 8 * i);
    }
    for (int part = 0; part < 2; ++part) block.steps[part] = odd(unit[74 + index] >> 4 * part & 15);
  }
};

// An f16 factor; entries; for each block a word with the signs and the step.
template <>
struct Stored<Format::kIQ3_XXS> : Unit<8, 98, 256 * 4> {
  static void read(const uint8_t* unit, int index, const uint8_t* grid, Block& block) {
    std::memcpy(block.factors, unit, 2);
    const uint32_t word = little_endian(unit + 66 + 4 * index, 4);
    block.steps[0] = odd(word >> 28);
    for (int i = 0; i < 8; ++i) {
      const uint32_t signs = eight_signs(word >> i / 2 * 7) >> i % 2 * 4;
      read_pattern(grid, unit[2 + 8 * index + i], 4, signs, 8, block.codes + 4 * i);
    }
  }
};

// An f16 factor; the entries' low bytes; their ninth bits; signs; nibbles of steps.
template <>
struct Stored<Format::kIQ3_S> : Unit<8, 110, 512 * 4> {
  static void read(const uint8_t* unit, int index, const uint8_t* grid, Block& block) {
    std::memcpy(block.factors, unit, 2);
    const uint32_t signs = little_endian(unit + 74 + 4 * index, 4);
    for (int i = 0; i < 8; ++i) {
      const uint32_t entry = unit[2 + 8 * index + i] | (unit[66 + index] >> i & 1) << 8;
      read_pattern(grid, entry, 4, signs >> 4 * i, 8, block.codes + 4 * i);
    }
    block.steps[0] = odd(unit[106 + index / 2] >> index % 2 * 4 & 15);
  }
};

// In the last two a pattern is made of -1, 0 and 1, and an eighth is added to it or taken away. Taking it
// away is the same as adding it to the opposite pattern, and negating that.
inline void read_shifted_pattern(const uint8_t* grid, uint32_t entry, bool is_lowered, uint8_t* codes) {
  for (int k = 0; k < 8; ++k) {
    const uint8_t rank = grid[entry * 8 + k];
    codes[k] = static_cast<uint8_t>(is_lowered ? 4 + (2 - rank) : rank);
  }
}

// An f16 factor; the entries' low bytes; for each block their high 3 bits, the step and the shift.
template <>
struct Stored<Format::kIQ1_S> : Unit<8, 50, 2048 * 8> {
  static void read(const uint8_t* unit, int index, const uint8_t* grid, Block& block) {
    std::memcpy(block.factors, unit, 2);
    const uint32_t rest = little_endian(unit + 34 + 2 * index, 2);
    block.steps[0] = block.steps[1] = odd(rest >> 12 & 7);
    for (int i = 0; i < 4; ++i)
      read_shifted_pattern(grid, unit[2 + 4 * index + i] | (rest >> 3 * i & 7) << 8, rest >> 15,
                           block.codes + 8 * i);
  }
};

// The entries' low bytes; for each a nibble with its high bits and its shift; then four times 16 bits, each
// with 4 steps and a nibble of the f16 factor.
template <>
struct Stored<Format::kIQ1_M> : Unit<8, 56, 2048 * 8> {
  static void read(const uint8_t* unit, int index, const uint8_t* grid, Block& block) {
    for (int byte = 0; byte < 2; ++byte)
      block.factors[byte] = static_cast<uint8_t>(unit[49 + 4 * byte] >> 4 | (unit[51 + 4 * byte] & 0xf0));
    const uint32_t steps = little_endian(unit + 48 + index / 2 * 2, 2) >> index % 2 * 6;
    for (int part = 0; part < 2; ++part) block.steps[part] = odd(steps >> 3 * part & 7);
    for (int i = 0; i < 4; ++i) {
      const uint32_t nibble = unit[32 + 2 * index + i / 2] >> i % 2 * 4;
      read_shifted_pattern(grid, unit[4 * index + i] | (nibble & 7) << 8, nibble & 8, block.codes + 8 * i);
    }
  }
};

}  // namespace tokenloom
