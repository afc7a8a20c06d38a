// Choosing tokens from a row of logits without sorting it. Ties go to the lower index.
#pragma once

#include <span>
#include <vector>

#include "loops.h"

namespace tokenloom {

// The indices of the `k` highest values, best first. Minus infinity is never chosen.
std::vector<int64_t> top_k(const Loops& loops, std::span<const float> values, int k);

// The fewest indices, taken from the highest key down, whose weights reach `mass`; in the order of the
// indices. At least one is chosen.
std::vector<int64_t> top_mass(std::span<const float> keys, std::span<const float> weights, double mass);

}  // namespace tokenloom
