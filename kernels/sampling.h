// Draws tokens by the Gumbel-max trick, in its form as a race: each token gets an exponential random number
// from a hash of its id, and the one whose number over its weight is lowest wins.
//
// A token's number does not depend on the others. So a draft model that races with the same key mostly picks
// the same winner, which a draw from the running sum of the weights would not.
#pragma once

#include <span>
#include <vector>

#include "loops.h"

namespace tokenloom {

struct Drawn {
  int64_t index;  // -1 if there was nothing to draw
  float lead;     // how much lower its logit could have been, after the temperature; it may be infinite
};

// `tokens` has the token of each weight, or is empty if that is its index. A weight of 0 never wins.
Drawn draw(const Loops& loops, std::span<const float> weights, std::span<const int64_t> tokens, uint64_t key);

// The fewest indices, from the highest logit down, that have this share of the probability; in their order.
std::vector<int64_t> top_p(const Loops& loops, std::span<const float> logits, double share);

// What most requests ask for, in the order in which it acts.
struct Sampling {
  std::span<const int64_t> biased;
  std::span<const float> biases;
  double temperature;
  int top_k;  // 0 for all
  double top_p, min_p;
  uint64_t key;
};

constexpr double kGreedyBelow = 1e-5;  // of a temperature

// The very token that decoding/sampler.py draws with these settings. It overwrites the logits.
Drawn sample(const Loops& loops, std::span<float> logits, const Sampling& settings);

}  // namespace tokenloom
