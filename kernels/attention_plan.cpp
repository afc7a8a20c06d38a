#include "attention_plan.h"

#include <algorithm>

namespace tokenloom {
namespace {

constexpr int kTasksForAThread = 4;
constexpr int kQueriesWorthARead = 24;         // with fewer in a tile, it waits on memory
constexpr int64_t kMostStateFloats = 8 << 20;  // for the segments of split tiles

struct TileShape {
  int rows, heads;
};

// Whether the rows are likely to read the same pages.
bool go_together(const TokenRow& a, const TokenRow& b, const KVLayer& layer) {
  if (a.span == b.span) return true;
  if (layer.window > 0 || std::min(a.position, b.position) < kSegmentTokens) return false;
  return a.span->pages[kSegmentPages - 1] == b.span->pages[kSegmentPages - 1];
}

std::vector<QueryTile> cut_tiles(const std::vector<TokenRow>& rows, const KVLayer& layer, int heads,
                                 TileShape shape) {
  const int group = heads / layer.kv_heads, count = static_cast<int>(rows.size());
  std::vector<QueryTile> tiles;
  for (int first = 0, end; first < count; first = end) {
    for (end = first + 1; end < count && go_together(rows[first], rows[end], layer);) ++end;
    const int parts = ceil_div(end - first, shape.rows);
    // A head's tiles follow each other, so that its keys and values are still in the core's cache.
    for (int head = 0, own_heads; head < heads; head += own_heads) {
      own_heads = std::min(shape.heads, group - head % group);
      for (int part = 0; part < parts; ++part) {
        const int row = first + (end - first) * part / parts,
                  end_row = first + (end - first) * (part + 1) / parts;
        int first_segment = INT32_MAX, end_segment = 0;
        for (int index = row; index < end_row; ++index) {
          const Visible visible(rows[index], layer);
          first_segment = std::min(first_segment, visible.begin / kSegmentTokens);
          end_segment = std::max(end_segment, ceil_div(visible.end, kSegmentTokens));
        }
        tiles.push_back({row, end_row - row, head, own_heads, first_segment, end_segment - first_segment});
      }
    }
  }
  return tiles;
}

int64_t cost_of(const QueryTile& tile) {
  return int64_t{tile.segments} * (tile.queries() + kQueriesWorthARead / 2);
}

// Splits each tile that is more than a small part of one thread's work, as far as there is memory.
int split_large_tiles(std::vector<QueryTile>& tiles, int wanted_tasks, int value_size) {
  int64_t total = 0, states = 0;
  for (const QueryTile& tile : tiles) total += cost_of(tile);
  for (QueryTile& tile : tiles) {
    const int64_t after = states + int64_t{tile.queries()} * tile.segments;
    if (tile.segments > 1 && cost_of(tile) * wanted_tasks > total && after * value_size <= kMostStateFloats)
      tile.first_state = static_cast<int>(std::exchange(states, after));
  }
  return static_cast<int>(states);
}

}  // namespace

AttentionPlan::AttentionPlan(const std::vector<TokenRow>& rows, const KVLayer& layer, int heads,
                             int threads) {
  const int wanted = threads == 1 ? 1 : kTasksForAThread * threads;
  const int own_heads = std::min(heads / layer.kv_heads, kMostQueries);
  // From the largest tiles down, until the tasks are enough.
  for (TileShape shape{kMostQueries / own_heads, own_heads};;) {
    tiles = cut_tiles(rows, layer, heads, shape);
    const bool can_shrink_for_free = shape.rows > 1 && shape.rows / 2 * shape.heads >= kQueriesWorthARead;
    if (std::ssize(tiles) < wanted && can_shrink_for_free) {
      shape.rows /= 2;
      continue;
    }
    states = split_large_tiles(tiles, wanted, layer.value_size);
    tasks.clear();
    for (int index = 0; index < std::ssize(tiles); ++index) {
      const QueryTile& tile = tiles[index];
      const int step = tile.first_state < 0 ? std::max(tile.segments, 1) : 1;
      for (int done = 0; done < std::max(tile.segments, 1); done += step)
        tasks.push_back({index, tile.first_segment + done, step});
    }
    if (std::ssize(tasks) >= threads || shape.rows * shape.heads == 1) return;
    if (shape.rows > 1) {
      shape.rows /= 2;
    } else {
      shape.heads = ceil_div(shape.heads, 2);
    }
  }
}

}  // namespace tokenloom
