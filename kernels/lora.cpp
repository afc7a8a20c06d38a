#include "lora.h"

namespace tokenloom {

void LoraRunner::run(Cpu& cpu, const Matrix& down, const Matrix& up, Rows in, std::span<const int> rows,
                     Rows out) {
  const int count = static_cast<int>(rows.size());
  const Rows gathered = scratch_rows(gathered_, count, down.packed.inputs);
  for (int i = 0; i < count; ++i) std::copy_n(in[rows[i]], gathered.stride, gathered[i]);
  const Rows narrow = scratch_rows(narrow_, count, down.packed.outputs);
  const Rows wide = scratch_rows(wide_, count, up.packed.outputs);
  cpu.multiply(gathered, count, down.packed, narrow, {});
  cpu.multiply(narrow, count, up.packed, wide, {});
  for (int i = 0; i < count; ++i) cpu.loops.add_scaled(wide[i], 1.0f, up.packed.outputs, out[rows[i]]);
}

}  // namespace tokenloom
