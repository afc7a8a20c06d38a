#include "cpu.h"

#include <array>

#include "formats/stored.h"
#include "layout.h"

namespace tokenloom {
namespace {

constexpr size_t kSlabBytes = size_t{256} << 20;
constexpr size_t kLookaheadBytes = size_t{8} << 20;  // prefetches past a slab's last matrix stay inside it
constexpr int kTallestBand = 192;
constexpr int kTileRows = 12;  // a multiple of every instruction set's tile

size_t prepared_block_bytes(Format format) {
  return is_quantized(format) ? sizeof(InputBlock) : kBlock * sizeof(float);
}

size_t panel_bytes_of(Format format, int blocks) {
  if (!is_quantized(format)) return kPanel * stored_row_bytes(format, blocks * kBlock);
  return with_layout(format, [&]<class L>(L) {
    return size_t(blocks) * L::kCodeBytes + size_t(ceil_div(blocks, L::kRunBlocks)) * L::kCodesAt;
  });
}

bool is_made_from_floats(Format format) {
  using enum Format;
  return std::ranges::count(std::array{kF16, kQ8_0, kQ8_H, kQ6_K, kQ5_K, kQ4_K, kQ4_0}, format) > 0;
}

}  // namespace

size_t prepared_bytes(Format format, int blocks, int rows) {
  return prepared_block_bytes(format) * round_up(blocks, kChunkBlocks) * rows;
}

Prepared prepared_at(uint8_t* data, Format format, int rows) {
  return {data, prepared_block_bytes(format), prepared_bytes(format, kChunkBlocks, rows)};
}

// Each band reads all the weights again, so there are no more than it takes to give every thread two tasks.
Bands::Bands(int all_rows, int tasks_in_a_band, int threads) : rows(all_rows) {
  const int wanted = std::max(ceil_div(rows, kTallestBand), ceil_div(2 * threads, tasks_in_a_band));
  height = round_up(ceil_div(rows, wanted), kTileRows);
  count = ceil_div(rows, height);
}

Packed packed_shape(int outputs, int inputs, Format format) {
  require(outputs > 0 && inputs > 0, "a matrix cannot be empty");
  const int blocks = ceil_div(inputs, kBlock);
  return {format, outputs, inputs, blocks, panel_bytes_of(format, blocks), nullptr};
}

Matrix Cpu::allocate(int outputs, int inputs, Format format) {
  Packed packed = packed_shape(outputs, inputs, format);
  const size_t bytes = bytes_of(packed);
  if (slab_used_ + bytes + kLookaheadBytes > slab_->size()) {
    slab_ = std::make_shared<Memory>(std::max(kSlabBytes, bytes + kLookaheadBytes));
    slab_used_ = 0;
  }
  packed.data = slab_->as() + slab_used_;
  slab_used_ += bytes;
  return {packed, slab_};
}

void Cpu::pack_rows(const Source& source, const Matrix& matrix, int first, int count) {
  Packed part = matrix.packed;
  require(part.format == source.format || (!is_quantized(source.format) && is_made_from_floats(part.format)),
          "the rows cannot be turned into this format");
  require(first >= 0 && first % kPanel == 0 && count > 0 && count <= part.outputs - first,
          "the rows are outside the matrix");
  require(matrix.is_writable, "the matrix is read-only");
  part.data += first / kPanel * part.panel_bytes;
  part.outputs = count;
  pool.each(panels_of(part),
            [&](int panel) { (is_quantized(source.format) ? repack : loops.pack)(source, part, panel); });
}

// Through a panel, so that these are by construction the values that products use.
void Cpu::dequantize(const Source& source, int outputs, int inputs, float* out) {
  const Packed shape = packed_shape(outputs, inputs, source.format);
  const size_t row_bytes = stored_row_bytes(source.format, inputs);
  const Memory panels(pool.size() * shape.panel_bytes);
  pool.each(panels_of(shape), [&](int panel, int thread) {
    const size_t first = size_t(panel) * kPanel;
    Packed own = shape;
    own.outputs = std::min(kPanel, outputs - panel * kPanel);
    own.data = panels.as() + thread * shape.panel_bytes;
    repack({source.format, source.data + first * row_bytes, source.grid}, own, 0);
    loops.unpack_rows(own, 0, own.outputs, out + first * inputs);
  });
}

void Cpu::multiply(Rows in, int count, const Packed& weights, Rows out, const ProductOptions& options) {
  if (count == 0) return;
  const bool high_precision = options.high_precision && is_quantized(weights.format);
  const int planes = high_precision ? 2 : 1, panels = panels_of(weights);
  prepared_.ensure(prepared_bytes(weights.format, weights.blocks, planes * count));
  const Prepared prepared = prepared_at(prepared_.as(), weights.format, planes * count);
  each_row(count, [&](int row) {
    loops.prepare(
        {weights.format, in[row], 0, 1, 0, weights.blocks, from_row(prepared, planes * row), high_precision});
  });
  const Bands bands(count, panels, pool.size());
  pool.each(bands.count * panels, [&](int task) {
    const int panel = task % panels, first = bands.begin(task / panels), end = bands.end(task / panels);
    if (options.allowed != nullptr && options.allowed[panel] == 0) return;
    loops.multiply({.weights = &weights,
                    .panel = panel,
                    .inputs = from_row(prepared, planes * first),
                    .count = end - first,
                    .out = out[first] + panel * kPanel,
                    .out_stride = out.stride,
                    .high_precision = high_precision});
    if (options.soft_cap == 0) return;
    for (int row = first; row < end; ++row)
      loops.soft_cap(options.soft_cap, kPanel, out[row] + panel * kPanel);
  });
}

// A head need not begin at a block or a panel, so its inputs and outputs both pass through padded copies.
void Cpu::multiply_heads(Rows in, int count, std::span<const Matrix> matrices, Rows out) {
  if (count == 0) return;
  const Packed& first = matrices.front().packed;
  const int heads = static_cast<int>(matrices.size()), panels = panels_of(first);
  prepared_.ensure(prepared_bytes(first.format, first.blocks, heads * count));
  const Prepared prepared = prepared_at(prepared_.as(), first.format, heads * count);
  each_row(count, [&](int row) {
    float padded[kMaxHeadSize] = {};
    for (int head = 0; head < heads; ++head) {
      std::copy_n(in[row] + head * first.inputs, first.inputs, padded);
      loops.prepare({first.format, padded, 0, 1, 0, first.blocks, from_row(prepared, head * count + row)});
    }
  });
  pool.each(heads * panels, [&](int task) {
    const int head = task / panels, panel = task % panels, column = panel * kPanel;
    PanelRows products;
    for (int done = 0; done < count; done += PanelRows::kCount) {
      const int rows = std::min(PanelRows::kCount, count - done);
      loops.multiply({&matrices[head].packed, panel, from_row(prepared, head * count + done), rows,
                      products.values, kPanel});
      for (int row = 0; row < rows; ++row) {
        std::copy_n(products.values + row * kPanel, std::min(kPanel, first.outputs - column),
                    out[done + row] + head * first.outputs + column);
      }
    }
  });
}

}  // namespace tokenloom
