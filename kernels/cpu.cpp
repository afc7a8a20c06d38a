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
    return size_t(blocks) * L::kBlockBytes + blocks / kRunBlocks * L::kFactorBytes;
  });
}

}  // namespace

Matrix Cpu::pack(const Source& source, int outputs, int inputs, Format format) {
  require(outputs > 0 && inputs > 0, "a matrix cannot be empty");
  const bool quantizes = !is_quantized(source.format) && (format == Format::kQ8_0 || format == Format::kQ4_0);
  require(format == source.format || quantizes, "floats become Q8_0 or Q4_0; all else keeps its format");
  const int blocks = ceil_div(inputs, kBlock), panels = ceil_div(outputs, kPanel);
  const size_t panel_bytes = panel_bytes_of(format, blocks), bytes = panels * panel_bytes;
  if (slab_used_ + bytes + kLookaheadBytes > slab_->size()) {
    slab_ = std::make_shared<Memory>(std::max(kSlabBytes, bytes + kLookaheadBytes));
    slab_used_ = 0;
  }
  const Packed packed{format, outputs, inputs, blocks, panel_bytes, slab_->as() + slab_used_};
  slab_used_ += bytes;
  pool.each(panels,
            [&](int panel) { (is_quantized(source.format) ? repack : loops.pack)(source, packed, panel); });
  return {packed, slab_};
}

void Cpu::multiply(Rows in, int count, std::span<const Target> targets, const ProductOptions& options) {
  if (count == 0) return;
  const Packed& first = *targets.front().weights;
  // An odd number of cache lines keeps a tile's rows from competing for the same cache sets.
  const size_t row_bytes = ((loops.prepared_bytes(first, options.high_precision) + 63) / 64 | 1) * 64;
  prepared_.ensure(count * row_bytes);
  uint8_t* prepared = prepared_.as();
  each_row(count, [&](int row) {
    loops.prepare(first, options.high_precision, in[row], prepared + row * row_bytes);
  });

  int panels = 0;
  for (const Target& target : targets) panels += ceil_div(target.weights->outputs, kPanel);
  const int bands = ceil_div(count, std::max(24, static_cast<int>(kCachedInputBytes / row_bytes)));
  for (int band = 0; band < bands; ++band) {
    const int row = count * band / bands, rows = count * (band + 1) / bands - row;
    pool.each(panels, [&](int panel) {
      const Target* target = targets.data();
      for (; panel * kPanel >= target->weights->outputs; ++target)
        panel -= ceil_div(target->weights->outputs, kPanel);
      if (options.allowed != nullptr && options.allowed[panel] == 0) return;
      loops.multiply({target->weights, panel, prepared + row * row_bytes, row_bytes, rows,
                      options.high_precision, target->out[row] + panel * kPanel, target->out.stride,
                      options.accumulate});
    });
  }
}

}  // namespace tokenloom
