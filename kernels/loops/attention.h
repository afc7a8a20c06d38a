// Attention over one segment of the cache, as two matrix products with a softmax between them.
#pragma once

namespace tokenloom {
namespace {

constexpr int kPageVecs = kPageTokens / kLanes;

// Values are kept finite: a position that a query cannot see has weight 0, and 0 times infinity is NaN.
void store_halves(const float* values, int count, uint16_t* out) {
  constexpr float kLargestHalf = 65504.0f;
  for (int d = 0; d < count; d += kLanes)
    store_f16(clamp(load_within(values, d, count, 0.0f), -kLargestHalf, kLargestHalf), out + d);
}

void store_kv(const HeadLayout& layout, const float* key, const float* value, int slot, uint16_t* page) {
  uint16_t* row = page + layout.values_at + slot * layout.value_stride;
  if (layout.values_at == 0) return store_halves(key, layout.key_size, row);
  store_halves(value, layout.value_size, row);
  uint16_t keys[kMaxHeadSize];
  store_halves(key, layout.key_size, keys);
  for (int d = 0; d < layout.key_size; ++d) page[d * kPageTokens + slot] = keys[d];
}

using Scores = float[kSegmentTokens];

// The first tile to read a segment finds it in memory rather than in cache. It fetches the values while it
// reads the keys, and then the next head's keys, which follow, while it reads the values.
template <int Rows, int Vecs, bool Cold>
void score(const Segment& segment, const Query* queries, int first, Scores* scores) {
  const uint16_t* keys[Vecs];
  TL_UNROLL for (int v = 0; v < Vecs; ++v) {
    keys[v] = segment.pages[(first + v) / kPageVecs] + (first + v) % kPageVecs * kLanes;
  }
  Tile<Rows, Vecs> tile;
  for (int d = 0; d < segment.layout.key_size; ++d) {
    if constexpr (Cold) {
      TL_UNROLL for (int v = 0; v < Vecs; v += kPageVecs)
          fetch(keys[v] + (segment.layout.key_size + d) * kPageTokens);
    }
    tile.add([&](int r) { return queries[r].vector[d]; },
             [&](int v) { return load_f16(keys[v] + d * kPageTokens); });
  }
  const Vec scale = splat(segment.scale);
  tile.each([&](int r, int v, Vec sum) { store(sum * scale, scores[r] + (first + v) * kLanes); });
}

// A latent head's keys lie position by position, so that they can serve as values. Each score is then a sum
// across lanes.
template <int Rows>
void score_latent(const Segment& segment, const Query* queries, int begin, int end, Scores* scores) {
  const int stride = segment.layout.value_stride;
  for (int position = begin; position < end; position += kFloatVecs) {
    const uint16_t* keys = segment.pages[position / kPageTokens] + position % kPageTokens * stride;
    Tile<Rows, kFloatVecs> tile;
    for (int d = 0; d < stride; d += kLanes) {
      tile.add_vectors([&](int r) { return load(queries[r].vector + d); },
                       [&](int v) { return load_f16(keys + v * stride + d); });
    }
    tile.each([&](int r, int v, Vec sum) { scores[r][position + v] = sum_of(sum) * segment.scale; });
  }
}

// Replaces scores in [begin, end), whole vectors, with weights; those that the query cannot see become 0.
void softmax(const Query& query, int begin, int end, int padded_value_size, float* scores) {
  for (int i = begin; i < query.begin; ++i) scores[i] = kMinusInfinity;
  for (int i = query.end; i < end; ++i) scores[i] = kMinusInfinity;
  Vec highs = splat(kMinusInfinity), total = splat(0.0f);
  for (int i = begin; i < end; i += kLanes) highs = max(highs, load(scores + i));
  const float high = max_of(highs);
  for (int i = begin; i < end; i += kLanes) {
    const Vec weights = exp(load(scores + i) - splat(high));
    store(weights, scores + i);
    total = total + weights;
  }
  query.partial[padded_value_size] = high;
  query.partial[padded_value_size + 1] = sum_of(total);
}

template <int Rows, int Vecs, bool Cold>
void weighted_values(const Segment& segment, const Query* queries, int begin, int end, int first,
                     const Scores* weights) {
  const int width = segment.layout.value_stride;
  Tile<Rows, Vecs> tile;
  for (int position = begin; position < end;) {
    const uint16_t* values = segment.pages[position / kPageTokens] + segment.layout.values_at +
                             position % kPageTokens * width + first * kLanes;
    const int stop = lesser(end, (position / kPageTokens + 1) * kPageTokens);
    for (; position < stop; ++position, values += width) {
      if constexpr (Cold) {
        TL_UNROLL for (int v = 0; v < Vecs; v += 2) fetch(values + kPageTokens * width + v * kLanes);
      }
      tile.add([&](int r) { return weights[r][position]; },
               [&](int v) { return load_f16(values + v * kLanes); });
    }
  }
  tile.each([&](int r, int v, Vec sum) { store(sum, queries[r].partial + (first + v) * kLanes); });
}

template <int Rows, bool Cold>
void attend_tile(const Segment& segment, const Query* queries) {
  // Short tiles grow wider, to keep enough sums in flight.
  constexpr int kVecs = Rows * 2 <= kFloatRows && kFloatVecs < 4 ? 2 * kFloatVecs : kFloatVecs;
  int begin = kSegmentTokens, end = 0;
  for (int r = 0; r < Rows; ++r) begin = lesser(begin, queries[r].begin), end = greater(end, queries[r].end);
  const int first_vec = begin / kLanes, end_vec = padded(end) / kLanes;
  alignas(kLine) Scores scores[Rows];
  if (segment.layout.values_at == 0) {
    score_latent<Rows>(segment, queries, first_vec * kLanes, end_vec * kLanes, scores);
  } else {
    for (int v = first_vec; v < end_vec; v += kVecs) {
      with_count<kVecs>(end_vec - v, [&](auto vecs) {
        score<Rows, decltype(vecs)::value, Cold>(segment, queries, v, scores);
      });
    }
  }
  const int head_vecs = padded(segment.layout.value_size) / kLanes;
  for (int r = 0; r < Rows; ++r)
    softmax(queries[r], first_vec * kLanes, end_vec * kLanes, head_vecs * kLanes, scores[r]);
  for (int v = 0; v < head_vecs; v += kVecs) {
    with_count<kVecs>(head_vecs - v, [&](auto vecs) {
      weighted_values<Rows, decltype(vecs)::value, Cold>(segment, queries, begin, end, v, scores);
    });
  }
}

void attend(const Segment& segment, const Query* queries, int count) {
  for (int first = 0; first < count; first += kFloatRows) {
    with_count<kFloatRows>(count - first, [&](auto rows) {
      if (first == 0) return attend_tile<decltype(rows)::value, true>(segment, queries);
      attend_tile<decltype(rows)::value, false>(segment, queries + first);
    });
  }
}

// Joins one head's partial results, in the order of their positions. The sink is one more score, with no
// value.
void merge(const float* partials, int count, size_t stride, int value_size, float sink, float* out) {
  const int width = padded(value_size);
  float high = sink;
  for (int s = 0; s < count; ++s)
    high = high < partials[s * stride + width] ? partials[s * stride + width] : high;
  alignas(kLine) float sums[kMaxHeadSize];
  Vec total = exp(splat(sink - high));
  for (int s = 0; s < count; ++s, partials += stride) {
    const Vec weight = exp(splat(partials[width] - high));
    total = fma(weight, splat(partials[width + 1]), total);
    for (int d = 0; d < width; d += kLanes) {
      store(fma(weight, load(partials + d), s == 0 ? splat(0.0f) : load(sums + d)), sums + d);
    }
  }
  const Vec inverse = splat(1.0f) / total;
  for (int d = 0; d < width; d += kLanes) store(load(sums + d) * inverse, sums + d);
  memcpy(out, sums, value_size * sizeof(float));
}

}  // namespace
}  // namespace tokenloom
