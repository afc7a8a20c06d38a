// Chooses a row's experts from its router's scores.
#pragma once

#include <span>
#include <vector>

#include "loops.h"

namespace tokenloom {

struct Router {
  int active;                      // experts for each row
  bool sigmoid;                    // of each score, in place of a softmax over all
  bool normalize;                  // whether the weights of the active experts sum to 1, before `scales`
  std::vector<float> scales;       // for each expert, of its weight
  std::vector<float> choice_bias;  // for each expert, added to choose but not to weigh; or none
  int groups;                      // of neighbouring experts; each is rated by the sum of its best two
  int active_groups;
};

struct Pick {
  int expert;
  float weight;
};

// Fills `picks`, the best first. Ties go to the lower index.
void route(const Loops& loops, const Router& router, const float* scores, std::span<Pick> picks);

}  // namespace tokenloom
