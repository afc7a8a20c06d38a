#include "experts.h"

#include <cstring>

namespace tokenloom {
namespace {

// One panel of one expert's projection, with its bias.
void project(const Cpu& cpu, const ExpertProjection& projection, int expert, int panel, Prepared in,
             int count, Rows out) {
  const Packed& weights = projection.matrices[expert].packed;
  cpu.multiply_panel(weights, panel, in, count, out);
  if (projection.biases.empty()) return;
  const float* bias = projection.biases.data() + (size_t(expert) * panels_of(weights) + panel) * kPanel;
  for (int row = 0; row < count; ++row) cpu.loops.add_scaled(bias, 1.0f, kPanel, out[row]);
}

}  // namespace

void ExpertRunner::sort_picks(int experts) {
  std::vector<int> next_slots(experts);
  for (const Pick& pick : picks_) ++next_slots[pick.expert];
  groups_.clear();
  for (int expert = 0, slot = 0; expert < experts; ++expert) {
    const int count = std::exchange(next_slots[expert], slot);
    if (count > 0) groups_.push_back({expert, slot, count});
    slot += count;
  }
  slots_.clear();
  for (const Pick& pick : picks_) slots_.push_back(next_slots[pick.expert]++);
}

// Quantizes each row once, and copies it to the slots of its picks.
Prepared ExpertRunner::spread(Cpu& cpu, const Packed& weights, Rows in, int count, Memory& memory) const {
  const Prepared prepared = cpu.room_to_prepare(memory, weights, false, static_cast<int>(picks_.size()));
  const size_t active = picks_.size() / count;
  cpu.each_row(count, [&](int row) {
    const int* slots = slots_.data() + row * active;
    cpu.loops.prepare(weights, false, in[row], prepared[slots[0]]);
    for (size_t rank = 1; rank < active; ++rank)
      std::memcpy(prepared[slots[rank]], prepared[slots[0]], prepared.row_bytes);
  });
  return prepared;
}

// Returns the inputs of `down`. A panel of these outputs is a block of those inputs, so one task takes it all
// the way there.
Prepared ExpertRunner::gate_and_up(Cpu& cpu, const MoE& layer, Rows in, int count) {
  static_assert(kPanel == kBlock);
  const bool is_gated = !layer.gate.matrices.empty();
  const Prepared for_up = spread(cpu, layer.up.first(), in, count, up_inputs_);
  const bool formats_differ = is_gated && layer.gate.first().format != layer.up.first().format;
  const Prepared for_gate =
      formats_differ ? spread(cpu, layer.gate.first(), in, count, gate_inputs_) : for_up;

  const Prepared for_down =
      cpu.room_to_prepare(down_inputs_, layer.down.first(), false, static_cast<int>(picks_.size()));
  Packed one_block = layer.down.first();
  one_block.blocks = 1;
  const size_t block_bytes = cpu.loops.prepared_bytes(one_block, false);
  const int panels = panels_of(layer.up.first());
  cpu.pool.each(static_cast<int>(groups_.size()) * panels, [&](int task) {
    const Group& group = groups_[task / panels];
    const int panel = task % panels;
    PanelRows gate, up;
    for (int done = 0; done < group.count; done += PanelRows::kCount) {
      const int slot = group.first_slot + done, rows = std::min(PanelRows::kCount, group.count - done);
      project(cpu, layer.up, group.expert, panel, for_up.from(slot), rows, up);
      if (is_gated) project(cpu, layer.gate, group.expert, panel, for_gate.from(slot), rows, gate);
      cpu.loops.activate(layer.activation, is_gated ? gate.values : up.values, is_gated ? up.values : nullptr,
                         rows * kPanel, up.values);
      for (int row = 0; row < rows; ++row)
        cpu.loops.prepare(one_block, false, up.values + row * kPanel,
                          for_down[slot + row] + panel * block_bytes);
    }
  });
  return for_down;
}

void ExpertRunner::run(Cpu& cpu, const MoE& layer, Rows in, Rows scores, int count, Rows out) {
  if (count == 0) return;
  const size_t active = layer.router.active;
  picks_.resize(count * active);
  cpu.each_row(count, [&](int row) {
    route(cpu.loops, layer.router, scores[row], std::span(picks_).subspan(row * active, active));
  });
  sort_picks(static_cast<int>(layer.up.matrices.size()));
  const Prepared for_down = gate_and_up(cpu, layer, in, count);

  const int width = layer.down.first().outputs, panels = panels_of(layer.down.first());
  const Rows outputs = scratch_rows(outputs_, static_cast<int>(picks_.size()), width);
  cpu.pool.each(static_cast<int>(groups_.size()) * panels, [&](int task) {
    const Group& group = groups_[task / panels];
    const int panel = task % panels;
    project(cpu, layer.down, group.expert, panel, for_down.from(group.first_slot), group.count,
            {outputs[group.first_slot] + panel * kPanel, outputs.stride});
  });
  cpu.each_row(count, [&](int row) {
    for (size_t pick = row * active; pick < (row + 1) * active; ++pick)
      cpu.loops.add_scaled(outputs[slots_[pick]], picks_[pick].weight, width, out[row]);
  });
}

}  // namespace tokenloom
