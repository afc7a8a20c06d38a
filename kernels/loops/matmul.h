// Rows of activations times a panel of weights.
#pragma once

namespace tokenloom {
namespace {

template <class Dot>
struct InputBlock {
  float scale;
  int32_t offset;  // cancels the constant that made the weights unsigned
  typename Dot::Input values[kBlock];
};

// 8-bit inputs are made fine by a second block that holds what the first one's rounding lost.
template <class Dot>
TL_INLINE int planes(bool fine) {
  return fine && sizeof(typename Dot::Input) == 1 ? 2 : 1;
}

// What the range of the inputs has to cover. Weights are at most 255, so two products fit in 16 bits if their
// inputs, and the sum of their inputs, are at most 128 in size. That costs about a third of a bit.
template <class Dot>
TL_INLINE Vec reach(Vec x) {
  return Dot::kPairsSaturate ? max(abs(x), abs(x + swap_pairs(x))) : abs(x);
}

template <class Dot>
void quantize_row(const float* row, int blocks, bool fine, uint8_t* out) {
  constexpr float kRange = sizeof(typename Dot::Input) == 1 ? 127.0f : 32767.0f;
  auto* block = reinterpret_cast<InputBlock<Dot>*>(out);
  for (int b = 0; b < blocks; ++b) {
    Vec low = load(row + b * kBlock), high = load(row + b * kBlock + kLanes);
    for (int plane = 0; plane < planes<Dot>(fine); ++plane, ++block) {
      const float largest = max_of(max(reach<Dot>(low), reach<Dot>(high)));
      const Vec inverse = splat(largest > 1e-30f ? kRange / largest : 0.0f);
      // The clamp only matters for NaN and infinity, which must not reach a conversion to integers.
      const Vec low_steps = clamp(nearest(low * inverse), -kRange, kRange);
      const Vec high_steps = clamp(nearest(high * inverse), -kRange, kRange);
      block->scale = largest * (1.0f / kRange);
      block->offset = -BlockLayout<Dot::kBits>::kZero * static_cast<int32_t>(sum_of(low_steps + high_steps));
      store_inputs(low_steps, block->values);
      store_inputs(high_steps, block->values + kLanes);
      low = fma(low_steps, splat(-block->scale), low);
      high = fma(high_steps, splat(-block->scale), high);
    }
  }
}

size_t prepared_bytes(const Packed& weights, bool fine) {
  const size_t blocks = static_cast<size_t>(weights.blocks);
  if (weights.format == Format::kQ8_0) return blocks * planes<Dot8>(fine) * sizeof(InputBlock<Dot8>);
  if (weights.format == Format::kQ4_0) return blocks * planes<Dot4>(fine) * sizeof(InputBlock<Dot4>);
  return blocks * kBlock * sizeof(float);
}

void prepare(const Packed& weights, bool fine, const float* row, uint8_t* out) {
  if (weights.format == Format::kQ8_0) return quantize_row<Dot8>(row, weights.blocks, fine, out);
  if (weights.format == Format::kQ4_0) return quantize_row<Dot4>(row, weights.blocks, fine, out);
  memcpy(out, row, prepared_bytes(weights, fine));
}

// A panel is read once for each tile. Each of those passes fetches its share of the weights that come next,
// so memory stays busy while the core computes.
struct Lookahead {
  const uint8_t* next;
  int lines;  // for each block

  TL_INLINE void advance() {
    for (int line = 0; line < lines; ++line, next += kLine) fetch(next);
  }
};

template <int Rows, int Vecs>
TL_INLINE void write_out(const Tile<Rows, Vecs>& tile, const Product& product, int row, int half) {
  float* first = product.out + row * product.out_stride + half * kLanes;
  const size_t stride = product.out_stride;
  const bool accumulate = product.accumulate;
  tile.each([&](int r, int v, Vec sum) {
    float* out = first + r * stride + v * kLanes;
    store(accumulate ? load(out) + sum : sum, out);
  });
}

template <class Dot>
struct QuantizedTiles {
  static constexpr int kRows = Dot::kRows;
  static constexpr int kWholePanelRows = Dot::kWholePanelRows;

  template <int Rows, int Vecs>
  static void run(const Product& product, const uint8_t* weights, int row, int half, Lookahead ahead) {
    using Layout = BlockLayout<Dot::kBits>;
    const int depth = planes<Dot>(product.fine);
    const uint8_t* inputs = product.rows + row * product.row_bytes;
    const size_t stride = product.row_bytes;
    const auto input = [&](int r) { return reinterpret_cast<const InputBlock<Dot>*>(inputs + r * stride); };
    Tile<Rows, Vecs> tile;
    for (int b = product.weights->blocks; b > 0; --b, weights += Layout::kBytes) {
      ahead.advance();
      const uint8_t* values = weights + Layout::kScaleBytes + half * Layout::kHalfBytes;
      for (int plane = 0; plane < depth; ++plane, inputs += sizeof(InputBlock<Dot>)) {
        typename Dot::Sum sums[Rows][Vecs];
        TL_UNROLL for (int r = 0; r < Rows; ++r) {
          TL_UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] = Dot::start(input(r)->offset);
        }
        TL_UNROLL for (int group = 0; group < kBlock / 4; ++group) {
          typename Dot::Weights four[Vecs];
          TL_UNROLL for (int v = 0; v < Vecs; ++v) four[v] =
              Dot::weights(values + v * Layout::kHalfBytes, group);
          TL_UNROLL for (int r = 0; r < Rows; ++r) {
            TL_UNROLL for (int v = 0; v < Vecs; ++v)
                Dot::add(sums[r][v], four[v], input(r)->values + 4 * group);
          }
        }
        TL_UNROLL for (int v = 0; v < Vecs; ++v) {
          const Vec scales = load_as<Format::kF16>(weights, (half + v) * kLanes);
          TL_UNROLL for (int r = 0; r < Rows; ++r) {
            const Vec sum = Dot::finish(sums[r][v], input(r)->offset);
            tile.sums[r][v] = fma(sum, scales * splat(input(r)->scale), tile.sums[r][v]);
          }
        }
      }
    }
    write_out(tile, product, row, half);
  }
};

template <Format F>
struct FloatTiles {
  static constexpr int kRows = kFloatRows;
  static constexpr int kWholePanelRows = kFloatRows * kFloatVecs / 2;

  template <int Rows, int Vecs>
  static void run(const Product& product, const uint8_t* weights, int row, int half, Lookahead ahead) {
    const float* inputs = reinterpret_cast<const float*>(product.rows + row * product.row_bytes);
    const size_t stride = product.row_bytes / sizeof(float), end = size_t{kBlock} * product.weights->blocks;
    Tile<Rows, Vecs> tile;
    for (size_t k = 0; k < end; ++k) {
      if (k % kBlock == 0) ahead.advance();
      tile.add([&](int r) { return inputs[r * stride + k]; },
               [&](int v) { return load_as<F>(weights, k * kPanel + (half + v) * kLanes); });
    }
    write_out(tile, product, row, half);
  }
};

template <class Tiles>
void multiply_in(const Product& product) {
  constexpr size_t kNearby = 4096;
  const size_t panel_bytes = product.weights->panel_bytes;
  const uint8_t* weights = product.weights->data + product.panel * panel_bytes;
  const int tiles = (product.count + Tiles::kRows - 1) / Tiles::kRows;
  const int tallest = (product.count + tiles - 1) / tiles;
  const int passes = tiles * (tallest <= Tiles::kWholePanelRows ? 1 : 2);
  const int blocks = product.weights->blocks, lines = static_cast<int>(panel_bytes / blocks / kLine);
  int pass = 0;
  const auto share = [&] {
    const int first = lines * pass / passes, end = lines * (pass + 1) / passes;
    ++pass;
    const size_t distance = passes == 1 ? kNearby : panel_bytes + size_t{kLine} * first * blocks;
    return Lookahead{weights + distance, end - first};
  };
  for (int tile = 0; tile < tiles; ++tile) {
    const int row = product.count * tile / tiles;
    with_count<Tiles::kRows>(product.count * (tile + 1) / tiles - row, [&](auto height) {
      constexpr int kHeight = decltype(height)::value;
      if constexpr (kHeight <= Tiles::kWholePanelRows) {
        if (passes == tiles) return Tiles::template run<kHeight, 2>(product, weights, row, 0, share());
      }
      if constexpr (Tiles::kWholePanelRows < Tiles::kRows) {
        for (int half = 0; half < 2; ++half)
          Tiles::template run<kHeight, 1>(product, weights, row, half, share());
      }
    });
  }
}

void multiply(const Product& product) {
  switch (product.weights->format) {
    case Format::kF32:
      return multiply_in<FloatTiles<Format::kF32>>(product);
    case Format::kF16:
      return multiply_in<FloatTiles<Format::kF16>>(product);
    case Format::kBF16:
      return multiply_in<FloatTiles<Format::kBF16>>(product);
    case Format::kQ8_0:
      return multiply_in<QuantizedTiles<Dot8>>(product);
    case Format::kQ4_0:
      return multiply_in<QuantizedTiles<Dot4>>(product);
  }
}

}  // namespace
}  // namespace tokenloom
