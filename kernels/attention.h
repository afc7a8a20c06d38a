// The paged KV cache, and causal attention over it.
#pragma once

#include <map>
#include <vector>

#include "batch.h"
#include "cpu.h"

namespace tokenloom {

struct KVCacheShape {
  int layers, kv_heads, head_size;

  int padded_head_size() const { return round_up(head_size, kLanes); }
  size_t head_elements() const { return size_t{kPageTokens} * (head_size + padded_head_size()); }
  size_t page_bytes() const { return sizeof(uint16_t) * head_elements() * kv_heads * layers; }
};

// A page holds every layer, so memory is touched in whole pages as they come into use.
class KVCache {
 public:
  KVCache(const KVCacheShape& layout, int count);

  uint16_t* head(int page, int layer, int kv_head) const {
    return memory_.as<uint16_t>() +
           ((size_t(page) * shape.layers + layer) * shape.kv_heads + kv_head) * shape.head_elements();
  }
  void copy_page(int source, int target);
  // Call it before writing to a page, or discarding a neighbour may wipe what was written.
  void mark_in_use(int page) { in_use_[page] = true; }
  // Gives a page's memory back to the system, apart from any huge page that it shares with a page in use.
  // It may be used again, and holds anything finite until then.
  void discard_page(int page);

  const KVCacheShape shape;
  const int pages;

 private:
  Memory memory_;
  std::vector<bool> in_use_;
};

struct AttentionLayer {
  int layer;
  int heads;
  float scale;
  int window;  // a row sees this many positions, its own included; 0 for all
};

// Attention is computed for each segment of positions apart, and the parts are then merged in order. Rows
// that see the same pages, whether of one sequence or of several with a common prefix, read them together.
class Attention {
 public:
  // The rows must outlive the step.
  void begin_step(const std::vector<TokenRow>& rows);

  // Stores the rows' keys and values, then attends. A row's own key and value are read back from the cache.
  void run(Cpu& cpu, KVCache& cache, const AttentionLayer& layer, Rows queries, Rows keys, Rows values,
           Rows out);

 private:
  struct TileReader {
    int row, begin, end, slot;
  };
  struct KVTile {
    const int32_t* pages;
    int page_count;
    std::vector<TileReader> readers;
  };
  // As many rows as can hold their partial results at once.
  struct RowChunk {
    int first_row = 0;
    std::vector<int> slots{0};  // row i owns [slots[i], slots[i + 1])
    std::vector<KVTile> tiles;
  };

  std::vector<RowChunk> plan(int window) const;
  void attend_to_tile(const Cpu& cpu, const KVCache& cache, const AttentionLayer& layer, const KVTile& tile,
                      int kv_head, Rows queries, size_t partial_floats) const;

  const std::vector<TokenRow>* rows_ = nullptr;
  std::map<int, std::vector<RowChunk>> plans_;  // by window
  Memory partials_;
};

}  // namespace tokenloom
