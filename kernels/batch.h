// The rows of one step. src/tokenloom/backends/protocol.py has the contract of a span.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace tokenloom {

// What a span does to its sequence's recurrent state.
struct StateSpan {
  int page;
  int base;                                // the position that the state is at; the log has the rows since
  int next_base;                           // the same, after the step
  std::vector<std::pair<int, int>> saves;  // ascending positions, each with a page to get the state there
};

using RopePosition = std::array<int, 3>;  // in time, down and across; for text all three are the same

// Rows of an image, which take the place of some tokens' embeddings.
struct ImageRows {
  int start;                      // the position of the first
  std::span<const float> values;  // unpadded
};

// Consecutive tokens of one sequence.
struct Span {
  std::vector<int32_t> tokens;
  int start;                               // the position of the first token
  std::vector<int32_t> pages;              // the full pages of the whole sequence, in order
  int wanted;                              // how many rows at the end need their output
  int lora_id = 0;                         // 0 for none
  std::vector<int32_t> window_pages = {};  // those behind the window may be -1
  std::optional<StateSpan> state = {};
  std::vector<RopePosition> rope_positions = {};  // for each token, unless they are all its position
  std::vector<std::pair<int, int>> blocks = {};   // ranges of positions whose rows may see each other
  std::vector<ImageRows> images = {};

  int end() const { return start + static_cast<int>(tokens.size()); }
};

struct TokenRow {
  int32_t token;
  int position;
  const Span* span;
  int block_end;                     // outside a block, the next position
  const float* image_row = nullptr;  // its embedding, if it is part of an image
};

}  // namespace tokenloom
