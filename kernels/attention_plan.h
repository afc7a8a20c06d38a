// Cuts one layer's attention into tasks. The cut never changes a bit; it decides only the speed.
#pragma once

#include <vector>

#include "batch.h"
#include "cache.h"

namespace tokenloom {

// The positions that a row sees in a layer. There are none before the layer's first.
struct Visible {
  Visible(const TokenRow& row, const KVLayer& layer)
      : begin(std::max(layer.first_position, layer.window > 0 ? row.position + 1 - layer.window : 0)),
        end(layer.is_bidirectional ? row.block_end : row.position + 1) {}

  int begin, end;
};

inline const std::vector<int32_t>& page_table(const TokenRow& row, const KVLayer& layer) {
  return layer.window > 0 ? row.span->window_pages : row.span->pages;
}

// Queries that read one KV head together: some of its query heads, in consecutive rows. Those are of one
// sequence, or of several that share a prefix.
struct QueryTile {
  int first_row, rows;
  int first_head, heads;
  int first_segment, segments;  // that any of its rows sees
  // If it is split, each segment is a task, and leaves a state for each query from this one on. Otherwise -1.
  int first_state = -1;

  int queries() const { return rows * heads; }
};

// A whole tile walks its segments in order, and merges as it goes. So a position costs the same at any depth,
// and no memory grows with it. Only where that leaves threads idle, as in decoding, are tiles split.
struct AttentionPlan {
  static constexpr int kMostQueries = 96;  // in a tile
  struct Task {
    int tile;
    int first_segment, segments;
  };

  AttentionPlan(const std::vector<TokenRow>& rows, const KVLayer& layer, int heads, int threads);

  std::vector<QueryTile> tiles;
  std::vector<Task> tasks;
  int states = 0;  // of all the split tiles
};

}  // namespace tokenloom
