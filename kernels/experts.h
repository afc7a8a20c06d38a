// A mixture of experts, run grouped: two parallel loops over the weights, however many experts are active.
#pragma once

#include <vector>

#include "operand.h"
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

  bool is_gated() const { return !gate.matrices.empty(); }
};

// A *pick* is one row's use of one expert. Sorted by expert, each pick has a *slot* in the scratch memory.
//
// For each layer: `choose` for every row, then `run`, then `add_outputs` for every row. Threads may share out
// the first and the last.
class ExpertRunner {
 public:
  void begin_step(int rows, int most_active) { picks_.resize(size_t(rows) * most_active); }

  void choose(const Cpu& cpu, const Router& router, const float* scores, int row);
  void run(Cpu& cpu, const MoE& layer, Operand& operand, int rows);
  // Each row gains the weighted outputs of its experts, the best first.
  void add_outputs(const Cpu& cpu, const Router& router, const Region& region, Rows out) const;

 private:
  // Picks of one expert, no more than PanelRows has room for.
  struct Group {
    int expert, first_slot, count;
  };
  // One thread's copy of a group's rows, side by side.
  struct alignas(128) Gathered {
    const Group* group;
    Memory for_gate, for_up;
    float factors[PanelRows::kCount];
  };

  void sort_picks(int experts, int rows, int active);
  void gather(const Group& group, const Operand& operand, const Packed& weights, Memory& memory) const;
  Prepared gate_and_up(Cpu& cpu, const MoE& layer, Operand& operand, int rows);

  std::vector<Pick> picks_;  // [row][rank]
  std::vector<int> slots_;   // of each pick
  std::vector<int> rows_;    // of each slot
  std::vector<Group> groups_;
  std::vector<Gathered> gathered_;
  Memory down_inputs_, output_memory_;
  Rows outputs_{};  // of each slot
};

}  // namespace tokenloom
