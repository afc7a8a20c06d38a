#include "cpu.h"

#include "gguf.h"
#include "layout.h"

namespace tokenloom {
namespace {

constexpr size_t kSlabBytes = size_t{256} << 20;
constexpr size_t kLookaheadBytes = size_t{8} << 20;  // prefetches past a slab's last matrix stay inside it
constexpr size_t kCachedInputBytes = 384 << 10;      // the rows of one task should stay in a core's L2 cache

size_t panel_bytes_of(Format format, int blocks) {
  if (!is_quantized(format)) return kPanel * stored_row_bytes(format, blocks * kBlock);
  return with_layout(format, [&]<class L>(L) {
    return size_t(blocks) * L::kBlockBytes + size_t(ceil_div(blocks, L::kRunBlocks)) * L::kFactorBytes;
  });
}

}  // namespace

Matrix Cpu::allocate(int outputs, int inputs, Format format) {
  require(outputs > 0 && inputs > 0, "a matrix cannot be empty");
  require(stored_row_bytes(format, round_up(inputs, kBlock)) > 0, "the format cannot hold so many inputs");
  const int blocks = ceil_div(inputs, kBlock), panels = ceil_div(outputs, kPanel);
  const size_t panel_bytes = panel_bytes_of(format, blocks), bytes = panels * panel_bytes;
  if (slab_used_ + bytes + kLookaheadBytes > slab_->size()) {
    slab_ = std::make_shared<Memory>(std::max(kSlabBytes, bytes + kLookaheadBytes));
    slab_used_ = 0;
  }
  const Packed packed{format, outputs, inputs, blocks, panel_bytes, slab_->as() + slab_used_};
  slab_used_ += bytes;
  return {packed, slab_};
}

void Cpu::pack_rows(const Source& source, const Matrix& matrix, int first, int count) {
  Packed part = matrix.packed;
  const bool quantizes =
      !is_quantized(source.format) && (part.format == Format::kQ8_0 || part.format == Format::kQ4_0);
  require(part.format == source.format || quantizes, "floats become Q8_0 or Q4_0; all else keeps its format");
  require(first >= 0 && first % kPanel == 0 && count > 0 && count <= part.outputs - first,
          "the rows are outside the matrix");
  part.data += first / kPanel * part.panel_bytes;
  part.outputs = count;
  pool.each(panels_of(part),
            [&](int panel) { (is_quantized(source.format) ? repack : loops.pack)(source, part, panel); });
}

Prepared Cpu::room_to_prepare(Memory& memory, const Packed& weights, bool high_precision, int count) const {
  // An odd number of cache lines keeps a tile's rows from competing for the same cache sets.
  const size_t row_bytes = ((loops.prepared_bytes(weights, high_precision) + 63) / 64 | 1) * 64;
  memory.ensure(count * row_bytes);
  return {memory.as(), row_bytes};
}

void Cpu::multiply(Rows in, int count, std::span<const Target> targets, const ProductOptions& options) {
  if (count == 0) return;
  const Packed& first = *targets.front().weights;
  const Prepared prepared = room_to_prepare(prepared_, first, options.high_precision, count);
  each_row(count, [&](int row) { loops.prepare(first, options.high_precision, in[row], prepared[row]); });

  int panels = 0;
  for (const Target& target : targets) panels += panels_of(*target.weights);
  const int bands = ceil_div(count, std::max(24, static_cast<int>(kCachedInputBytes / prepared.row_bytes)));
  for (int band = 0; band < bands; ++band) {
    const int row = count * band / bands, rows = count * (band + 1) / bands - row;
    pool.each(panels, [&](int panel) {
      const Target* target = targets.data();
      for (; panel >= panels_of(*target->weights); ++target) panel -= panels_of(*target->weights);
      if (options.allowed != nullptr && options.allowed[panel] == 0) return;
      const Rows out{target->out[row] + panel * kPanel, target->out.stride};
      loops.multiply({target->weights, panel, prepared[row], prepared.row_bytes, rows, options.high_precision,
                      out.data, out.stride, options.accumulate});
      if (options.soft_cap == 0) return;
      for (int done = 0; done < rows; ++done) loops.soft_cap(options.soft_cap, kPanel, out[done]);
    });
  }
}

// A head need not begin at a block or a panel, so its inputs and outputs both pass through padded copies.
void Cpu::multiply_heads(Rows in, int count, std::span<const Matrix> matrices, Rows out) {
  if (count == 0) return;
  const Packed& first = matrices.front().packed;
  const int heads = static_cast<int>(matrices.size()), panels = panels_of(first);
  const Prepared prepared = room_to_prepare(prepared_, first, false, heads * count);
  each_row(count, [&](int row) {
    float padded[kMaxHeadSize] = {};
    for (int head = 0; head < heads; ++head) {
      std::copy_n(in[row] + head * first.inputs, first.inputs, padded);
      loops.prepare(first, false, padded, prepared[head * count + row]);
    }
  });
  pool.each(heads * panels, [&](int task) {
    const int head = task / panels, panel = task % panels, column = panel * kPanel;
    PanelRows products;
    for (int done = 0; done < count; done += PanelRows::kCount) {
      const int rows = std::min(PanelRows::kCount, count - done);
      multiply_panel(matrices[head].packed, panel, prepared.from(head * count + done), rows, products);
      for (int row = 0; row < rows; ++row) {
        std::copy_n(products.values + row * kPanel, std::min(kPanel, first.outputs - column),
                    out[done + row] + head * first.outputs + column);
      }
    }
  });
}

}  // namespace tokenloom
