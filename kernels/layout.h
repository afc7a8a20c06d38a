// How quantized weights are laid out in a panel. Each format holds exactly the values of GGUF's of that name.
//
// A panel is a run of blocks. Each has a line of scales, then the codes of two halves of kLanes outputs.
// Within a half, a line is [output][4 bytes] and serves one group of 4 inputs with 8-bit codes. Narrower
// codes start with their low 4 bits, two groups to a line; any higher bits follow, group by group from bit 0
// up.
//
// A weight is scale * (code - kZero) - minimum. In the plain formats the line of scales is kPanel f16 values.
// In the K formats it is two rows of kPanel bytes, which multiply two rows of f16 factors that come before
// every kRunBlocks blocks: a scale and a minimum, or in Q6_K (plus 128) the scales of 16 inputs each.
//
// MXFP4's blocks have no line of scales: one line of exponents comes before every two. Its 4 bits are looked
// up in kMxfp4Codes.
#pragma once

#include "loops.h"

namespace tokenloom {

constexpr int kLine = 64;  // bytes in a cache line
// Twice each E2M1 value, plus 12.
constexpr uint8_t kMxfp4Codes[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

template <Format F>
struct QuantLayout {
  static constexpr Format kFormat = F;
  static constexpr int kBits = F == Format::kQ8_0                         ? 8
                               : F == Format::kQ6_K                       ? 6
                               : F == Format::kQ5_0 || F == Format::kQ5_K ? 5
                                                                          : 4;
  static constexpr bool kHasMinimum = F == Format::kQ4_K || F == Format::kQ5_K;
  static constexpr int kParts = F == Format::kQ6_K ? 2 : 1;  // stretches of a block that have their own scale
  static constexpr bool kIsMxfp4 = F == Format::kMXFP4;
  static constexpr int kCodeBits = kIsMxfp4 ? 5 : kBits;  // what the sums have to leave room for
  static constexpr int kZero = kIsMxfp4 ? 12 : kHasMinimum ? 0 : 1 << (kBits - 1);
  static constexpr int kRunBlocks = kIsMxfp4 ? 2 : 8;
  static constexpr int kFactorBytes = kIsMxfp4 ? kLine : kHasMinimum || kParts > 1 ? 2 * kLine : 0;
  static constexpr int kScaleBytes = kIsMxfp4 ? 0 : kLine;
  static constexpr int kHalfBytes = kLine * kBits;
  static constexpr int kBlockBytes = kScaleBytes + 2 * kHalfBytes;
};

// A dot product's sum starts at the bits of this float. Read as a float, it is then this plus the sum, so no
// instruction has to convert it. That holds while the sum is less than 2^22 in size.
constexpr float kSumBias = 0x1.8p23f;
constexpr int32_t kSumBiasBits = 0x4b400000;

// One block of activations, for quantized weights.
struct InputBlock {
  float scale;
  int32_t start;  // kSumBiasBits, less what the weights' kZero adds to the sum
  union {
    int32_t second_start;  // where a block has two parts
    float negated_sum;     // of the inputs, where the weights have a minimum
  };
  int8_t values[kBlock];
};

namespace {

// Calls `body(QuantLayout<format>)`, for a quantized format.
template <class Body>
auto with_layout(Format format, const Body& body) {
  if (format == Format::kQ4_0) return body(QuantLayout<Format::kQ4_0>{});
  if (format == Format::kQ5_0) return body(QuantLayout<Format::kQ5_0>{});
  if (format == Format::kQ4_K) return body(QuantLayout<Format::kQ4_K>{});
  if (format == Format::kQ5_K) return body(QuantLayout<Format::kQ5_K>{});
  if (format == Format::kQ6_K) return body(QuantLayout<Format::kQ6_K>{});
  if (format == Format::kMXFP4) return body(QuantLayout<Format::kMXFP4>{});
  return body(QuantLayout<Format::kQ8_0>{});
}

[[maybe_unused]] constexpr bool is_quantized(Format format) { return format >= Format::kQ8_0; }

[[maybe_unused]] uint8_t* block_at(const Prepared& rows, int row, int block) {
  return rows.data + block / kChunkBlocks * rows.chunk_stride +
         (size_t(row) * kChunkBlocks + block % kChunkBlocks) * rows.block_bytes;
}

[[maybe_unused]] Prepared from_row(const Prepared& rows, int row) {
  return {block_at(rows, row, 0), rows.block_bytes, rows.chunk_stride};
}

}  // namespace
}  // namespace tokenloom
