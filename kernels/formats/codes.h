// The steps that GPTQ, AWQ, EXL2, FP8 and compressed-tensors have in common. Shapes and indices are checked,
// since they come from files.
#pragma once

#include <span>

#include "../cpu.h"

namespace tokenloom {

// A matrix with any strides, such as the transpose of another.
template <class T>
struct View {
  T* data;
  int64_t rows, columns, row_stride, column_stride;

  T& operator()(int64_t row, int64_t column) const { return data[row * row_stride + column * column_stride]; }
};

// Each row of `words` is a stream of codes, filled from bit 0 up. Its code k goes to column `places[k]`.
void unpack_codes(ThreadPool& pool, View<const uint32_t> words, int bits, std::span<const int32_t> places,
                  View<uint8_t> out);

// What codes stand for: (values[code] - zero) * scale, with the zero and the scale of the column's group.
struct Scaling {
  std::span<const float> values;
  std::span<const int32_t> groups;  // for each column
  View<const float> scales, zeros;  // [row][group]
};

void scale_codes(ThreadPool& pool, View<const uint8_t> codes, const Scaling& scaling, View<float> out);

}  // namespace tokenloom
