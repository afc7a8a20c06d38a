// Small pieces that several loops use.
#pragma once

namespace tokenloom {
namespace {

constexpr int kLine = 64;  // bytes in a cache line
constexpr float kMinusInfinity = -HUGE_VALF;

TL_INLINE int lesser(int a, int b) { return a < b ? a : b; }
TL_INLINE int greater(int a, int b) { return a > b ? a : b; }
TL_INLINE int padded(int count) { return (count + kLanes - 1) / kLanes * kLanes; }

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls `body(Count<count>)`, for a count in [1, Most].
template <int Most, class Body>
TL_INLINE void with_count(int count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, body);
  }
  body(Count<Most>{});
}

template <Format F>
TL_INLINE Vec load_as(const uint8_t* data, size_t index) {
  if constexpr (F == Format::kF32) return load(reinterpret_cast<const float*>(data) + index);
  if constexpr (F == Format::kF16) return load_f16(reinterpret_cast<const uint16_t*>(data) + index);
  if constexpr (F == Format::kBF16) return load_bf16(reinterpret_cast<const uint16_t*>(data) + index);
}

TL_INLINE Vec load_as(Format format, const uint8_t* data, size_t index) {
  if (format == Format::kF32) return load_as<Format::kF32>(data, index);
  return format == Format::kF16 ? load_as<Format::kF16>(data, index) : load_as<Format::kBF16>(data, index);
}

TL_INLINE Vec clamp(Vec x, float low, float high) { return min(max(x, splat(low)), splat(high)); }

// Within 2 units in the last place. Exactly 0 below -87, so a masked value weighs nothing.
TL_INLINE Vec exp(Vec x) {
  const Vec bounded = clamp(x, -87.0f, 88.0f);
  const Vec n = nearest(bounded * splat(1.44269504f));
  // ln 2 in two parts: the first has few enough bits for its product with n to be exact.
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));
  Vec sum = fma(splat(1.0f / 5040), r, splat(1.0f / 720));
  sum = fma(sum, r, splat(1.0f / 120));
  sum = fma(sum, r, splat(1.0f / 24));
  sum = fma(sum, r, splat(1.0f / 6));
  sum = fma(sum, r, splat(0.5f));
  sum = fma(fma(sum, r, splat(1.0f)), r, splat(1.0f));
  return if_less(x, splat(-87.0f), splat(0.0f), times_power_of_two(sum, n));
}

template <int Rows, int Vecs>
struct Tile {
  Vec sums[Rows][Vecs];

  TL_INLINE Tile() {
    TL_UNROLL for (int r = 0; r < Rows; ++r) {
      TL_UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] = splat(0.0f);
    }
  }

  // Adds the outer product of `scalar(row)` and `vector(column)`.
  template <class Scalar, class Vector>
  TL_INLINE void add(const Scalar& scalar, const Vector& vector) {
    Vec columns[Vecs];
    TL_UNROLL for (int v = 0; v < Vecs; ++v) columns[v] = vector(v);
    TL_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat(scalar(r));
      TL_UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] = fma(factor, columns[v], sums[r][v]);
    }
  }

  template <class Take>
  TL_INLINE void each(const Take& take) const {
    TL_UNROLL for (int r = 0; r < Rows; ++r) {
      TL_UNROLL for (int v = 0; v < Vecs; ++v) take(r, v, sums[r][v]);
    }
  }
};

// The layout of a quantized block, for weights of `Bits` bits.
template <int Bits>
struct BlockLayout {
  static constexpr int kZero = 1 << (Bits - 1);
  static constexpr int kScaleBytes = kPanel * 2;
  static constexpr int kHalfBytes = kLanes * kBlock * Bits / 8;
  static constexpr int kBytes = kScaleBytes + 2 * kHalfBytes;
};

}  // namespace
}  // namespace tokenloom
