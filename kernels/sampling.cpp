#include "sampling.h"

#include <algorithm>
#include <cmath>

#include "noise.h"
#include "portable_math.h"
#include "select.h"

namespace tokenloom {
namespace {

int count_of(std::span<const float> values) { return static_cast<int>(values.size()); }

struct Softmax {
  Softmax(const Loops& loops, std::span<const float> logits) : weights(logits.size()) {
    const float highest = loops.highest(logits.data(), count_of(logits));
    total = loops.exp_sum(logits.data(), count_of(logits), highest, weights.data());
  }

  std::vector<float> weights;  // the best has 1
  double total;
};

// The tokens still in the running. While that is the whole vocabulary, `tokens` is empty.
struct Candidates {
  std::span<float> logits;
  std::vector<int64_t> tokens;

  void keep(std::vector<int64_t> indices) {
    std::vector<float> kept;
    for (int64_t& index : indices) {
      kept.push_back(logits[index]);
      if (!tokens.empty()) index = tokens[index];
    }
    logits = logits.first(kept.size());
    std::ranges::copy(kept, logits.begin());
    tokens = std::move(indices);
  }
};

std::vector<int64_t> at_least(std::span<const float> values, float least) {
  std::vector<int64_t> indices;
  for (int i = 0; i < count_of(values); ++i) {
    if (values[i] >= least) indices.push_back(i);
  }
  return indices;
}

Drawn greedy(const Loops& loops, std::span<const float> logits) {
  const std::vector<int64_t> best = top_k(loops, logits, 2);
  return {best[0], best.size() > 1 ? logits[best[0]] - logits[best[1]] : HUGE_VALF};
}

}  // namespace

Drawn draw(const Loops& loops, std::span<const float> weights, std::span<const int64_t> tokens,
           uint64_t key) {
  const int count = count_of(weights);
  int64_t winner = -1;
  double first = HUGE_VAL, second = HUGE_VAL;  // the two best times so far
  for (int i = 0; i < count; ++i) {
    // A time is at least the uniform number over the weight, which rules out nearly all without a logarithm.
    const float bound = static_cast<float>(std::min(second, 1e30));
    if (tokens.empty() && (i = loops.next_contender(weights.data(), i, count, key, bound)) == count) break;
    const double uniform =
        (noise_of(key, static_cast<uint32_t>(tokens.empty() ? i : tokens[i])) + 0.5) * 0x1p-32;
    if (!(weights[i] > 0) || uniform > weights[i] * second) continue;
    const double time = -logarithm(1 - uniform) / weights[i];
    second = std::min(second, std::max(first, time));
    if (time < first) first = time, winner = i;
  }
  return {winner, second == HUGE_VAL ? HUGE_VALF : static_cast<float>(logarithm(second / first))};
}

std::vector<int64_t> top_p(const Loops& loops, std::span<const float> logits, double share) {
  const Softmax softmax(loops, logits);
  // Tokens this unlikely cannot add up to the share that is left out, and most of a vocabulary is.
  const double least = 0.99 * (1 - share) * softmax.total / count_of(logits);
  const std::vector<int64_t> likely = at_least(softmax.weights, static_cast<float>(least));
  std::vector<float> keys, weights;
  for (int64_t index : likely) {
    keys.push_back(logits[index]);
    weights.push_back(softmax.weights[index]);
  }
  std::vector<int64_t> indices = top_mass(keys, weights, share * softmax.total);
  for (int64_t& index : indices) index = likely[index];
  return indices;
}

Drawn sample(const Loops& loops, std::span<float> logits, const Sampling& settings) {
  for (size_t i = 0; i < settings.biased.size(); ++i) logits[settings.biased[i]] += settings.biases[i];
  float highest = loops.highest(logits.data(), count_of(logits));
  if (!std::isfinite(highest)) return {-1, 0};
  if (settings.temperature < kGreedyBelow) return greedy(loops, logits);

  Candidates candidates{logits, {}};
  if (settings.top_k > 0) candidates.keep(top_k(loops, logits, settings.top_k));
  if (settings.temperature != 1) {
    const auto temperature = static_cast<float>(settings.temperature);
    for (float& logit : candidates.logits) logit = (logit - highest) / temperature;
    highest = 0;
  }
  if (settings.top_p < 1) candidates.keep(top_p(loops, candidates.logits, settings.top_p));
  if (settings.min_p > 0) {
    candidates.keep(at_least(candidates.logits, static_cast<float>(highest + logarithm(settings.min_p))));
  }
  Drawn drawn = draw(loops, Softmax(loops, candidates.logits).weights, candidates.tokens, settings.key);
  if (!candidates.tokens.empty()) drawn.index = candidates.tokens[drawn.index];
  return drawn;
}

}  // namespace tokenloom
