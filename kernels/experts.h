// A mixture of experts, run grouped: two parallel loops over the weights, however many experts are active.
#pragma once

#include <vector>

#include "cpu.h"
#include "router.h"

namespace tokenloom {

// One of the three projections, for every expert. The matrices have one shape and one format.
struct ExpertProjection {
  std::vector<Matrix> matrices;
  std::vector<float> biases;  // [expert][output, padded to whole panels]; or none

  const Packed& first() const { return matrices.front().packed; }
};

struct MoE {
  Router router;
  ExpertProjection gate;  // without matrices, the activation is applied to `up` itself
  ExpertProjection up;
  ExpertProjection down;
  Activation activation;
};

// A *pick* is one row's use of one expert. Sorted by expert, each pick has a *slot* in the scratch memory.
class ExpertRunner {
 public:
  // Each row gains the weighted outputs of its experts, the best first.
  void run(Cpu& cpu, const MoE& layer, Rows in, Rows scores, int count, Rows out);

 private:
  struct Group {
    int expert, first_slot, count;
  };

  void sort_picks(int experts);
  Prepared spread(Cpu& cpu, const Packed& weights, Rows in, int count, Memory& memory) const;
  Prepared gate_and_up(Cpu& cpu, const MoE& layer, Rows in, int count);

  std::vector<Pick> picks_;  // [row][rank]
  std::vector<int> slots_;   // of each pick
  std::vector<Group> groups_;
  Memory up_inputs_, gate_inputs_, down_inputs_, outputs_;
};

}  // namespace tokenloom
