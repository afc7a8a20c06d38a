#include "gguf.h"

#include <algorithm>
#include <cstring>

#include "layout.h"

namespace tokenloom {
namespace {

// One block of one output.
struct Block {
  uint8_t codes[kBlock];
  uint8_t scales[2];      // its two bytes in the line of scales
  uint8_t factors[2][2];  // of its run
};

// A file's unit is one block in the plain formats, and one run of blocks in the K formats.
template <class L>
constexpr int kUnitBlocks = L::kFactorBytes > 0 && !L::kIsMxfp4 ? L::kRunBlocks : 1;
template <class L>
constexpr int kUnitBytes = kUnitBlocks<L> * 4 * L::kBits + (L::kHasMinimum  ? 16
                                                            : L::kParts > 1 ? 18
                                                            : L::kIsMxfp4   ? 1
                                                                            : 2);

// An f16 scale, or MXFP4's exponent; in Q5_0 a word of fifth bits; then bytes, or inputs i and i + 16 sharing
// a byte.
template <class L>
void read_plain(const uint8_t* unit, Block& block) {
  std::memcpy(block.scales, unit, 2);
  const uint8_t* codes = unit + kUnitBytes<L> - (L::kBits == 8 ? 32 : 16);
  if constexpr (L::kBits == 8) {
    for (int k = 0; k < kBlock; ++k) block.codes[k] = codes[k] ^ 128;
  } else {
    for (int k = 0; k < 16; ++k) block.codes[k] = codes[k] & 15, block.codes[k + 16] = codes[k] >> 4;
  }
  if constexpr (L::kBits == 5) {
    for (int k = 0; k < kBlock; ++k)
      block.codes[k] |= static_cast<uint8_t>((unit[2 + k / 8] >> k % 8 & 1) << 4);
  }
}

// Two f16 factors; 12 bytes of 6-bit scales and minimums; in Q5_K a bit plane for each block; then nibbles.
template <class L>
void read_with_minimum(const uint8_t* unit, int index, Block& block) {
  std::memcpy(block.factors, unit, 4);
  const uint8_t* sixes = unit + 4;
  for (int which = 0; which < 2; ++which) {
    const int first = sixes[4 * which + index % 4], shared = sixes[8 + index % 4] >> 4 * which & 15;
    block.scales[which] = static_cast<uint8_t>(index < 4 ? first & 63 : shared | first >> 6 << 4);
  }
  const uint8_t* nibbles = unit + 16 + (L::kBits == 5 ? kBlock : 0) + index / 2 * kBlock;
  for (int k = 0; k < kBlock; ++k) {
    const int fifth = L::kBits == 5 ? unit[16 + k] >> index & 1 : 0;
    block.codes[k] = static_cast<uint8_t>((nibbles[k] >> index % 2 * 4 & 15) | fifth << 4);
  }
}

// 128 bytes of nibbles; 64 of pairs of bits; 16 signed scales; an f16 factor.
void read_q6_k(const uint8_t* unit, int index, Block& block) {
  const uint8_t *nibbles = unit + index / 4 * 64 + index % 2 * kBlock,
                *pairs = unit + 128 + index / 4 * kBlock;
  for (int k = 0; k < kBlock; ++k) {
    block.codes[k] =
        static_cast<uint8_t>((nibbles[k] >> index % 4 / 2 * 4 & 15) | (pairs[k] >> index % 4 * 2 & 3) << 4);
  }
  for (int part = 0; part < 2; ++part) {
    block.scales[part] = unit[192 + 2 * index + part] ^ 128;
    std::memcpy(block.factors[part], unit + 208, 2);
  }
}

template <class L>
void write_codes(const Block& block, uint8_t* out) {
  uint32_t groups[8], lines[L::kBits] = {};
  std::memcpy(groups, block.codes, sizeof groups);
  for (int group = 0; group < 8; ++group) {
    if constexpr (L::kBits == 8) {
      lines[group] = groups[group];
    } else {
      lines[group / 2] |= (groups[group] & 0x0f0f0f0f) << group % 2 * 4;
    }
    if constexpr (L::kBits == 5 || L::kBits == 6) {
      const int bit = group * (L::kBits - 4);
      lines[4 + bit / 8] |= (groups[group] >> 4 & 0x03030303) << bit % 8;
    }
  }
  for (int line = 0; line < L::kBits; ++line) std::memcpy(out + line * kLine, lines + line, 4);
}

template <class L>
void repack_row(const uint8_t* row, int blocks, int output, uint8_t* out) {
  for (int index = 0; index < blocks; ++index, out += L::kBlockBytes) {
    const uint8_t* unit = row + index / kUnitBlocks<L> * kUnitBytes<L>;
    Block block;
    if constexpr (L::kIsMxfp4) {
      read_plain<L>(unit, block);
      if (index % 2 == 0) out += L::kFactorBytes;
      uint8_t* exponents = out - index % 2 * L::kBlockBytes - L::kFactorBytes;
      exponents[index % 2 * kPanel + output] = block.scales[0];
    } else if constexpr (L::kFactorBytes == 0) {
      read_plain<L>(unit, block);
      std::memcpy(out + 2 * output, block.scales, 2);
    } else {
      L::kHasMinimum ? read_with_minimum<L>(unit, index % L::kRunBlocks, block)
                     : read_q6_k(unit, index % L::kRunBlocks, block);
      if (index % L::kRunBlocks == 0) {
        for (int which = 0; which < 2; ++which)
          std::memcpy(out + which * kLine + 2 * output, block.factors[which], 2);
        out += L::kFactorBytes;
      }
      out[output] = block.scales[0], out[kPanel + output] = block.scales[1];
    }
    write_codes<L>(block, out + L::kScaleBytes + output / kLanes * L::kHalfBytes + output % kLanes * 4);
  }
}

}  // namespace

size_t stored_row_bytes(Format format, int inputs) {
  if (!is_quantized(format)) return size_t(inputs) * (format == Format::kF32 ? 4 : 2);
  return with_layout(format, [&]<class L>(L) {
    constexpr int kUnit = kUnitBlocks<L> * kBlock;
    return inputs % kUnit == 0 ? size_t(inputs / kUnit) * kUnitBytes<L> : 0;
  });
}

void repack(const Source& source, const Packed& packed, int panel) {
  const size_t row_bytes = stored_row_bytes(packed.format, packed.inputs);
  with_layout(packed.format, [&]<class L>(L) {
    for (int output = 0; output < std::min(kPanel, packed.outputs - panel * kPanel); ++output) {
      const uint8_t* row = source.data + (size_t(panel) * kPanel + output) * row_bytes;
      repack_row<L>(row, packed.blocks, output, packed.data + panel * packed.panel_bytes);
    }
  });
}

}  // namespace tokenloom
