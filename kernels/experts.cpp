#include "experts.h"

#include <cstring>

#include "layout.h"

namespace tokenloom {
namespace {

constexpr int kGroupRows = PanelRows::kCount;

// One panel of one expert's projection, with its bias.
void project(const Cpu& cpu, const ExpertProjection& projection, int expert, int panel, Prepared in,
             const float* factors, int count, Rows out) {
  const Packed& weights = projection.matrices[expert].packed;
  cpu.loops.multiply({&weights, panel, in, count, out.data, out.stride, false, factors});
  if (projection.biases.empty()) return;
  const float* bias = projection.biases.data() + (size_t(expert) * panels_of(weights) + panel) * kPanel;
  for (int row = 0; row < count; ++row) cpu.loops.add_scaled(bias, 1.0f, kPanel, out[row]);
}

}  // namespace

void ExpertRunner::choose(const Cpu& cpu, const Router& router, const float* scores, int row) {
  route(cpu.loops, router, scores, std::span(picks_).subspan(size_t(row) * router.active, router.active));
}

void ExpertRunner::sort_picks(int experts, int rows, int active) {
  const int picks = rows * active;
  std::vector<int> next_slots(experts);
  for (int pick = 0; pick < picks; ++pick) ++next_slots[picks_[pick].expert];
  groups_.clear();
  for (int expert = 0, slot = 0; expert < experts; ++expert) {
    const int count = std::exchange(next_slots[expert], slot);
    for (int done = 0; done < count; done += kGroupRows)
      groups_.push_back({expert, slot + done, std::min(kGroupRows, count - done)});
    slot += count;
  }
  slots_.resize(picks);
  rows_.resize(picks);
  for (int pick = 0; pick < picks; ++pick) {
    slots_[pick] = next_slots[picks_[pick].expert]++;
    rows_[slots_[pick]] = pick / active;
  }
}

void ExpertRunner::gather(const Group& group, const Operand& operand, const Packed& weights,
                          Memory& memory) const {
  const Prepared all = operand.prepared(weights.format),
                 own = prepared_at(memory.as(), weights.format, group.count);
  for (int block = 0; block < weights.blocks; block += kChunkBlocks) {
    for (int i = 0; i < group.count; ++i)
      std::memcpy(block_at(own, i, block), block_at(all, rows_[group.first_slot + i], block),
                  kChunkBlocks * own.block_bytes);
  }
}

// Returns the inputs of `down`. A panel of these outputs is a block of those inputs, so one task takes it all
// the way there. A thread's tasks are mostly of one expert after another, so it seldom has to gather.
Prepared ExpertRunner::gate_and_up(Cpu& cpu, const MoE& layer, Operand& operand, int rows) {
  static_assert(kPanel == kBlock);
  const Packed &up = layer.up.first(), &gate = layer.is_gated() ? layer.gate.first() : up,
               &down = layer.down.first();
  const bool formats_differ = gate.format != up.format;
  gathered_.resize(cpu.pool.size());
  for (Gathered& own : gathered_) {
    own.group = nullptr;
    own.for_up.ensure(prepared_bytes(up.format, up.blocks, kGroupRows));
    if (formats_differ) own.for_gate.ensure(prepared_bytes(gate.format, gate.blocks, kGroupRows));
  }
  const int slots = static_cast<int>(slots_.size()), panels = panels_of(up);
  down_inputs_.ensure(prepared_bytes(down.format, down.blocks, slots));
  const Prepared for_down = prepared_at(down_inputs_.as(), down.format, slots);
  const float* row_factors = operand.finish(rows);

  cpu.pool.each(static_cast<int>(groups_.size()) * panels, [&](int task, int thread) {
    const Group& group = groups_[task / panels];
    const int panel = task % panels;
    Gathered& own = gathered_[thread];
    if (std::exchange(own.group, &group) != &group) {
      gather(group, operand, up, own.for_up);
      if (formats_differ) gather(group, operand, gate, own.for_gate);
      for (int i = 0; i < group.count; ++i)
        own.factors[i] = row_factors ? row_factors[rows_[group.first_slot + i]] : 1.0f;
    }
    const Prepared for_up = prepared_at(own.for_up.as(), up.format, group.count);
    const Prepared for_gate =
        formats_differ ? prepared_at(own.for_gate.as(), gate.format, group.count) : for_up;
    PanelRows gates, ups;
    project(cpu, layer.up, group.expert, panel, for_up, own.factors, group.count, ups);
    if (layer.is_gated())
      project(cpu, layer.gate, group.expert, panel, for_gate, own.factors, group.count, gates);
    cpu.loops.activate(layer.activation, layer.is_gated() ? gates.values : ups.values,
                       layer.is_gated() ? ups.values : nullptr, group.count * kPanel, ups.values);
    cpu.loops.prepare(
        {down.format, ups.values, kPanel, group.count, panel, 1, from_row(for_down, group.first_slot)});
  });
  return for_down;
}

void ExpertRunner::run(Cpu& cpu, const MoE& layer, Operand& operand, int rows) {
  if (rows == 0) return;
  sort_picks(static_cast<int>(layer.up.matrices.size()), rows, layer.router.active);
  const Prepared for_down = gate_and_up(cpu, layer, operand, rows);
  const int panels = panels_of(layer.down.first());
  outputs_ = scratch_rows(output_memory_, static_cast<int>(slots_.size()), layer.down.first().outputs);
  cpu.pool.each(static_cast<int>(groups_.size()) * panels, [&](int task) {
    const Group& group = groups_[task / panels];
    const int panel = task % panels;
    project(cpu, layer.down, group.expert, panel, from_row(for_down, group.first_slot), nullptr, group.count,
            {outputs_[group.first_slot] + panel * kPanel, outputs_.stride});
  });
}

void ExpertRunner::add_outputs(const Cpu& cpu, const Router& router, const Region& region, Rows out) const {
  for (int pick = region.first_row * router.active; pick < region.end_row * router.active; ++pick) {
    cpu.loops.add_scaled(outputs_[slots_[pick]] + region.first_column, picks_[pick].weight, region.columns,
                         out[pick / router.active] + region.first_column);
  }
}

}  // namespace tokenloom
