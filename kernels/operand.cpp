#include "operand.h"

#include <cmath>

#include "layout.h"

namespace tokenloom {
namespace {

// The memory begins with these, whether there is a norm or not.
size_t bytes_of_squares(int blocks, int rows) { return sizeof(float) * round_up(blocks, kLanes) * rows; }

}  // namespace

Operand::Operand(const Loops& loops, Memory& memory, int width, std::set<Format> formats,
                 std::optional<FoldedNorm> norm)
    : loops_(loops),
      memory_(memory),
      width_(width),
      blocks_(ceil_div(width, kBlock)),
      formats_(std::move(formats)),
      norm_(std::move(norm)) {
  if (!norm_) return;
  require(norm_->weight.size() == size_t(width), "a norm does not fit its buffer");
  norm_->weight.resize(size_t(blocks_) * kBlock);
}

size_t Operand::begin_step(int rows, bool high_precision) {
  high_precision_ = high_precision;
  capacity_ = rows;
  size_t bytes = bytes_of_squares(blocks_, rows);
  for (Format format : formats_) bytes += prepared_bytes(format, blocks_, rows * planes(format));
  return bytes;
}

bool Operand::has_high_precision(Format format) const { return high_precision_ && is_quantized(format); }

Prepared Operand::prepared(Format format, int first_row) const {
  size_t offset = bytes_of_squares(blocks_, capacity_);
  for (auto earlier = formats_.begin(); *earlier != format; ++earlier)
    offset += prepared_bytes(*earlier, blocks_, capacity_ * planes(*earlier));
  return from_row(prepared_at(memory_.as() + offset, format, capacity_ * planes(format)),
                  first_row * planes(format));
}

void Operand::fill(Rows in, const Region& region) const {
  for (Format format : formats_) {
    loops_.prepare({.format = format,
                    .in = in[region.first_row] + region.first_column,
                    .stride = in.stride,
                    .rows = region.end_row - region.first_row,
                    .first_block = region.first_column / kBlock,
                    .blocks = ceil_div(region.columns, kBlock),
                    .out = prepared(format, region.first_row),
                    .high_precision = has_high_precision(format),
                    .norm_weight = norm_ ? norm_->weight.data() : nullptr,
                    .squares = squares() + region.first_row,
                    .squares_stride = size_t(capacity_)});
  }
}

const float* Operand::finish(int rows) {
  if (!norm_) return nullptr;
  factors_.assign(rows, 0.0f);
  for (int block = 0; block < blocks_; ++block) {
    const float* own = squares() + size_t(block) * capacity_;
    for (int row = 0; row < rows; ++row) factors_[row] += own[row];
  }
  for (float& factor : factors_)
    factor = 1.0f / std::sqrt(factor / static_cast<float>(width_) + norm_->epsilon);
  return factors_.data();
}

}  // namespace tokenloom
