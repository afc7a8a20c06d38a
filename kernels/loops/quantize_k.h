// Floats into Q4_K, Q5_K and Q6_K. A panel has a whole byte for each step, where a file has 6 bits in the
// first two, so the scales that suit each block survive almost unrounded.
#pragma once

namespace tokenloom {
namespace {

// For each of kLanes outputs: a weight is scale * code - minimum, and a code is in [lowest, highest].
struct Grid {
  Vec scale, minimum;
};

// The weights that share a scale.
class Stretch {
 public:
  Stretch(const Columns& columns, int first, int count, float lowest, float highest)
      : values_(columns.values + first), count_(count), lowest_(lowest), highest_(highest) {
    low_ = high_ = splat(0.0f);
    for (int k = 0; k < count; ++k) low_ = min(at(k), low_), high_ = max(at(k), high_);
    // An error in a large weight harms the model more, so it counts for more.
    const Vec typical = (high_ - low_) * splat(0.25f);
    total_ = sum_ = splat(0.0f);
    for (int k = 0; k < count; ++k) {
      importance_[k] = abs(at(k)) + typical;
      total_ = total_ + importance_[k];
      sum_ = fma(importance_[k], at(k), sum_);
    }
  }

  // Each trial rounds the weights to a grid that ends a little inside or outside them, and then fits a grid
  // to those codes by least squares.
  Grid best_grid() {
    const Vec step = (high_ - low_) * splat(1.0f / highest_);
    const Vec extreme = if_less(abs(low_), high_, high_, low_);
    for (int trial = 0; trial < kTrials; ++trial) {
      if (lowest_ < 0) {
        improve({extreme * splat(1.0f / (lowest_ - 0.5f + 0.25f * static_cast<float>(trial))), splat(0.0f)});
      } else {
        const Vec low = fma(step, splat(kInsets[trial % 4]), low_);
        const Vec high = fma(step, splat(-kInsets[trial / 4]), high_);
        improve({(high - low) * splat(1.0f / highest_), splat(0.0f) - low});
      }
    }
    improve(best_);
    return best_;
  }

 private:
  static constexpr int kTrials = 16;
  static constexpr float kInsets[4] = {-0.3f, 0.0f, 0.3f, 0.6f};  // in steps

  Vec at(int k) const { return load(values_[k]); }

  void improve(const Grid grid) {
    const Vec zero = splat(0.0f), inverse = inverse_or_zero(grid.scale);
    Vec codes = zero, squares = zero, products = zero;
    for (int k = 0; k < count_; ++k) {
      const Vec own = clamp(nearest((at(k) + grid.minimum) * inverse), lowest_, highest_);
      const Vec weighted = own * importance_[k];
      codes = codes + weighted;
      squares = fma(weighted, own, squares);
      products = fma(weighted, at(k), products);
    }
    Vec minimum = zero;
    if (lowest_ == 0) {
      const Vec determinant = total_ * squares - codes * codes;
      const Vec solved = (codes * products - squares * sum_) / determinant;
      minimum = max(if_less(total_ * squares * splat(1e-4f), determinant, solved, grid.minimum), zero);
    }
    const Vec scale = fma(minimum, codes, products) * inverse_or_zero(squares);
    // The squared error, less a sum that is the same for every grid.
    const Vec error = minimum * fma(minimum, total_, sum_ + sum_) - scale * fma(minimum, codes, products);
    best_ = {if_less(error, least_, scale, best_.scale), if_less(error, least_, minimum, best_.minimum)};
    least_ = min(error, least_);
  }

  const float (*values_)[kLanes];
  const int count_;
  const float lowest_, highest_;
  Vec low_, high_, importance_[kBlock], total_, sum_;
  Grid best_ = {splat(0.0f), splat(0.0f)};
  Vec least_ = splat(HUGE_VALF);
};

// Stores one f16 factor for some values, and a row of bytes for each. The values become what those give.
void round_to_steps(Vec* values, int count, float most, uint8_t* factors, uint8_t* rows, int row_stride) {
  Vec largest = splat(0.0f);
  for (int i = 0; i < count; ++i) largest = max(abs(values[i]), largest);
  // A little more, since a small factor is rounded coarsely, and must still reach the largest.
  const Vec factor = through_f16(fma(largest, splat(1.0f / most), splat(0x1p-25f)));
  store_f16(factor, reinterpret_cast<uint16_t*>(factors));
  for (int i = 0; i < count; ++i) {
    const Vec steps = clamp(nearest(values[i] * inverse_or_zero(factor)), -most, most);
    store_integers(if_less(steps, splat(128.0f), steps, steps - splat(256.0f)),
                   reinterpret_cast<int8_t*>(rows + i * row_stride));
    values[i] = steps * factor;
  }
}

// Half a block's codes, of 4 to 6 bits.
void store_codes(const Vec (&codes)[kBlock], int bits, uint8_t* lines) {
  Vec bytes[6][4];
  for (auto& line : bytes) line[0] = line[1] = line[2] = line[3] = splat(0.0f);
  for (int k = 0; k < kBlock; ++k) {
    const int group = k / 4, bit = group * (bits - 4);
    const Vec high = high_nibbles(codes[k]);
    Vec &low_byte = bytes[group / 2][k % 4], &high_byte = bytes[4 + bit / 8][k % 4];
    low_byte = fma(fma(high, splat(-16.0f), codes[k]), splat(group % 2 ? 16.0f : 1.0f), low_byte);
    high_byte = fma(high, splat(static_cast<float>(1 << bit % 8)), high_byte);
  }
  for (int line = 0; line < bits; ++line) {
    const auto pair = [&](int at) { return fma(bytes[line][at + 1], splat(256.0f), bytes[line][at]); };
    store_words(pair(0), pair(2), lines + line * kLine);
  }
}

template <class L>
void quantize_runs(const Source& source, const Packed& packed, int panel) {
  constexpr int kSize = kBlock / L::kParts;
  constexpr float kLowest = -L::kZero, kHighest = (1 << L::kBits) - 1 - L::kZero;
  uint8_t* run = packed.data + panel * packed.panel_bytes;
  for (int first = 0; first < packed.blocks; first += L::kRunBlocks, run += L::kRunBytes) {
    const int blocks = lesser(L::kRunBlocks, packed.blocks - first), count = blocks * L::kParts;
    for (int half = 0; half < 2; ++half) {
      Columns columns[L::kRunBlocks];
      Vec scales[L::kRunBlocks * L::kParts], minimums[L::kRunBlocks * L::kParts];
      for (int b = 0; b < blocks; ++b)
        columns[b] = Columns(source, packed, panel * kPanel + half * kLanes, first + b);
      for (int i = 0; i < count; ++i) {
        Stretch stretch(columns[i / L::kParts], i % L::kParts * kSize, kSize, kLowest, kHighest);
        const Grid grid = stretch.best_grid();
        scales[i] = grid.scale, minimums[i] = grid.minimum;
      }
      uint8_t *factors = run + half * kLanes * 2, *steps = run + L::kStepsAt + half * kLanes;
      if constexpr (L::kHasMinimum) {
        round_to_steps(scales, count, 255, factors, steps, 2 * kPanel);
        round_to_steps(minimums, count, 255, factors + kLine, steps + kPanel, 2 * kPanel);
      } else {
        round_to_steps(scales, count, 127, factors, steps, kPanel);
      }
      for (int b = 0; b < blocks; ++b) {
        Vec codes[kBlock];
        for (int k = 0; k < kBlock; ++k) {
          const int i = b * L::kParts + k / kSize;
          const Vec code = nearest((columns[b][k] + minimums[i]) * inverse_or_zero(scales[i]));
          codes[k] = clamp(code, kLowest, kHighest) - splat(kLowest);
        }
        store_codes(codes, L::kBits, run + L::kCodesAt + b * L::kCodeBytes + half * L::kHalfBytes);
      }
    }
  }
}

}  // namespace
}  // namespace tokenloom
