// Matrices that only some of a step's rows go through: experts, and low-rank adapters.
#pragma once

#include <vector>

#include "cpu.h"

namespace tokenloom {

struct Expert {
  Matrix gate, up, down;
};

struct MoE {
  std::vector<Expert> experts;
  int active;      // for each row
  bool normalize;  // whether the weights of the active experts sum to 1
};

class RoutedLinear {
 public:
  // Each row gains the weighted outputs of its best experts. Ties go to the lower index, and outputs are
  // added in the order of the experts.
  void moe(Cpu& cpu, const MoE& layer, Rows in, Rows scores, int count, Rows out);

  // The rows whose adapter is this one gain their input times `down` times `up`.
  void lora(Cpu& cpu, const Matrix& down, const Matrix& up, Rows in, std::span<const int> lora_ids,
            int lora_id, Rows out);

 private:
  struct Pick {
    int row;
    float weight;
  };

  Rows scratch(int slot, int count, int width);
  Rows gather(Rows in, int width, const std::vector<Pick>& picks);
  Rows through(Cpu& cpu, const Matrix& matrix, Rows in, int count, int slot);
  static void scatter(Rows in, int width, const std::vector<Pick>& picks, Rows out);

  Memory scratch_[4];
};

}  // namespace tokenloom
