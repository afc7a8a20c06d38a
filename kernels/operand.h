// The rows that go into a product, prepared once for each format of weights that reads them.
#pragma once

#include <optional>
#include <set>

#include "stage.h"

namespace tokenloom {

// An RMS norm of whole rows, folded into the product that follows it. The weight is applied as each block is
// prepared. The division by the row's size needs all its blocks, so it is put off to the product's outputs.
struct FoldedNorm {
  std::vector<float> weight;
  float epsilon;
};

class Operand {
 public:
  // The memory may be shared with operands that are never in use at the same time.
  Operand(const Loops& loops, Memory& memory, int width, std::set<Format> formats,
          std::optional<FoldedNorm> norm);

  const Memory& memory() const { return memory_; }
  // What the memory has to hold for a step of so many rows, which nothing else may be called before.
  // With `high_precision`, what rounding to 8 bits loses is multiplied too, which takes twice as long.
  size_t begin_step(int rows, bool high_precision);

  // Threads may fill different regions at once. The columns are whole blocks, or reach the row's end.
  void fill(Rows in, const Region& region) const;
  // Call it once all is filled. Returns a factor for each row's outputs, or null if there is no norm.
  const float* finish(int rows);
  Prepared prepared(Format format, int first_row = 0) const;
  bool has_high_precision(Format format) const;

 private:
  int planes(Format format) const { return has_high_precision(format) ? 2 : 1; }
  float* squares() const { return memory_.as<float>(); }

  const Loops& loops_;
  Memory& memory_;
  const int width_, blocks_;
  const std::set<Format> formats_;
  std::optional<FoldedNorm> norm_;
  bool high_precision_ = false;
  int capacity_ = 0;  // in rows
  std::vector<float> factors_;
};

}  // namespace tokenloom
