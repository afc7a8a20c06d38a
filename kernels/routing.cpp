#include "routing.h"

#include <cstring>

#include "select.h"

namespace tokenloom {

Rows RoutedLinear::scratch(int slot, int count, int width) {
  const size_t stride = round_up(width, kBlock);
  scratch_[slot].ensure(count * stride * sizeof(float));
  return {scratch_[slot].as<float>(), stride};
}

Rows RoutedLinear::gather(Rows in, int width, const std::vector<Pick>& picks) {
  const Rows out = scratch(0, static_cast<int>(picks.size()), width);
  int index = 0;
  for (const Pick& pick : picks) std::memcpy(out[index++], in[pick.row], out.stride * sizeof(float));
  return out;
}

Rows RoutedLinear::through(Cpu& cpu, const Matrix& matrix, Rows in, int count, int slot) {
  const Target target{&matrix.packed, scratch(slot, count, matrix.packed.outputs)};
  cpu.multiply(in, count, {&target, 1}, {});
  return target.out;
}

void RoutedLinear::scatter(Rows in, int width, const std::vector<Pick>& picks, Rows out) {
  int index = 0;
  for (const auto [row, weight] : picks) {
    const float* values = in[index++];
    for (int i = 0; i < width; ++i) out[row][i] += weight * values[i];
  }
}

void RoutedLinear::moe(Cpu& cpu, const MoE& layer, Rows in, Rows scores, int count, Rows out) {
  const int total = static_cast<int>(layer.experts.size());
  std::vector<std::vector<Pick>> picks(total);
  std::vector<float> weights(total);
  for (int row = 0; row < count; ++row) {
    double sum = cpu.loops.exp_sum(scores[row], total, cpu.loops.highest(scores[row], total), weights.data());
    const auto best = top_k(cpu.loops, {scores[row], size_t(total)}, layer.active);
    if (layer.normalize) {
      sum = 0;
      for (int64_t expert : best) sum += weights[expert];
    }
    for (int64_t expert : best) picks[expert].push_back({row, static_cast<float>(weights[expert] / sum)});
  }
  for (int index = 0; index < total; ++index) {
    const Expert& expert = layer.experts[index];
    const int rows = static_cast<int>(picks[index].size()), inner = expert.gate.packed.outputs;
    if (rows == 0) continue;
    const Rows own = gather(in, expert.gate.packed.inputs, picks[index]);
    const Rows gate = through(cpu, expert.gate, own, rows, 1), up = through(cpu, expert.up, own, rows, 2);
    cpu.each_row(rows, [&](int row) { cpu.loops.glu(gate[row], up[row], inner, false, gate[row]); });
    scatter(through(cpu, expert.down, gate, rows, 3), expert.down.packed.outputs, picks[index], out);
  }
}

void RoutedLinear::lora(Cpu& cpu, const Matrix& down, const Matrix& up, Rows in,
                        std::span<const int> lora_ids, int lora_id, Rows out) {
  std::vector<Pick> picks;
  for (size_t row = 0; row < lora_ids.size(); ++row) {
    if (lora_ids[row] == lora_id) picks.push_back({static_cast<int>(row), 1.0f});
  }
  const int rows = static_cast<int>(picks.size());
  if (rows == 0) return;
  const Rows narrow = through(cpu, down, gather(in, down.packed.inputs, picks), rows, 1);
  scatter(through(cpu, up, narrow, rows, 2), up.packed.outputs, picks, out);
}

}  // namespace tokenloom
