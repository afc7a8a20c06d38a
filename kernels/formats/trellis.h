// EXL3's weights, which are codes along a trellis in a rotated basis.
#pragma once

#include "codes.h"

namespace tokenloom {

struct Trellis {
  // [16 inputs][16 outputs][word]. A tile's 256 weights share a ring of bits, read from each word's top.
  std::span<const uint32_t> words;
  std::span<const float> values;  // for each code of 16 bits
  std::span<const float> input_scales, output_scales;
};

// `out` is [output][input]. Both sizes are multiples of 128, which is the size of a rotation.
void decode_trellis(ThreadPool& pool, const Trellis& trellis, float* out);

}  // namespace tokenloom
