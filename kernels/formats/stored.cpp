#include "stored.h"

#include <algorithm>

#include "gguf_grids.h"
#include "gguf_k.h"
#include "gguf_plain.h"

namespace tokenloom {
namespace {

// Calls `body(Stored, QuantLayout)`, for a quantized format.
template <class Body>
auto with_format(Format format, const Body& body) {
#define TL_CASE(name) \
  if (format == Format::k##name) return body(Stored<Format::k##name>{}, LayoutOf<Format::k##name>{});
  TL_QUANTIZED_FORMATS(TL_CASE)
#undef TL_CASE
  return body(Stored<Format::kQ8_0>{}, LayoutOf<Format::kQ8_0>{});
}

// Four inputs are moved at a time, as the bytes of a word.
template <int Bits>
void write_codes(const Block& block, uint8_t* out) {
  constexpr uint32_t kOnes = 0x01010101;
  uint32_t groups[8], lines[Bits] = {};
  std::memcpy(groups, block.codes, sizeof groups);
  for (int group = 0; group < 8; ++group) {
    const uint32_t codes = groups[group] & kOnes * ((1 << Bits) - 1);
    if constexpr (Bits == 8 || Bits == 4 || Bits == 2) {
      lines[group * Bits / 8] |= codes << group * Bits % 8;
    } else if constexpr (Bits == 3) {
      if (group < 6) lines[group / 2] |= codes << group % 2 * 3;
      if (group >= 6)
        lines[group - 6] |= (codes & kOnes * 3) << 6, lines[2] |= (codes & kOnes * 4) << (group - 2);
    } else {
      const int bit = group * (Bits - 4);
      lines[group / 2] |= (codes & kOnes * 15) << group % 2 * 4;
      lines[4 + bit / 8] |= (codes >> 4 & kOnes * 3) << bit % 8;
    }
  }
  for (int line = 0; line < Bits; ++line) std::memcpy(out + line * kLine, lines + line, 4);
}

template <class L>
void write_block(const Block& block, int index, int output, uint8_t* panel) {
  uint8_t* run = panel + size_t(index / L::kRunBlocks) * L::kRunBytes;
  const int within = index % L::kRunBlocks;
  if (within == 0 && L::kSteps == Steps::kE5M3) {
    std::memcpy(run + 4 * output, block.factors, 4);
  } else if (within == 0) {
    for (int line = 0; line < L::kFactorLines; ++line)
      std::memcpy(run + line * kLine + 2 * output, block.factors + 2 * line, 2);
  }
  for (int row = 0; row < L::kStepRows; ++row)
    run[L::kStepsAt + within * L::kStepBytes + row * kPanel + output] = block.steps[row];
  uint8_t* half = run + L::kCodesAt + within * L::kCodeBytes + output / kLanes * L::kHalfBytes;
  write_codes<L::kBits>(block, half + output % kLanes * 4);
}

}  // namespace

size_t stored_row_bytes(Format format, int inputs) {
  if (!is_quantized(format)) return size_t(inputs) * (format == Format::kF32 ? 4 : 2);
  return with_format(format, [&]<class S>(S, auto) {
    constexpr int kUnit = S::kBlocks * kBlock;
    return inputs % kUnit == 0 ? size_t(inputs / kUnit) * S::kBytes : 0;
  });
}

size_t grid_bytes(Format format) {
  return with_format(format, []<class S>(S, auto) { return S::kGridBytes; });
}

void repack(const Source& source, const Packed& packed, int panel) {
  const size_t row_bytes = stored_row_bytes(packed.format, packed.inputs);
  with_format(packed.format, [&]<class S, class L>(S, L) {
    for (int output = 0; output < std::min(kPanel, packed.outputs - panel * kPanel); ++output) {
      const uint8_t* row = source.data + (size_t(panel) * kPanel + output) * row_bytes;
      for (int index = 0; index < packed.blocks; ++index) {
        Block block{};
        S::read(row + size_t(index / S::kBlocks) * S::kBytes, index % S::kBlocks, source.grid, block);
        write_block<L>(block, index, output, packed.data + panel * packed.panel_bytes);
      }
    }
  });
}

}  // namespace tokenloom
