// Floats into Q8_0 and Q4_0, which have one scale for each block.
#pragma once

namespace tokenloom {
namespace {

// One block of kLanes outputs, turned so that a vector holds one input's weight for each of them.
struct Columns {
  alignas(kLine) float values[kBlock][kLanes];

  Columns() = default;
  Columns(const Source& source, const Packed& packed, int first_output, int block) {
    const size_t width = source.format == Format::kF32 ? 4 : 2;
    const int present = lesser(kBlock, packed.inputs - block * kBlock);
    alignas(kLine) float rows[kLanes][kBlock];
    for (int lane = 0; lane < kLanes; ++lane) {
      const size_t start = static_cast<size_t>(first_output + lane) * packed.inputs + block * kBlock;
      // A copy, because a file need not align its tensors and the matrix may end inside the block.
      alignas(kLine) uint8_t raw[kBlock * sizeof(float)] = {};
      if (first_output + lane < packed.outputs) {
        if (present * width == kLine) {
          memcpy(raw, source.data + start * width, kLine);  // the usual case, at a size known when compiling
        } else {
          memcpy(raw, source.data + start * width, present * width);
        }
      }
      for (int k = 0; k < kBlock; k += kLanes) store(load_as(source.format, raw, k), rows[lane] + k);
    }
    for (int k = 0; k < kBlock; ++k) {
      for (int lane = 0; lane < kLanes; ++lane) values[k][lane] = rows[lane][k];
    }
  }

  Vec operator[](int k) const { return load(values[k]); }

  // As `hadamard` in prepare.h.
  void hadamard() {
    for (int distance = 1; distance < kBlock; distance *= 2) {
      for (int k = 0; k < kBlock; ++k) {
        if (k & distance) continue;
        const Vec a = load(values[k]), b = load(values[k + distance]);
        store(a + b, values[k]);
        store(a - b, values[k + distance]);
      }
    }
  }
};

TL_INLINE Vec through_f16(Vec x) {
  uint16_t halves[kLanes];
  store_f16(x, halves);
  return load_f16(halves);
}

TL_INLINE Vec inverse_or_zero(Vec x) { return if_less(abs(x), splat(1e-20f), splat(0.0f), splat(1.0f) / x); }

template <int Bits>
TL_INLINE Vec steps_of(Vec x, Vec inverse) {
  constexpr float kZero = 1 << (Bits - 1);
  return clamp(nearest(x * inverse), -kZero, kZero - 1);
}

// Tries several scales around the one that maps the largest weight to the longer, negative end of the range,
// and keeps the one with the least squared error. The format is unchanged, and so is the speed of using it.
// With only 4 bits, an error in a large weight harms the model more, so there it counts for more.
template <int Bits>
Vec best_scale(const Columns& columns) {
  constexpr int kTrials = 8;
  constexpr float kWidest = Bits == 8 ? 128.3f : 8.6f, kStride = Bits == 8 ? 0.6f : 0.2f;
  Vec low = columns[0], high = low;
  for (int k = 1; k < kBlock; ++k) low = min(low, columns[k]), high = max(high, columns[k]);
  const Vec extreme = if_less(abs(low), high, high, low);
  const Vec typical = abs(extreme) * splat(0.25f);
  Vec best = splat(0.0f), least = splat(HUGE_VALF);
  for (int trial = 0; trial < kTrials; ++trial) {
    const Vec scale = through_f16(extreme * splat(-1.0f / (kWidest - kStride * static_cast<float>(trial))));
    const Vec inverse = inverse_or_zero(scale), negated = splat(0.0f) - scale;
    Vec error = splat(0.0f);
    for (int k = 0; k < kBlock; ++k) {
      const Vec miss = fma(steps_of<Bits>(columns[k], inverse), negated, columns[k]);
      error = fma(miss * miss, Bits == 8 ? splat(1.0f) : abs(columns[k]) + typical, error);
    }
    best = if_less(error, least, scale, best);
    least = min(error, least);
  }
  return best;
}

template <class L>
void quantize_plain(const Source& source, const Packed& packed, int panel) {
  constexpr int Bits = L::kBits;
  uint8_t* out = packed.data + panel * packed.panel_bytes;
  for (int block = 0; block < packed.blocks; ++block, out += L::kRunBytes) {
    for (int half = 0; half < 2; ++half) {
      Columns columns(source, packed, panel * kPanel + half * kLanes, block);
      if (packed.format == Format::kQ8_H) columns.hadamard();
      const Vec scale = best_scale<Bits>(columns), inverse = inverse_or_zero(scale);
      store_f16(scale, reinterpret_cast<uint16_t*>(out) + half * kLanes);
      const auto code = [&](int k) { return steps_of<Bits>(columns[k], inverse) + splat(L::kZero); };
      const auto byte = [&](int k) { return Bits == 8 ? code(k) : fma(code(k + 4), splat(16.0f), code(k)); };
      const auto pair = [&](int k) { return fma(byte(k + 1), splat(256.0f), byte(k)); };
      uint8_t* line = out + L::kCodesAt + half * L::kHalfBytes;
      for (int k = 0; k < kBlock; k += 32 / Bits, line += kLine) store_words(pair(k), pair(k + 2), line);
    }
  }
}

}  // namespace
}  // namespace tokenloom
