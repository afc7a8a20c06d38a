// How quantized weights are laid out in a panel. Each format keeps exactly the values that a file has.
//
// A weight is scale * (code - zero) - minimum. A panel is a series of runs, and a run has
//
//   factors   a line of kPanel f16 values for the scales, and perhaps one for the minimums
//   steps     for each block, rows of kPanel bytes that multiply those factors, if the layout has any
//   codes     for each block, two halves of kLanes outputs
//
// Within a half, a line is [output][4 bytes] and serves one group of 4 inputs with 8-bit codes. With 2, 3 or
// 4 bits, groups share a line from bit 0 up; 3-bit codes put their last two groups in the bits left over.
// Codes of 5 or 6 bits start with their low 4 bits, and the higher ones follow in the same way.
#pragma once

#include "loops.h"

namespace tokenloom {

constexpr int kLine = 64;  // bytes in a cache line

// A dot product's sum starts at the bits of this float. Read as a float, it is then this plus the sum, so no
// instruction has to convert it. That holds while the sum is less than 2^22 in size.
constexpr float kSumBias = 0x1.8p23f;
constexpr int32_t kSumBiasBits = 0x4b400000;

// One block of activations, for quantized weights.
struct InputBlock {
  float scale;
  union {                   // for each part of the block
    int32_t starts[2];      // kSumBiasBits, less what the weights' zero adds to the sum
    float negated_sums[2];  // of the inputs, where the weights have a minimum instead
  };
  int8_t values[kBlock];
};

namespace {

enum class Steps {
  kNone,
  kSigned,       // a row for each part
  kUnsigned,     // a row for the scale, and one for the minimum
  kNibbles,      // a row for each part, with the minimum's step above the scale's
  kPowersOfTwo,  // a row of exponents plus 128, with no factor
  kE5M3,         // a row of unsigned floats for each part, with an f32 factor of at most 18 significant bits
};

enum class Minimum { kNone, kStored, kZeroPoint };  // a zero point is in units of the scale

struct Layout {
  int bits;
  int zero = 0;
  int run_blocks = 1;
  Steps steps = Steps::kNone;
  Minimum minimum = Minimum::kNone;
  int parts = 1;          // stretches of a block that have their own scale
  bool looks_up = false;  // what is stored is an index into the format's Codebook
};

// Formats that have equal layouts share their loops.
constexpr Layout layout_of(Format format) {
  using enum Format;
  constexpr Steps kSigned = Steps::kSigned;
  constexpr Minimum kStored = Minimum::kStored;
  switch (format) {
    case kQ5_0:
      return {.bits = 5, .zero = 16};
    case kQ4_0:
    case kINT4:
      return {.bits = 4, .zero = 8};
    case kQ2_0:
    case kQ1_0:
    case kTQ2_0:
    case kTQ1_0:
      return {.bits = 2, .zero = 1, .run_blocks = 2};
    case kQ5_1:
      return {.bits = 5, .minimum = kStored};
    case kQ4_1:
      return {.bits = 4, .minimum = kStored};
    case kUINT4_G32:
      return {.bits = 4, .minimum = Minimum::kZeroPoint};
    case kUINT4_G128:
      return {.bits = 4, .run_blocks = 4, .minimum = Minimum::kZeroPoint};
    case kQ6_K:
      return {.bits = 6, .zero = 32, .run_blocks = 8, .steps = kSigned, .parts = 2};
    case kQ5_K:
      return {.bits = 5, .run_blocks = 8, .steps = Steps::kUnsigned, .minimum = kStored};
    case kQ4_K:
      return {.bits = 4, .run_blocks = 8, .steps = Steps::kUnsigned, .minimum = kStored};
    case kQ3_K:
      return {.bits = 3, .zero = 4, .run_blocks = 8, .steps = kSigned, .parts = 2};
    case kQ2_K:
      return {.bits = 2, .run_blocks = 8, .steps = Steps::kNibbles, .minimum = kStored, .parts = 2};
    case kIQ4_NL:
      return {.bits = 4, .zero = 128, .looks_up = true};
    case kIQ4_XS:
    case kIQ3_S:
    case kIQ3_XXS:
      return {.bits = 4, .zero = 128, .run_blocks = 8, .steps = kSigned, .looks_up = true};
    case kIQ2_S:
    case kIQ2_XS:
    case kIQ2_XXS:
    case kIQ1_M:
    case kIQ1_S:
      return {.bits = 3, .zero = 128, .run_blocks = 8, .steps = kSigned, .parts = 2, .looks_up = true};
    case kMXFP4:
      return {.bits = 4, .zero = 12, .run_blocks = 2, .steps = Steps::kPowersOfTwo, .looks_up = true};
    case kNVFP4:
      return {.bits = 4, .zero = 12, .run_blocks = 8, .steps = Steps::kE5M3, .parts = 2, .looks_up = true};
    default:
      return {.bits = 8, .zero = 128};
  }
}

// The codes that a format's indices stand for.
struct Codebook {
  uint8_t codes[16] = {};
  float unit = 1;  // a power of two that multiplies every weight, which would round small factors
};

// For the formats whose upper indices are the lower ones with a minus sign.
template <int N>
constexpr Codebook with_signs(const int (&values)[N], int zero, float unit) {
  Codebook book{.unit = unit};
  for (int i = 0; i < N; ++i) {
    book.codes[i] = static_cast<uint8_t>(zero + values[i]);
    book.codes[N + i] = static_cast<uint8_t>(zero - values[i]);
  }
  return book;
}

constexpr Codebook kNoCodebook;
constexpr Codebook kHadamard = {.unit = 1.0f / kBlock};  // neither side's transform is scaled
constexpr Codebook kE2M1 = with_signs({0, 1, 2, 3, 4, 6, 8, 12}, 12, 1);  // each value doubled
constexpr Codebook kIq4 = {{1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241}};
constexpr Codebook kIq3S = with_signs({1, 3, 5, 7, 9, 11, 13, 15}, 128, 1);
constexpr Codebook kIq3Xxs = with_signs({4, 12, 20, 28, 36, 44, 52, 62}, 128, 0.25f);
constexpr Codebook kIq2 = with_signs({8, 25, 43, 0}, 128, 0.125f);
constexpr Codebook kIq1 = with_signs({-7, 1, 9, 0}, 128, 0.125f);

constexpr const Codebook& codebook_of(Format format) {
  using enum Format;
  if (format == kQ8_H) return kHadamard;
  if (format == kMXFP4 || format == kNVFP4) return kE2M1;
  if (format == kIQ4_NL || format == kIQ4_XS) return kIq4;
  if (format == kIQ3_S) return kIq3S;
  if (format == kIQ3_XXS) return kIq3Xxs;
  if (format == kIQ2_S || format == kIQ2_XS || format == kIQ2_XXS) return kIq2;
  return format == kIQ1_M || format == kIQ1_S ? kIq1 : kNoCodebook;
}

// All that a product's arithmetic depends on. Layouts that agree on it share the loops that read no panel.
//
// Without VNNI, x86 sums products in 16 bits. So that they fit, the inputs are rounded with room for sums of
// SummedInputs of them. The other instruction sets do so too, for the sake of the same bits.
template <int CodeBits, int SummedInputs, int Parts, int Minimums>
struct Arithmetic {
  static constexpr int kCodeBits = CodeBits;                  // 4, 6 or 8; with 8 the zero is 128
  static constexpr int kSummedInputs = SummedInputs;          // see `reach` in loops/prepare.h
  static constexpr int kParts = Parts, kMinimums = Minimums;  // in a block
};

template <Layout Of>
struct QuantLayout {
  static constexpr int kBits = Of.bits, kZero = Of.zero, kRunBlocks = Of.run_blocks, kParts = Of.parts;
  static constexpr Steps kSteps = Of.steps;
  static constexpr Minimum kMinimum = Of.minimum;
  static constexpr bool kHasMinimum = kMinimum != Minimum::kNone, kLooksUp = Of.looks_up;
  // Such small codes can be multiplied by their steps and still be bytes, which leaves a block one scale.
  static constexpr bool kStepsAreInCodes = kSteps == Steps::kNibbles;
  static constexpr int kCodeBits = kZero == 128 ? 8 : kBits > 4 || kLooksUp || kStepsAreInCodes ? 6 : 4;
  static constexpr int kSummedInputs = kStepsAreInCodes             ? 16
                                       : kCodeBits == 8 && kLooksUp ? 4
                                       : kCodeBits > 4              ? 2
                                                                    : 1;
  using Sums = Arithmetic<kCodeBits, kSummedInputs, kStepsAreInCodes ? 1 : kParts, kHasMinimum ? kParts : 0>;

  static constexpr int kFactorLines = kSteps == Steps::kPowersOfTwo           ? 0
                                      : kSteps == Steps::kE5M3 || kHasMinimum ? 2
                                                                              : 1;
  static constexpr int kStepRows = kSteps == Steps::kNone ? 0 : kSteps == Steps::kUnsigned ? 2 : kParts;
  static constexpr int kStepsAt = kFactorLines * kLine, kStepBytes = kStepRows * kPanel;
  static constexpr int kCodesAt = kStepsAt + kRunBlocks * kStepBytes;
  static constexpr int kHalfBytes = kLine * kBits, kCodeBytes = 2 * kHalfBytes;
  static constexpr int kRunBytes = kCodesAt + kRunBlocks * kCodeBytes;  // a panel's last run may end early
};

template <Format F>
using LayoutOf = QuantLayout<layout_of(F)>;

// Calls `body(QuantLayout)`, for a quantized format.
template <class Body>
auto with_layout(Format format, const Body& body) {
#define TL_CASE(name) \
  if (format == Format::k##name) return body(LayoutOf<Format::k##name>{});
  TL_QUANTIZED_FORMATS(TL_CASE)
#undef TL_CASE
  return body(LayoutOf<Format::kQ8_0>{});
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
