// One block of one output, between the way that a file stores it and its place in a panel.
#pragma once

#include <cstring>

#include "../layout.h"

namespace tokenloom {

// The fields are as layout.h describes them. src/tokenloom/models/quantized/blocks.py makes rows of these.
struct Block {
  uint8_t codes[kBlock];
  uint8_t steps[2];
  uint8_t factors[4];  // of its run: two f16 values, or one f32
};

// How a file stores a format: in units of kBlocks blocks and kBytes bytes, from which
// `read(unit, index, grid, block)` takes one. This is for the formats whose unit is a Block.
template <Format F>
struct Stored {
  static constexpr int kBlocks = 1, kBytes = sizeof(Block);
  static constexpr size_t kGridBytes = 0;

  static void read(const uint8_t* unit, int, const uint8_t*, Block& block) {
    std::memcpy(&block, unit, kBytes);
  }
};

template <int Blocks, int Bytes, size_t GridBytes = 0>
struct Unit {
  static constexpr int kBlocks = Blocks, kBytes = Bytes;
  static constexpr size_t kGridBytes = GridBytes;
};

inline uint32_t little_endian(const uint8_t* bytes, int count) {
  uint32_t value = 0;
  std::memcpy(&value, bytes, count);
  return value;
}

// From 16 bytes, each shared by inputs i and i + 16.
inline void read_nibbles(const uint8_t* bytes, Block& block) {
  for (int k = 0; k < 16; ++k) block.codes[k] = bytes[k] & 15, block.codes[k + 16] = bytes[k] >> 4;
}

// Two bits from each of 32 bytes, of which every 4 blocks have their own.
inline void read_pairs(const uint8_t* bytes, int index, Block& block) {
  for (int k = 0; k < kBlock; ++k) block.codes[k] = bytes[index / 4 * kBlock + k] >> index % 4 * 2 & 3;
}

}  // namespace tokenloom
