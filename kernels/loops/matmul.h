// Rows of activations times a panel of weights.
#pragma once

namespace tokenloom {
namespace {

template <class L>
struct InputBlock {
  float scale;
  float negated_sum;           // of the inputs, for the weights' minimum
  int32_t offsets[L::kParts];  // cancel the constant that made the weights unsigned
  typename Dot<L::kCodeBits>::Input values[kBlock];
};

// 8-bit inputs are made more precise by a second block that holds what the first one's rounding lost.
template <class L>
TL_INLINE int planes(bool high_precision) {
  return high_precision && sizeof(typename Dot<L::kCodeBits>::Input) == 1 ? 2 : 1;
}

// What the range of the inputs has to cover. Weights are at most 255, so two products fit in 16 bits if their
// inputs, and the sum of their inputs, are at most 128 in size. That costs about a third of a bit.
template <class L>
TL_INLINE Vec reach(Vec x) {
  return Dot<L::kCodeBits>::kPairsSaturate ? max(abs(x), abs(x + swap_pairs(x))) : abs(x);
}

template <class L>
void quantize_row(const float* row, int blocks, bool high_precision, uint8_t* out) {
  constexpr float kRange = sizeof(typename Dot<L::kCodeBits>::Input) == 1 ? 127.0f : 32767.0f;
  auto* block = reinterpret_cast<InputBlock<L>*>(out);
  for (int b = 0; b < blocks; ++b) {
    Vec low = load(row + b * kBlock), high = load(row + b * kBlock + kLanes);
    for (int plane = 0; plane < planes<L>(high_precision); ++plane, ++block) {
      const float largest = max_of(max(reach<L>(low), reach<L>(high)));
      const Vec inverse = splat(largest > 1e-30f ? kRange / largest : 0.0f);
      // The clamp only matters for NaN and infinity, which must not reach a conversion to integers.
      const Vec low_steps = clamp(nearest(low * inverse), -kRange, kRange);
      const Vec high_steps = clamp(nearest(high * inverse), -kRange, kRange);
      block->scale = largest * (1.0f / kRange);
      for (int part = 0; part < L::kParts; ++part) {
        const float sum = sum_of(L::kParts == 1 ? low_steps + high_steps
                                 : part == 0    ? low_steps
                                                : high_steps);
        block->offsets[part] = -L::kZero * static_cast<int32_t>(sum);
        block->negated_sum = -sum * block->scale;
      }
      store_inputs(low_steps, block->values);
      store_inputs(high_steps, block->values + kLanes);
      low = fma(low_steps, splat(-block->scale), low);
      high = fma(high_steps, splat(-block->scale), high);
    }
  }
}

size_t prepared_bytes(const Packed& weights, bool high_precision) {
  const size_t blocks = static_cast<size_t>(weights.blocks);
  if (!is_quantized(weights.format)) return blocks * kBlock * sizeof(float);
  return with_layout(weights.format,
                     [&]<class L>(L) { return blocks * planes<L>(high_precision) * sizeof(InputBlock<L>); });
}

void prepare(const Packed& weights, bool high_precision, const float* row, uint8_t* out) {
  if (is_quantized(weights.format)) {
    with_layout(weights.format,
                [&]<class L>(L) { quantize_row<L>(row, weights.blocks, high_precision, out); });
  } else {
    memcpy(out, row, prepared_bytes(weights, high_precision));
  }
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

template <class L>
struct QuantizedTiles {
  using D = Dot<L::kCodeBits>;
  static constexpr int kRows = D::kRows;
  static constexpr int kWholePanelRows = D::kWholePanelRows;

  template <int Rows, int Vecs, class Input>
  TL_INLINE static void add_part(Tile<Rows, Vecs>& tile, const uint8_t* factors, const uint8_t* block,
                                 int half, int part, const Input& input) {
    constexpr int kGroups = kBlock / 4 / L::kParts;
    typename D::Sum sums[Rows][Vecs];
    TL_UNROLL for (int r = 0; r < Rows; ++r) {
      TL_UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] = D::start(input(r)->offsets[part]);
    }
    TL_UNROLL for (int step = 0; step < kGroups; ++step) {
      const int group = part * kGroups + step;
      typename D::Weights four[Vecs];
      TL_UNROLL for (int v = 0; v < Vecs; ++v) { four[v] = D::weights(codes_of<L>(block, half + v, group)); }
      TL_UNROLL for (int r = 0; r < Rows; ++r) {
        TL_UNROLL for (int v = 0; v < Vecs; ++v) D::add(sums[r][v], four[v], input(r)->values + 4 * group);
      }
    }
    TL_UNROLL for (int v = 0; v < Vecs; ++v) {
      const Vec scales = scale_of<L>(factors, block, half + v, part);
      const Vec minimums = L::kHasMinimum ? scale_of<L>(factors, block, half + v, 1) : scales;
      TL_UNROLL for (int r = 0; r < Rows; ++r) {
        Vec& total = tile.sums[r][v];
        total = fma(D::finish(sums[r][v], input(r)->offsets[part]), scales * splat(input(r)->scale), total);
        if constexpr (L::kHasMinimum) total = fma(minimums, splat(input(r)->negated_sum), total);
      }
    }
  }

  template <int Rows, int Vecs>
  static void run(const Product& product, const uint8_t* weights, int row, int half, Lookahead ahead) {
    const int depth = planes<L>(product.high_precision), blocks = product.weights->blocks;
    const uint8_t *inputs = product.rows + row * product.row_bytes, *factors = weights;
    const size_t stride = product.row_bytes;
    const auto input = [&](int r) { return reinterpret_cast<const InputBlock<L>*>(inputs + r * stride); };
    Tile<Rows, Vecs> tile;
    for (int b = 0; b < blocks; ++b, weights += L::kBlockBytes) {
      if (L::kFactorBytes > 0 && b % L::kRunBlocks == 0) factors = weights, weights += L::kFactorBytes;
      ahead.advance();
      for (int plane = 0; plane < depth; ++plane, inputs += sizeof(InputBlock<L>)) {
        TL_UNROLL for (int part = 0; part < L::kParts; ++part)
            add_part(tile, factors, weights, half, part, input);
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
  const int blocks = product.weights->blocks,
            lines = static_cast<int>((panel_bytes / blocks + kLine - 1) / kLine);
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
    default:
      return with_layout(product.weights->format,
                         [&]<class L>(L) { multiply_in<QuantizedTiles<L>>(product); });
  }
}

}  // namespace
}  // namespace tokenloom
