// One operand times some matrices, in one parallel loop, together with the row operations that follow.
#pragma once

#include "operand.h"

namespace tokenloom {

// In a Llama layer, three of these take in every row operation: RoPE and the store to the cache; the gate and
// its quantizing; and twice the next norm and its quantizing.
class LinearStage : public Stage {
 public:
  struct Target {
    const Buffer* buffer;
    Matrix matrix;
  };

  // Each target gets, or with `accumulate` gains, the operand times its matrix.
  LinearStage(Cpu& cpu, Operand& operand, const std::vector<Target>& targets, bool accumulate);

  bool absorb(const RowOperation& operation) override;
  void run(int rows, Slice slice) override;

 private:
  // Buffers of one width that operations tie together, such as a gate's and its `up`. A task takes the same
  // columns of them all: it multiplies, and then runs the operations there.
  struct Bundle {
    int width;
    int task_columns;  // whole panels, and whole groups of each operation
    std::vector<Target> targets;
    std::vector<RowOperation> operations;

    bool has(const Buffer* buffer) const;
  };
  struct Columns {
    const Bundle* bundle;
    int first, count;
  };

  std::vector<Columns> split(bool by_panel) const;
  void multiply(const Columns& columns, int first_row, int end_row, const float* factors) const;

  Cpu& cpu_;
  Operand& operand_;
  const bool accumulate_;
  std::vector<Bundle> bundles_;
  std::vector<Columns> tasks_, panels_;  // of one band; the second is the finest split there is
};

}  // namespace tokenloom
