// The rows of one step.
#pragma once

#include <cstdint>
#include <vector>

namespace tokenloom {

// Consecutive tokens of one sequence.
struct Span {
  std::vector<int32_t> tokens;
  int start;                   // the position of the first token
  std::vector<int32_t> pages;  // the cache pages of the whole sequence, in order
  int wanted;                  // how many rows at the end need their output
  int lora_id = 0;             // 0 for none
};

struct TokenRow {
  int32_t token;
  int position;
  const int32_t* pages;
};

}  // namespace tokenloom
