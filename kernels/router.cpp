#include "router.h"

#include <algorithm>
#include <cmath>

#include "cpu.h"
#include "select.h"

namespace tokenloom {
namespace {

void keep_best_groups(const Loops& loops, const Router& router, std::span<float> ratings) {
  const size_t size = ratings.size() / router.groups;
  std::vector<float> group_ratings(router.groups);
  for (int group = 0; group < router.groups; ++group) {
    const std::span<float> members = ratings.subspan(group * size, size);
    for (int64_t index : top_k(loops, members, 2)) group_ratings[group] += members[index];
  }
  const auto best = top_k(loops, group_ratings, router.active_groups);
  for (int group = 0; group < router.groups; ++group) {
    if (std::ranges::find(best, group) == best.end())
      std::ranges::fill(ratings.subspan(group * size, size), -INFINITY);
  }
}

}  // namespace

void route(const Loops& loops, const Router& router, const float* scores, std::span<Pick> picks) {
  const int count = static_cast<int>(router.scales.size());
  std::vector<float> weights(round_up(count, kLanes));
  std::vector<float> ratings(scores, scores + count);
  double total = 1;
  if (router.sigmoid) {
    loops.activate({ActivationKind::kSigmoid}, scores, nullptr, count, weights.data());
    std::copy_n(weights.begin(), count, ratings.begin());
  } else {
    total = loops.exp_sum(scores, count, loops.highest(scores, count), weights.data());
  }
  if (!router.choice_bias.empty()) loops.add_scaled(router.choice_bias.data(), 1.0f, count, ratings.data());
  if (router.active_groups < router.groups) keep_best_groups(loops, router, ratings);

  const auto best = top_k(loops, ratings, router.active);
  if (router.normalize) {
    total = 1e-20;
    for (int64_t expert : best) total += weights[expert];
  }
  std::ranges::fill(picks,
                    Pick{0, NAN});  // scores that are NaN choose too few, and the result has to show it
  for (size_t rank = 0; rank < best.size(); ++rank) {
    const int expert = static_cast<int>(best[rank]);
    picks[rank] = {expert, static_cast<float>(weights[expert] / total) * router.scales[expert]};
  }
}

}  // namespace tokenloom
