// Attention over one segment of the cache: two products of 16-bit integers, with a softmax between them.
//
// A segment's weights are worked out against its own highest score, so they do not depend on the segments
// before it, and any thread may take any segment.
#pragma once

namespace tokenloom {
namespace {

using Scores = float[kSegmentTokens];
using Weights = int16_t[kSegmentTokens];
template <class Integer>
constexpr int kVecsInLine = kLine / (2 * kLanes * sizeof(Integer));

template <int Rows, int Vecs>
struct WordTile {
  Ints sums[Rows][Vecs];

  TL_INLINE WordTile() {
    TL_UNROLL for (int r = 0; r < Rows; ++r) {
      TL_UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] = splat_int(0);
    }
  }

  template <class RowWords, class ColumnWords>
  TL_INLINE void add(const RowWords& row_words, const ColumnWords& column_words) {
    Words columns[Vecs];
    TL_UNROLL for (int v = 0; v < Vecs; ++v) columns[v] = column_words(v);
    TL_UNROLL for (int r = 0; r < Rows; ++r) {
      const Words own = row_words(r);
      TL_UNROLL for (int v = 0; v < Vecs; ++v) add_pairs(sums[r][v], columns[v], own);
    }
  }

  template <class Take>
  TL_INLINE void each(const Take& take) const {
    TL_UNROLL for (int r = 0; r < Rows; ++r) {
      TL_UNROLL for (int v = 0; v < Vecs; ++v) take(r, v, to_floats(sums[r][v]));
    }
  }
};

// Fetches the segment's `upcoming` pages, so that memory stays busy while the core computes.
//
// Many tiles have time enough to fetch a few lines between their inner loops. A few tiles would have to fetch
// so many there that the core would stall. So they take turns, and with each load fetch the same place in an
// upcoming page. The inner loops are compiled with and without that, since a branch in them slows prompts.
struct PageLookahead {
  static constexpr int kSteps = 16;  // of a product's inner loop, between two calls
  static constexpr int kFewTiles = 2;

  const Segment& segment;
  int lines;  // at each call of `advance`; 0 if the tiles take turns
  int tiles, tile = 0;
  int page = 0, offset = 0;

  // The page to fetch while this one is read, or null.
  TL_INLINE const uint8_t* partner(int index) const {
    return lines == 0 && index * tiles / kSegmentPages == tile ? segment.upcoming[index] : nullptr;
  }

  TL_INLINE void advance() {
    for (int left = lines; left > 0 && page < kSegmentPages && segment.upcoming[page] != nullptr;) {
      const int some = lesser(left, (segment.layout->bytes - offset) / kLine);
      const uint8_t* first = segment.upcoming[page] + offset;
      for (int line = 0; line < some; ++line) fetch_far(first + line * kLine);
      left -= some;
      offset += some * kLine;
      if (offset == segment.layout->bytes) ++page, offset = 0;
    }
  }
};

// The scores of `Vecs` vectors of positions, from `first` on, still without the queries' scales.
template <class Integer, int Rows, int Vecs>
void score(const Segment& segment, const Query* queries, int first, PageLookahead& ahead, Scores* scores) {
  const KVPart& part = segment.layout->keys;
  const Integer* keys[Vecs];
  TL_UNROLL for (int v = 0; v < Vecs; ++v) {
    const int position = first + v * kLanes;
    keys[v] =
        integers_of<Integer>(part, segment.pages[position / kPageTokens]) + 2 * (position % kPageTokens);
  }
  for (int d = 0; d < part.stride; d += 2 * PageLookahead::kSteps) ahead.advance();
  WordTile<Rows, Vecs> tile;
  const auto sum = [&](const auto& fetch_for) TL_LAMBDA {
    for (size_t d = 0; d < size_t(part.stride); d += 2) {
      fetch_for(d);
      tile.add([&](int r) { return splat_pair(queries[r].words + d); },
               [&](int v) { return load_words(keys[v] + d * kPageTokens); });
    }
  };
  if (const uint8_t* partner = ahead.partner(first / kPageTokens)) {
    const Integer* coming[Vecs];
    TL_UNROLL for (int v = 0; v < Vecs; ++v) {
      const int position = first + v * kLanes;
      // A tile may span two pages. If the second has no partner, the first one's is fetched again.
      if (const uint8_t* own = segment.upcoming[position / kPageTokens]) partner = own;
      fetch(scales_of(part, partner));
      coming[v] = integers_of<Integer>(part, partner) + 2 * (position % kPageTokens);
    }
    sum([&](size_t d) TL_LAMBDA {
      TL_UNROLL for (int v = 0; v < Vecs; v += kVecsInLine<Integer>) fetch(coming[v] + d * kPageTokens);
    });
  } else {
    sum([](size_t) {});
  }
  Vec scales[Vecs];
  TL_UNROLL for (int v = 0; v < Vecs; ++v) {
    const int position = first + v * kLanes;
    scales[v] = load_bf16(scales_of(part, segment.pages[position / kPageTokens]) + position % kPageTokens);
  }
  tile.each([&](int r, int v, Vec sum) { store(sum * scales[v], scores[r] + first + v * kLanes); });
}

// Latent keys are laid out as values, so each score is a sum across lanes.
template <class Integer, int Rows>
void score_latent(const Segment& segment, const Query* queries, int begin, int end, PageLookahead& ahead,
                  Scores* scores) {
  const KVPart& part = segment.layout->keys;
  for (int position = begin; position < end; position += 2 * kFloatVecs) {
    const uint8_t* page = segment.pages[position / kPageTokens];
    const Integer* keys = integers_of<Integer>(part, page) + position % kPageTokens * part.stride;
    for (int parity = 0; parity < 2; ++parity) {
      ahead.advance();
      WordTile<Rows, kFloatVecs> tile;
      for (int d = 0; d < 2 * part.stride; d += 2 * kLanes) {
        tile.add([&](int r) { return load_words(queries[r].words + d + 1 - parity); },
                 [&](int v) { return load_words(keys + 2 * v * part.stride + d); });
      }
      tile.each([&](int r, int v, Vec sum) { scores[r][position + 2 * v + parity] = sum_of(sum); });
    }
  }
  for (int position = begin; position < end; position += kLanes) {
    const Vec scales =
        load_bf16(scales_of(part, segment.pages[position / kPageTokens]) + position % kPageTokens);
    for (int r = 0; r < Rows; ++r) store(load(scores[r] + position) * scales, scores[r] + position);
  }
}

// 2^x, within 4 parts in a million. It stops falling at 2^-60, since subnormal numbers are very slow.
TL_INLINE Vec exp2(Vec x) {
  const Vec bounded = max(x, splat(-60.0f));
  const Vec n = nearest(bounded), r = bounded - n;
  Vec sum = fma(splat(0.00957010191f), r, splat(0.0559178603f));
  sum = fma(sum, r, splat(0.240247448f));
  sum = fma(sum, r, splat(0.693121815f));
  return times_power_of_two(fma(sum, r, splat(0.999999261f)), n);
}

// Applies the query's biases to its scores. Returns the factor that they still lack.
TL_INLINE float add_biases(const Query& query, float* scores) {
  if (query.biases == nullptr) return query.scale;
  for (int i = query.begin / kLanes * kLanes; i < query.end; i += kLanes)
    store(fma(load(scores + i), splat(query.scale), load(query.biases + i)), scores + i);
  return 1.0f;
}

// The power of two nearest to the highest weight. Scores that the query cannot see become minus infinity.
TL_INLINE float highest_power(const Query& query, float factor, float* scores) {
  const int begin = query.begin / kLanes * kLanes, end = padded(query.end);
  for (int i = begin; i < query.begin; ++i) scores[i] = kMinusInfinity;
  for (int i = query.end; i < end; ++i) scores[i] = kMinusInfinity;
  Vec lower = splat(kMinusInfinity), upper = lower;
  for (int i = begin, j = end - kLanes; i <= j; i += kLanes, j -= kLanes)
    lower = max(load(scores + i), lower), upper = max(load(scores + j), upper);
  return first_lane(nearest(max_across(max(lower, upper)) * splat(factor)));
}

struct WeightSums {
  float total;
  float scaled_total;  // with each weight times the scale of its value
};

// Replaces each score with its weight, over two to the `power`, times the scale of its value.
TL_INLINE WeightSums weigh(const Query& query, float factor, float power, const float* value_scales,
                           float* scores) {
  const int first = query.begin / kLanes * kLanes, last = padded(query.end) - kLanes;
  const Vec scale = splat(factor), lowered = splat(-power);
  Vec total = splat(0.0f), scaled_total = splat(0.0f);
  const auto weigh_vector = [&](int i, bool is_edge) TL_LAMBDA {
    const Vec own = load(scores + i);
    Vec weight = exp2(fma(own, scale, lowered));
    if (is_edge) weight = if_less(splat(kMinusInfinity), own, weight, splat(0.0f));
    const Vec scaled = weight * load(value_scales + i);
    store(scaled, scores + i);
    total = total + weight;
    scaled_total = scaled_total + scaled;
  };
  weigh_vector(first, true);
  for (int i = first + kLanes; i < last; i += kLanes) weigh_vector(i, false);
  if (last > first) weigh_vector(last, true);
  return {sum_of(total), sum_of(scaled_total)};
}

// Turns weights into integers, and returns their scale. Their sum is fixed, so that their product with any
// values fits in 32 bits. Positions that the query cannot see get 0, as far as its tile's [begin, end).
TL_INLINE float round_weights(const Query& query, const float* weights, float sum, int begin, int end,
                              int16_t* out) {
  constexpr float kSum = 32600.0f;
  const int own_begin = query.begin / kLanes * kLanes, own_end = padded(query.end);
  const Vec inverse = splat(kSum / sum);
  for (int i = begin; i < own_begin; i += kLanes) store_integers(splat(0.0f), out + i);
  for (int i = own_begin; i < own_end; i += kLanes) store_integers(load(weights + i) * inverse, out + i);
  for (int i = own_end; i < end; i += kLanes) store_integers(splat(0.0f), out + i);
  return sum * (1.0f / kSum);
}

// The factors that bring a state and a segment to the higher of their powers. They are exact.
struct Rescaling {
  float of_state, of_segment;

  TL_INLINE Vec join(Vec state, Vec segment) const {
    return fma(segment, splat(of_segment), state * splat(of_state));
  }
};

// `sums` is the end of a state: its power and its total, which it brings up to date.
TL_INLINE Rescaling join_totals(float* sums, float power, float total) {
  const float gap = fabsf(sums[0] - power);
  const float lesser_factor = gap < 60 ? first_lane(times_power_of_two(splat(1.0f), splat(-gap))) : 0.0f;
  const Rescaling rescaling =
      sums[0] < power ? Rescaling{lesser_factor, 1.0f} : Rescaling{1.0f, lesser_factor};
  sums[0] = sums[0] < power ? power : sums[0];
  sums[1] = total * rescaling.of_segment + sums[1] * rescaling.of_state;
  return rescaling;
}

// What the product with the values needs to know of each query.
struct WeighedQuery {
  alignas(kLine) Weights weights;
  float* state;
  float scale;
  Rescaling rescaling;
};

// Each pass ends in a long chain of steps across lanes. Taking all rows through one pass before the next lets
// those chains overlap.
void softmax(const Query* queries, int rows, const float* value_scales, int begin, int end, int width,
             Scores* scores, WeighedQuery* out) {
  float factors[kFloatRows], powers[kFloatRows];
  WeightSums sums[kFloatRows];
  for (int r = 0; r < rows; ++r) factors[r] = add_biases(queries[r], scores[r]);
  for (int r = 0; r < rows; ++r) powers[r] = highest_power(queries[r], factors[r], scores[r]);
  for (int r = 0; r < rows; ++r) sums[r] = weigh(queries[r], factors[r], powers[r], value_scales, scores[r]);
  for (int r = 0; r < rows; ++r) {
    out[r].state = queries[r].state;
    out[r].scale = round_weights(queries[r], scores[r], sums[r].scaled_total, begin, end, out[r].weights);
    out[r].rescaling = join_totals(queries[r].state + width, powers[r], sums[r].total);
  }
}

// Adds `Vecs` vectors of the weighted values, from dimension `first` on, to the states.
template <class Integer, int Rows, int Vecs>
void add_values(const Segment& segment, const WeighedQuery* queries, int begin, int end, int first,
                PageLookahead& ahead) {
  const KVPart& part = segment.layout->values;
  const size_t stride = 2 * part.stride;
  WordTile<Rows, Vecs> tile;
  size_t position = begin;
  while (position < size_t(end)) {
    ahead.advance();
    const int page = static_cast<int>(position / kPageTokens);
    const size_t offset = position % kPageTokens / 2 * stride + 2 * first;
    const Integer* values = integers_of<Integer>(part, segment.pages[page]) + offset;
    const size_t stop = lesser(end, (page + 1) * kPageTokens);
    const auto sum = [&](const auto& fetch_for) TL_LAMBDA {
      for (size_t at = 0; position < stop; position += 2, at += stride) {
        fetch_for(at);
        tile.add([&](int r) { return splat_pair(queries[r].weights + position); },
                 [&](int v) { return load_words(values + at + 2 * v * kLanes); });
      }
    };
    if (const uint8_t* partner = ahead.partner(page)) {
      const Integer* coming = integers_of<Integer>(part, partner) + offset;
      fetch(scales_of(part, partner));
      sum([&](size_t at) TL_LAMBDA {
        TL_UNROLL for (int v = 0; v < Vecs; v += kVecsInLine<Integer>) fetch(coming + at + 2 * v * kLanes);
      });
    } else {
      sum([](size_t) {});
    }
  }
  tile.each([&](int r, int v, Vec sum) TL_LAMBDA {
    float* state = queries[r].state + first + v * kLanes;
    store(queries[r].rescaling.join(load(state), sum * splat(queries[r].scale)), state);
  });
}

template <int Rows>
void attend_tile(const Segment& segment, const Query* queries, const float* value_scales,
                 PageLookahead& ahead) {
  // Short tiles grow wider, to keep enough sums in flight.
  constexpr int kVecs = Rows * 2 <= kFloatRows && kFloatVecs < 4 ? 2 * kFloatVecs : kFloatVecs;
  const HeadLayout& layout = *segment.layout;
  int begin = kSegmentTokens, end = 0;
  for (int r = 0; r < Rows; ++r) begin = lesser(begin, queries[r].begin), end = greater(end, queries[r].end);
  begin = begin / kLanes * kLanes, end = padded(end);

  alignas(kLine) Scores scores[Rows];
  with_integer(layout.keys.format, [&]<class Integer>(Integer) {
    if (layout.keys.pairs_positions)
      return score_latent<Integer, Rows>(segment, queries, begin, end, ahead, scores);
    int position = begin;
    for (; position + kVecs * kLanes <= end; position += kVecs * kLanes)
      score<Integer, Rows, kVecs>(segment, queries, position, ahead, scores);
    for (; position < end; position += kLanes)
      score<Integer, Rows, 1>(segment, queries, position, ahead, scores);
  });

  const int width = padded(layout.values.size);
  WeighedQuery weighed[Rows];
  softmax(queries, Rows, value_scales, begin, end, width, scores, weighed);

  with_integer(layout.values.format, [&]<class Integer>(Integer) {
    int d = 0;
    for (; d + kVecs * kLanes <= width; d += kVecs * kLanes)
      add_values<Integer, Rows, kVecs>(segment, weighed, begin, end, d, ahead);
    for (; d < width; d += kLanes) add_values<Integer, Rows, 1>(segment, weighed, begin, end, d, ahead);
  });
}

void attend(const Segment& segment, const Query* queries, int count) {
  const HeadLayout& layout = *segment.layout;
  alignas(kLine) float value_scales[kSegmentTokens];
  for (int position = 0; position < kSegmentTokens; position += kLanes) {
    if (const uint8_t* page = segment.pages[position / kPageTokens])
      store(load_bf16(scales_of(layout.values, page) + position % kPageTokens), value_scales + position);
  }
  const int tiles = (count + kFloatRows - 1) / kFloatRows;
  // A step of either product reads a pair of numbers for each lane of kFloatVecs vectors.
  const int steps_for_a_page = tiles * (layout.keys.stride + layout.values.size) / kFloatVecs;
  const int lines = layout.bytes / kLine * PageLookahead::kSteps / greater(steps_for_a_page, 1) + 1;
  const bool takes_turns = tiles <= PageLookahead::kFewTiles && !layout.keys.pairs_positions;
  PageLookahead ahead{segment, takes_turns ? 0 : lines, tiles};
  for (int tile = 0; tile < tiles; ++tile) {
    ahead.tile = tile;
    const int first = count * tile / tiles;
    with_count<kFloatRows>(count * (tile + 1) / tiles - first, [&](auto rows) {
      attend_tile<decltype(rows)::value>(segment, queries + first, value_scales, ahead);
    });
  }
}

void merge(const HeadLayout& layout, const float* segment, float* state) {
  const int width = padded(layout.values.size);
  const Rescaling rescaling = join_totals(state + width, segment[width], segment[width + 1]);
  for (int d = 0; d < width; d += kLanes)
    store(rescaling.join(load(state + d), load(segment + d)), state + d);
}

void finish_attention(const HeadLayout& layout, const float* state, float sink, float* out) {
  const int width = padded(layout.values.size);
  const Vec of_sink = exp2(min(splat(sink * kLog2OfE - state[width]), splat(60.0f)));
  const Vec inverse = splat(1.0f / (state[width + 1] + first_lane(of_sink)));
  for (int d = 0; d < width; d += kLanes) store_within(load(state + d) * inverse, out, d, layout.values.size);
  rotate(layout.values, out);
}

}  // namespace
}  // namespace tokenloom
