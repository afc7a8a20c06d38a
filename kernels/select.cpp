#include "select.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

namespace tokenloom {
namespace {

// An unsigned number that is lower where the float is higher.
uint32_t rank_of(float value) {
  uint32_t bits;
  value += 0.0f;  // -0 ties with 0
  std::memcpy(&bits, &value, sizeof bits);
  return bits >> 31 ? bits : ~bits & 0x7fffffff;
}

}  // namespace

std::vector<int64_t> top_k(const Loops& loops, std::span<const float> values, int k) {
  const int count = static_cast<int>(values.size());
  const size_t wanted = static_cast<size_t>(std::clamp(k, 0, count));
  if (wanted == 0) return {};
  std::vector<uint64_t> kept;  // rank in the high half, index in the low half
  const auto prune = [&] {
    std::nth_element(kept.begin(), kept.begin() + (wanted - 1), kept.end());
    kept.resize(wanted);
    return values[kept.back() & 0xffffffff];
  };
  // The bound soon rises so high that the vector scan passes over nearly everything.
  float bound = -HUGE_VALF;
  for (int i = 0; (i = loops.next_above(values.data(), i, count, bound)) < count; ++i) {
    kept.push_back(uint64_t{rank_of(values[i])} << 32 | static_cast<uint32_t>(i));
    if (kept.size() == 2 * wanted) bound = prune();
  }
  if (kept.size() > wanted) prune();
  std::sort(kept.begin(), kept.end());
  std::vector<int64_t> indices;
  for (uint64_t entry : kept) indices.push_back(static_cast<int64_t>(entry & 0xffffffff));
  return indices;
}

// A radix selection: each round weighs the undecided entries by a few more bits of their rank, and keeps only
// those in the bucket where the mass is reached.
std::vector<int64_t> top_mass(std::span<const float> keys, std::span<const float> weights, double mass) {
  constexpr int kBits = 11, kBuckets = 1 << kBits;
  constexpr size_t kFewEnoughToSort = 128;
  std::vector<uint64_t> open(keys.size());  // rank in the high half, index in the low half
  for (size_t i = 0; i < keys.size(); ++i) open[i] = uint64_t{rank_of(keys[i])} << 32 | i;
  const std::vector<uint64_t> all = open;
  const auto weight = [&](uint64_t entry) { return weights[entry & 0xffffffff]; };
  for (int shift = 64 - kBits; open.size() > kFewEnoughToSort && shift >= 0; shift -= kBits) {
    const auto bucket = [&](uint64_t entry) { return static_cast<int>(entry >> shift) & (kBuckets - 1); };
    std::array<double, kBuckets> sums{};
    int first = kBuckets, last = 0;
    for (uint64_t entry : open) {
      sums[bucket(entry)] += weight(entry);
      first = std::min(first, bucket(entry)), last = std::max(last, bucket(entry));
    }
    for (; first < last && sums[first] < mass; ++first) mass -= sums[first];
    std::erase_if(open, [&](uint64_t entry) { return bucket(entry) != first; });
  }
  std::sort(open.begin(), open.end());
  uint64_t boundary = 0;
  for (uint64_t entry : open) {
    boundary = entry;
    if ((mass -= weight(entry)) <= 0) break;
  }
  std::vector<int64_t> indices;
  for (uint64_t entry : all) {
    if (entry <= boundary) indices.push_back(static_cast<int64_t>(entry & 0xffffffff));
  }
  return indices;
}

}  // namespace tokenloom
