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
  size_t begin_step(int rows);

  // Threads may fill different regions at once. The columns are whole blocks, or reach the row's end.
  void fill(Rows in, const Region& region) const;
  // Call it once all is filled. Returns a factor for each row's outputs, or null if there is no norm.
  const float* finish(int rows);
  Prepared prepared(Format format) const;

 private:
  float* squares() const { return memory_.as<float>(); }

  const Loops& loops_;
  Memory& memory_;
  const int width_, blocks_;
  const std::set<Format> formats_;
  std::optional<FoldedNorm> norm_;
  int capacity_ = 0;  // in rows
  std::vector<float> factors_;
};

}  // namespace tokenloom
