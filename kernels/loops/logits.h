// Passes over a row of logits.
#pragma once

namespace tokenloom {
namespace {

float highest(const float* values, int count) {
  Vec even = splat(kMinusInfinity), odd = even;
  for (int i = 0; i < count; i += 2 * kLanes) {
    even = max(load_within(values, i, count, kMinusInfinity), even);
    odd = max(load_within(values, i + kLanes, count, kMinusInfinity), odd);
  }
  return max_of(max(even, odd));
}

double exp_sum(const float* values, int count, float shift, float* out) {
  constexpr int kRun = 32 * kLanes;  // float sums stay short, so that a long tail of small terms is not lost
  double total = 0;
  for (int start = 0; start < count; start += kRun) {
    Vec sum = splat(0.0f);
    for (int i = start; i < lesser(start + kRun, count); i += kLanes) {
      const Vec terms = exp(load_within(values, i, count, kMinusInfinity) - splat(shift));
      if (out != nullptr) store_within(terms, out, i, count);
      sum = sum + terms;
    }
    total += sum_of(sum);
  }
  return total;
}

int next_above(const float* values, int start, int count, float bound) {
  int i = start;
  while (i + kLanes <= count && !any_less(splat(bound), load(values + i))) i += kLanes;
  while (i < count && !(values[i] > bound)) ++i;
  return i;
}

// Plain loops, which the compiler turns into vector code. The margin covers the rounding.
int next_contender(const float* weights, int start, int count, uint64_t key, float bound) {
  constexpr int kRun = 4 * kLanes;
  const float limit = bound * 1.001f * 0x1p24f;
  const auto contends = [&](int i) TL_LAMBDA {
    return static_cast<float>(static_cast<int32_t>(noise_of(key, i) >> 8)) < weights[i] * limit;
  };
  int i = start;
  for (; i + kRun <= count; i += kRun) {
    int found = 0;
    for (int j = 0; j < kRun; ++j) found += contends(i + j);
    if (found > 0) break;
  }
  while (i < count && !contends(i)) ++i;
  return i;
}

void apply_mask(float* values, int count, const uint32_t* mask) {
  for (int i = 0; i < count; i += kLanes) {
    const auto bits = static_cast<uint16_t>(mask[i / 32] >> (i % 32));
    if (bits == 0xffff) continue;
    store_within(if_bit(bits, load_within(values, i, count, kMinusInfinity), splat(kMinusInfinity)), values,
                 i, count);
  }
}

}  // namespace
}  // namespace tokenloom
