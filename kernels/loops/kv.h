// Keys, values and queries as integers. `KVPart` in loops.h has the layout.
#pragma once

namespace tokenloom {
namespace {

template <class Integer>
TL_INLINE const Integer* integers_of(const KVPart& part, const uint8_t* head) {
  return reinterpret_cast<const Integer*>(head + part.offset + kLine);
}

TL_INLINE const uint16_t* scales_of(const KVPart& part, const uint8_t* head) {
  return reinterpret_cast<const uint16_t*>(head + part.offset);
}

// Calls `body(Integer{})`, with the type that holds this format.
template <class Body>
TL_INLINE void with_integer(KVFormat format, const Body& body) {
  if (format == KVFormat::kInt8) return body(int8_t{});
  body(int16_t{});
}

template <int Distance>
TL_INLINE Vec butterfly(Vec x, uint16_t upper_lanes) {
  return if_bit(upper_lanes, exchange<Distance>(x) - x, exchange<Distance>(x) + x);
}

// A Hadamard transform, which is its own inverse and keeps dot products. Keys have a few dimensions that are
// far larger than the rest, and it spreads those over all, so that 8 bits with one scale serve them alike.
void rotate(const KVPart& part, float* values) {
  if (part.rotation == 0) return;
  const Vec factor = splat(1.0f / sqrtf(static_cast<float>(part.rotation)));
  for (int d = 0; d < part.size; d += kLanes) {
    const Vec fours = butterfly<2>(butterfly<1>(load(values + d) * factor, 0xaaaa), 0xcccc);
    store(butterfly<8>(butterfly<4>(fours, 0xf0f0), 0xff00), values + d);
  }
  for (int distance = kLanes; distance < part.rotation; distance *= 2) {
    for (int d = 0; d < part.size; d += kLanes) {
      if (d & distance) continue;
      const Vec a = load(values + d), b = load(values + d + distance);
      store(a + b, values + d);
      store(a - b, values + d + distance);
    }
  }
}

// Fills `words` to whole vectors, and returns their scale, which is finite and a bf16.
//
// Their length as a vector is limited too. A dot product is at most the product of two lengths, so a query's
// with a key, and each of its partial sums, then fits in 32 bits.
float quantize_head(const KVPart& part, const float* vector, float range, int16_t* words) {
  constexpr float kLongest = 46000.0f, kLargestInput = 1e17f;
  alignas(kLine) float values[kMaxHeadSize];
  for (int d = 0; d < part.size; d += kLanes)
    store(clamp(load_within(vector, d, part.size, 0.0f), -kLargestInput, kLargestInput), values + d);
  rotate(part, values);
  Vec largest = splat(0.0f), squares = splat(0.0f);
  for (int d = 0; d < part.size; d += kLanes) {
    const Vec x = load(values + d);
    largest = max(largest, abs(x));
    squares = fma(x, x, squares);
  }
  const Vec needed = max(splat(max_of(largest) / range), splat(sqrtf(sum_of(squares)) / kLongest));
  float scale = first_lane(max(needed, splat(1e-15f)));
  const uint32_t rounded_up = (static_cast<uint32_t>(word_at(&scale)) + 0xffff) & 0xffff0000;
  memcpy(&scale, &rounded_up, sizeof scale);
  for (int d = 0; d < part.size; d += kLanes)
    store_integers(load(values + d) * splat(1.0f / scale), words + d);
  return scale;
}

void store_kv(const KVPart& part, const float* vector, int slot, uint8_t* head) {
  int16_t words[kMaxHeadSize];
  const float scale = quantize_head(part, vector, part.format == KVFormat::kInt8 ? 127.0f : 32767.0f, words);
  reinterpret_cast<uint16_t*>(head + part.offset)[slot] = static_cast<uint16_t>(word_at(&scale) >> 16);
  with_integer(part.format, [&, stride = part.stride]<class Integer>(Integer) {
    Integer* out = reinterpret_cast<Integer*>(head + part.offset + kLine);
    if (part.pairs_positions) {
      out += slot / 2 * 2 * stride + slot % 2;
      for (int d = 0; d < stride; ++d) out[2 * d] = static_cast<Integer>(words[d]);
    } else {
      out += 2 * slot;
      for (int d = 0; d < stride; d += 2, out += 2 * kPageTokens)
        out[0] = static_cast<Integer>(words[d]), out[1] = static_cast<Integer>(words[d + 1]);
    }
  });
}

// For latent keys, a zero goes around each word. The query then picks out the odd position of each pair, or
// from one word further on, the even.
float prepare_query(const HeadLayout& layout, const float* query, float scale, int16_t* words) {
  const float own_scale = quantize_head(layout.keys, query, 32767.0f, words);
  if (layout.keys.pairs_positions) {
    words[2 * layout.keys.stride] = 0;
    for (int d = layout.keys.stride - 1; d >= 0; --d) words[2 * d + 1] = words[d], words[2 * d] = 0;
  }
  return own_scale * (scale * kLog2OfE);
}

}  // namespace
}  // namespace tokenloom
