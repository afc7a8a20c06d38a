// Small pieces that several loops use.
#pragma once

namespace tokenloom {
namespace {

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

// The vector at `index`, with `filler` in any lanes from `count` on.
TL_INLINE Vec load_within(const float* values, int index, int count, float filler) {
  if (index + kLanes <= count) return load(values + index);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = index + i < count ? values[index + i] : filler;
  return load(lanes);
}

TL_INLINE void store_within(Vec vector, float* values, int index, int count) {
  if (index + kLanes <= count) return store(vector, values + index);
  float lanes[kLanes];
  store(vector, lanes);
  for (int i = 0; index + i < count; ++i) values[index + i] = lanes[i];
}

// Joins all lanes, in the one order that every instruction set uses. Each lane gets the result.
template <class Join>
TL_INLINE Vec across_lanes(Vec x, const Join& join) {
  x = join(x, exchange<8>(x));
  x = join(x, exchange<4>(x));
  x = join(x, exchange<2>(x));
  return join(x, exchange<1>(x));
}

TL_INLINE Vec sum_across(Vec x) {
  return across_lanes(x, [](Vec a, Vec b) { return a + b; });
}
TL_INLINE Vec max_across(Vec x) {
  return across_lanes(x, [](Vec a, Vec b) { return max(a, b); });
}
TL_INLINE float sum_of(Vec x) { return first_lane(sum_across(x)); }
TL_INLINE float max_of(Vec x) { return first_lane(max_across(x)); }

TL_INLINE float sum_of_squares(const float* values, int count) {
  Vec squares = splat(0.0f);
  for (int i = 0; i < count; i += kLanes) {
    const Vec x = load_within(values, i, count, 0.0f);
    squares = fma(x, x, squares);
  }
  return sum_of(squares);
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

TL_INLINE Vec times_sigmoid(Vec x, Vec of) { return x / (splat(1.0f) + exp(splat(0.0f) - of)); }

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

  template <class Source>
  TL_INLINE void read(const Source& source) {
    TL_UNROLL for (int r = 0; r < Rows; ++r) {
      TL_UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] = source(r, v);
    }
  }

  template <class Take>
  TL_INLINE void each(const Take& take) const {
    TL_UNROLL for (int r = 0; r < Rows; ++r) {
      TL_UNROLL for (int v = 0; v < Vecs; ++v) take(r, v, sums[r][v]);
    }
  }
};

}  // namespace
}  // namespace tokenloom
